"""How many of a broken attempt's tokens count toward the answer."""

import pytest

from fallback_ladder.rungs.protocols.usage import Usage


@pytest.mark.parametrize(
    ("events", "kept"),
    [
        ([("One", 1), (" two", 2)], 2),
        ([("One", 1), (" ", 2), ("two", 3)], 3),
        ([("One", 1), (".\n", 2)], 1),
        ([("One", 1), ("twos    ", 5)], 3),
        ([("", 7), ("\n", 8)], 7),
        ([("One", 1), ("\n", 1), ("", 2)], 1),
        ([("One", 1), *[("\n", 2 + more) for more in range(500)]], 1),
    ],
    ids=["words", "an inner space", "a cut token", "several tokens", "reasoning", "after the space", "a long run"],
)
def test_trailing_white_space_is_not_counted_since_it_will_be_written_again(events, kept):
    usage = Usage()
    for attempts in (1, 2):
        for text, tokens in events:
            usage.note(text, tokens)
        usage.settle(None, is_continued=True)
        assert usage.earlier_tokens == kept * attempts
