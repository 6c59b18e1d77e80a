"""What a simulated model says: `[simulated] fir1 bay2 oak3 ...`, the same on every machine.

The words depend on the prompt and each carries its position, so a lost, repeated or foreign token shows.
"""

import re
import zlib
from collections.abc import Iterable

MARK = "[simulated]"
DEFAULT_ANSWER_TOKENS = 64

_WORDS = (
    "ash",
    "bay",
    "cod",
    "dew",
    "elm",
    "fir",
    "gum",
    "hay",
    "ivy",
    "jet",
    "kit",
    "log",
    "oak",
    "pea",
    "rye",
    "sky",
)
_ASKED_LENGTH = re.compile(r"\bin ([1-9]\d{0,5}) tokens\b")
_ASKED_REASONING = re.compile(r"\bthink for (\d{1,6}) tokens\b")
_ASKED_CALLS = re.compile(r"\bmake (\d{1,2}) calls?\b")


def count_tokens(text: str) -> int:
    return max(1, len(text) // 4)


def chat_prompt(turns: Iterable[tuple[str, str]]) -> str:
    """The prompt for a conversation given as (role, text) pairs."""
    return "\n".join(f"{role}: {text}" for role, text in turns)


def seed_of(prompt: str) -> int:
    return zlib.crc32(prompt.encode(errors="replace"))


def tokens(seed: int, start: int, stop: int) -> str:
    """Tokens `start` up to but not including `stop`."""
    return "".join(
        f" {_WORDS[((seed + 1) * (at * 2654435761 + 1) >> 24) % len(_WORDS)]}{at}" if at else MARK
        for at in range(start, stop)
    )


def answer(prompt: str, length: int) -> str:
    return tokens(seed_of(prompt), 0, length)


def chat_answer(user_message: str, length: int) -> str:
    """The answer to a conversation of one user message."""
    return answer(chat_prompt([("user", user_message)]), length)


def asked_length(prompt: str) -> int | None:
    """A prompt that says "in 40 tokens" gets an answer that stops there by itself."""
    return _last_number(_ASKED_LENGTH, prompt)


def asked_reasoning(message: str) -> int:
    """As in "think for 30 tokens"."""
    return _last_number(_ASKED_REASONING, message) or 0


def asked_calls(message: str) -> int:
    """As in "make 2 calls"."""
    return _last_number(_ASKED_CALLS, message) or 0


def _last_number(pattern: re.Pattern[str], prompt: str) -> int | None:
    found = pattern.findall(prompt)
    return int(found[-1]) if found else None


def split_continuation(prompt: str) -> tuple[str, int]:
    """Split a text completion's prompt into the original and the number of answer tokens appended to it."""
    original, mark, rest = prompt.rpartition(MARK)
    said = (mark + rest).rstrip()
    length = len(said.split())
    return (original, length) if mark and answer(original, length) == said else (prompt, 0)
