"""Damage to any part of a stored entry makes it a miss."""

import json

from msgspec.structs import replace

from fallback_ladder.rungs.cache.checksum import verified, with_checksum
from fallback_ladder.rungs.cache.entry import Entry

ENTRY = Entry(b'{"text": "Paris"}\n', ["h100", "l4"], 1_800_000_000.25)
STORED = with_checksum(b"key", ENTRY)


def test_a_release_without_checksums_reads_the_same_json():
    assert json.loads(STORED.answer) == json.loads(ENTRY.answer)


def test_no_changed_byte_and_no_cut_gives_another_answer():
    assert verified(b"key", STORED) == ENTRY
    sound = STORED.answer
    changed = [sound[:at] + bytes([byte]) + sound[at + 1 :] for at in range(len(sound)) for byte in range(256)]
    for answer in [*changed, *(sound[:end] for end in range(len(sound)))]:
        entry = verified(b"key", replace(STORED, answer=answer))
        assert entry is None or json.loads(entry.answer) == {"text": "Paris"}


def test_an_entry_under_another_key_rung_or_time_is_a_miss():
    assert verified(b"other", STORED) is None
    assert verified(b"key", replace(STORED, rungs=["h100"])) is None
    assert verified(b"key", replace(STORED, stored_at=1_900_000_000.25)) is None
