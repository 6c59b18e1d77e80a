"""The token counts of an answer that several servers wrote, as if one had written it all."""

from collections import deque

from fallback_ladder.rungs.codec import count, dig
from fallback_ladder.rungs.protocols.base import Json

_MARKS_KEPT = 128


class Usage:
    """Only what the client has been sent is counted. Output that was dropped, or will be written again, is not."""

    def __init__(self) -> None:
        self.earlier_tokens = 0  # from attempts that broke
        self._prompt_tokens: int | None = None  # of the client's own prompt
        self._is_prompt_extended = self._is_estimate = False
        # For the current attempt's latest events: the length of the text so far, and the tokens written by then.
        self.marks: deque[tuple[int, int]] = deque([(0, 0)], _MARKS_KEPT)

    def settle(self, reported: Json | None, length: int, kept: int) -> None:
        """Close the count of an attempt that broke, once its text had brought the answer to `length` characters.

        The next attempt carries on from the first `kept` of them.
        """
        if not self._is_prompt_extended:
            self._prompt_tokens = count(dig(reported, "prompt_tokens"))
        self._is_prompt_extended = kept > 0
        self._is_estimate |= not count(dig(reported, "completion_tokens"))
        self.earlier_tokens += self._tokens_within(kept)
        self.marks = deque([(length, 0)], _MARKS_KEPT)

    def total(self, reported: Json | None) -> Json | None:
        """`reported` is the current attempt's own usage."""
        if reported is None or not (self.earlier_tokens or self._is_prompt_extended):
            return reported
        prompt = count(reported.get("prompt_tokens")) or 0
        if self._is_prompt_extended:  # this server read the earlier text as part of its prompt
            prompt = self._prompt_tokens or max(prompt - self.earlier_tokens, 0)
        return self._counts(prompt, self.earlier_tokens + (count(reported.get("completion_tokens")) or 0))

    def so_far(self, estimated_prompt: int) -> Json:
        """For an answer that the router ends itself, after a break."""
        self._is_estimate |= not self._prompt_tokens
        return self._counts(self._prompt_tokens or estimated_prompt, self.earlier_tokens)

    def _counts(self, prompt: int, completion: int) -> Json:
        counts: Json = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return counts | {"estimated": True} if self._is_estimate else counts

    def _tokens_within(self, kept: int) -> int:
        """How many tokens end within the first `kept` characters. A token that is cut in two is written again."""
        end, tokens = self.marks[0]
        for length, written in self.marks:
            if length > max(kept, end):
                return tokens + (written - tokens) * max(kept - end, 0) // (length - end)
            end, tokens = length, written
        return tokens
