"""The one right answer to each request. It follows from the prompt, the tenant and the model, and from nothing else.

Every word carries the tenant and the prompt's number, so a word in the wrong answer shows whose it was.
"""

import re
from dataclasses import dataclass
from hashlib import shake_128
from typing import NamedTuple

PROMPT_TOKENS = 10
WIDTH = 24  # of a vector; no word has more bytes
OWNER = re.compile(r"([a-z]\d+)_")
_ENDINGS = ("", "", "", "", "é", "語", "🙂", "\u2028.")  # of one to four bytes, to be split on the wire


@dataclass(frozen=True)
class Shape:
    """What an answer is made of."""

    text: bool = True
    words: tuple[int, int] = (8, 20)
    """The fewest and the most in its text."""
    reasoning: bool = False
    calls: int = 0
    json: bool = False
    lines: bool = False
    """Some tokens are line breaks, which a continuation must neither lose nor double."""


class Token(NamedTuple):
    part: str
    """`reasoning`, `text`, or the name of the tool whose arguments it belongs to."""
    text: str


def owner(tenant: str, topic: int) -> str:
    return f"{tenant}{topic}"


def tool_name(number: int) -> str:
    return f"tool{number}"


def tokens(shape: Shape, tenant: str, topic: int, model: str, choice: int = 0) -> list[Token]:
    mark = owner(tenant, topic)
    noise = iter(shake_128(f"{mark} {model} {choice}".encode()).digest(64))

    def words(fewest: int, most: int) -> list[str]:
        values = [next(noise) for _ in range(fewest + next(noise) % (most - fewest + 1))]
        # Numbered, since a continuation that repeats the first word is rightly taken for a fresh start.
        return [f" {mark}_{value:02x}{at:02}{_ENDINGS[value % len(_ENDINGS)]}" for at, value in enumerate(values)]

    def as_json(inside: list[str]) -> list[str]:
        return ['{"value":"', *inside, '"}']

    found = [Token("reasoning", word) for word in words(3, 8)] if shape.reasoning else []
    if shape.text:
        text = as_json(words(4, 12)) if shape.json else words(*shape.words)
        if shape.lines:
            text = [piece for word in text for piece in (word, "\n")][:-1]
        found += [Token("text", word) for word in text]
    for number in range(shape.calls):
        found += [Token(tool_name(number), word) for word in as_json(words(1, 4))]
    return found


def joined(found: list[Token]) -> dict[str, str]:
    """Each part in full, in order."""
    parts: dict[str, str] = {}
    for part, text in found:
        parts[part] = parts.get(part, "") + text
    return parts


def vector_of(word: str) -> list[float]:
    return [float(byte) for byte in word.encode().ljust(WIDTH)]


def word_of(vector: list[float]) -> str:
    """Raises ValueError if no word has this vector."""
    word = bytes(map(int, vector)).decode().rstrip(" ")
    if vector_of(word) != vector:
        raise ValueError("a vector was changed")
    return word
