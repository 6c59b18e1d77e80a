"""The rule reference in docs/lint.md, made from the rules' own docstrings.

To refresh it: python -m fallback_ladder.deploy.lint.reference docs/lint.md
"""

import sys
from pathlib import Path

from fallback_ladder.deploy.lint.rules import FAMILIES, RULES

MARKER = "<!-- The rest is generated: python -m fallback_ladder.deploy.lint.reference docs/lint.md -->"


def refreshed(page: str) -> str:
    lines = [page.partition(MARKER)[0] + MARKER]
    for letter, title in FAMILIES.items():
        family = (rule for rule in RULES.values() if rule.id.startswith(letter))
        lines += ["", f"### {title}", "", *(f"- **{rule.id}** ({rule.severity}): {rule.catches}" for rule in family)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(refreshed(path.read_text()))
