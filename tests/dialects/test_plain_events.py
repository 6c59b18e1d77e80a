"""OpenAI's own form of a stream."""

import json

import pytest

from fallback_ladder.router.dialects.base import Dialect


@pytest.mark.parametrize("text", ["one", "two\n\ndata: lines\r\n", "half an emoji \ud83d"], ids=ascii)
@pytest.mark.parametrize("count", [1, 3])
def test_each_chunk_is_one_event_whatever_its_text(text, count):
    chunks = [{"text": text, "number": number} for number in range(count)]
    *events, rest = Dialect().events(chunks).split(b"\n\n")
    assert ([event[:6] for event in events], rest) == ([b"data: "] * count, b"")
    assert [json.loads(event[6:]) for event in events] == chunks
