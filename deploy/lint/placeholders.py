"""Text that a template or an example left for someone to fill in."""

import re

_PLACEHOLDER = re.compile(r"\$\{[^{}]*\}|\$\(\w+\)|\$[A-Za-z_]\w*|\{\{[^{}]*\}\}|<[A-Za-z][^<>]*>|(?<!\S)\S+ \| \S+")


def placeholder_in(text: str) -> str | None:
    found = _PLACEHOLDER.search(text)
    return found[0] if found else None
