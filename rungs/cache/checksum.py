"""Notice damage to a stored answer, which neither SQLite nor Redis does.

A stored answer ends with a CRC-32 of itself, its key, its rungs and its time. The 32 bits are written as spaces and
tabs, which JSON ignores. So the format is still version 1, and a release that knows no checksums can share the store.
"""

import zlib

from fallback_ladder.rungs.cache.entry import Entry
from fallback_ladder.rungs.codec import loads

CHECKSUM_BYTES = 32
_BITS_AS_BLANKS = bytes.maketrans(b"01", b" \t")


def with_checksum(key: bytes, entry: Entry) -> Entry:
    return Entry(entry.answer + _checksum(key, entry), entry.rungs, entry.stored_at)


def verified(key: bytes, stored: Entry) -> Entry | None:
    """The entry as it was before `with_checksum`, or None if it is damaged."""
    checksum = stored.answer[-CHECKSUM_BYTES:]
    if not checksum.strip(b" \t"):
        entry = Entry(stored.answer[:-CHECKSUM_BYTES], stored.rungs, stored.stored_at)
        return entry if checksum == _checksum(key, entry) else None
    # An earlier release wrote it, or the checksum itself is damaged. In the second case it is no longer JSON.
    try:
        loads(stored.answer)
    except ValueError:
        return None
    return stored


def _checksum(key: bytes, entry: Entry) -> bytes:
    label = key + f" {float(entry.stored_at)} {','.join(entry.rungs)} ".encode()
    return f"{zlib.crc32(entry.answer, zlib.crc32(label)):032b}".encode().translate(_BITS_AS_BLANKS)
