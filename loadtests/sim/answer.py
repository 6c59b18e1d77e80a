"""A simulated answer: reasoning, then text or JSON, then tool calls. Every token of it follows from the prompt."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fallback_ladder.loadtests.sim import text

CALL_TOKENS = 20


class Piece(NamedTuple):
    """Consecutive tokens of one part of an answer."""

    part: Literal["reasoning", "content", "call"]
    text: str
    call: int
    """Which call these arguments belong to."""
    is_first: bool


@dataclass(frozen=True, slots=True)
class Answer:
    seed: int
    text_tokens: int
    reasoning_tokens: int = 0
    calls: tuple[str, ...] = ()
    """The name of the tool that each call uses."""
    is_json: bool = False

    @property
    def tokens(self) -> int:
        return self.reasoning_tokens + self.text_tokens + len(self.calls) * CALL_TOKENS

    @property
    def reasoning(self) -> str:
        return "".join(piece.text for piece in self.pieces(0, self.tokens) if piece.part == "reasoning")

    @property
    def content(self) -> str:
        return "".join(piece.text for piece in self.pieces(0, self.tokens) if piece.part == "content")

    @property
    def arguments(self) -> list[str]:
        return [piece.text for piece in self.pieces(0, self.tokens) if piece.part == "call"]

    def pieces(self, start: int, stop: int) -> Iterator[Piece]:
        """Tokens `start` up to but not including `stop`. Each part has words of its own."""
        if start < (end := self.reasoning_tokens):
            yield Piece("reasoning", text.tokens(self.seed + 1, start, min(stop, end)), 0, start == 0)
        start, stop = start - end, stop - end
        if said := _words(self.seed, start, stop, self.text_tokens, self.is_json):
            yield Piece("content", said, 0, start <= 0)
        for call in range(len(self.calls)):
            offset = self.text_tokens + call * CALL_TOKENS
            if said := _words(self.seed + 2 + call, start - offset, stop - offset, CALL_TOKENS, as_json=True):
                yield Piece("call", said, call, start <= offset)


def _words(seed: int, start: int, stop: int, length: int, as_json: bool) -> str:
    said = text.tokens(seed, max(start, 0), min(stop, length))
    if not said or not as_json:
        return said
    # With no space in the opening, the tokens of any part can be counted by its spaces.
    return ('{"text":"' if start <= 0 else "") + said + ('"}' if stop >= length else "")
