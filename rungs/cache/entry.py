"""What the cache stores, and under which key."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from msgspec import Raw

from fallback_ladder.rungs.codec import dig, dumps, loads

FORMAT_VERSION = 1
ENTRY_OVERHEAD_BYTES = 160  # a key, a time and their indexes
# Fields that do not shape the answer. Any other, known or not, is part of the key.
_NEUTRAL = frozenset(
    {"model", "stream", "stream_options", "metadata", "store", "user", "safety_identifier", "prompt_cache_key"}
)


class CacheError(Exception):
    """The store cannot be used. The message says why."""


class Entry(NamedTuple):
    answer: bytes  # a whole response, as JSON
    rungs: Sequence[str]  # those that wrote it, best first; more than one after a continuation
    stored_at: float  # Unix time


class Write(NamedTuple):
    key: bytes
    entry: Entry
    yields_to: Sequence[str]  # better rungs, whose fresh entry it must not replace


class Page(NamedTuple):
    entries: list[tuple[bytes, Entry]]  # with their keys
    times: list[float]  # of the first and the last entry that were looked at; empty if there was none


class Store(Protocol):
    """One ladder's entries. Every method but `close` raises CacheError."""

    async def get(self, key: bytes) -> Entry | None: ...

    async def page(self, prefix: bytes, after: float, count: int) -> Page:
        """Look at the `count` oldest entries stored after a time, and give those whose keys have this prefix."""

    async def put(self, writes: list[Write], expired_before: float, max_bytes: int) -> None:
        """Store these, then drop what has expired, then the oldest until the rest fits."""

    async def close(self) -> None: ...


def cache_key(tenant: str | None, ladder: str, protocol: bool | str, body: dict[str, Any]) -> bytes:
    """`protocol` is the request's `Protocol.cache_identity`."""
    shaping = {name: value for name, value in body.items() if name not in _NEUTRAL and value is not None}
    # Only the top level is sorted: the order of a schema's properties shapes the answer.
    messages = shaping.get("messages")
    if isinstance(messages, list):
        shaping["messages"] = [sorted(one.items()) if isinstance(one, dict) else one for one in messages]
    return hashlib.sha256(dumps([tenant, ladder, protocol, sorted(shaping.items())])).digest()


def fully_decoded(body: dict[str, Any]) -> dict[str, Any] | None:
    """The body with none of its messages' text left as it came, or None if it already is so.

    Text that was left is hashed with the client's own escapes. A router that decoded it all, as the first release
    did, may have stored the answer under another key.
    """
    messages = body.get("messages")
    if not isinstance(messages, list) or not any(type(dig(one, "content")) is Raw for one in messages):
        return None
    return body | {"messages": loads(dumps(messages))}


def name_list(names: Sequence[str]) -> str:
    """Rung names in a form that SQL and Lua can search for `,name,`."""
    return f",{','.join(names)},"
