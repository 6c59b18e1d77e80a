"""Token counts across the legs of a stream."""

from typing import Any

from fallback_ladder.rungs.codec import count, dig


class Usage:
    def __init__(self) -> None:
        self.latest: dict[str, Any] | None = None  # as the current leg's server last gave it
        self._earlier_tokens = 0
        self._prompt_tokens: int | None = None  # of the client's own prompt

    def begin_leg(self, tokens_so_far: int) -> None:
        if not self._earlier_tokens:
            self._prompt_tokens = count(dig(self.latest, "prompt_tokens"))
        self.latest, self._earlier_tokens = None, tokens_so_far

    def completion_tokens(self, events_in_leg: int) -> int:
        """Where a server keeps no running count, each of its events counts as one token."""
        return self._earlier_tokens + (count(dig(self.latest, "completion_tokens")) or events_in_leg)

    def whole(self) -> dict[str, Any] | None:
        """As if one server had written it all. A later leg reads the earlier text as part of its prompt."""
        if self.latest is None or not self._earlier_tokens:
            return self.latest
        prompt = self._prompt_tokens or max((count(self.latest.get("prompt_tokens")) or 0) - self._earlier_tokens, 0)
        completion = self.completion_tokens(0)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
