"""The prompts that a simulated server has kept in its KV cache, after vLLM's automatic prefix caching."""

import zlib
from collections import OrderedDict
from collections.abc import Sequence

BLOCK_TOKENS = 64  # reuse comes in whole blocks
_BLOCK_CHARACTERS = 4 * BLOCK_TOKENS

Parts = Sequence[tuple[int, int]]
"""A prompt from its start, as the identity and the tokens of each part. An identity covers all that came before."""


def parts_of(prompt: str) -> Parts:
    """One for each whole block."""
    parts, identity = [], 0
    for end in range(_BLOCK_CHARACTERS, len(prompt) + 1, _BLOCK_CHARACTERS):
        identity = zlib.crc32(prompt[end - _BLOCK_CHARACTERS : end].encode(errors="replace"), identity)
        parts.append((end << 32 | identity, BLOCK_TOKENS))
    return parts


class PrefixCache:
    """A part that running requests use is stored once, and is never evicted.

    The others stay until their room is needed. The least recently used goes first, and a prompt's end before its start.
    """

    def __init__(self) -> None:
        self.used_tokens = self.idle_tokens = 0
        self._used: dict[int, tuple[int, int]] = {}  # its tokens, and how many requests use it
        self._idle: OrderedDict[int, int] = OrderedDict()

    def reusable(self, parts: Parts, prompt_tokens: int) -> int:
        """The tokens that need no prefill. A prompt's last token always does, since it starts the answer."""
        found = 0
        for identity, tokens in parts:
            kept = self._used[identity][0] if identity in self._used else self._idle.get(identity, 0)
            found += min(kept, tokens)
            if kept < tokens:
                break
        return min(found, prompt_tokens - 1) // BLOCK_TOKENS * BLOCK_TOKENS

    def shared(self, parts: Parts) -> int:
        """The tokens that running requests already hold, and that therefore take no more room."""
        return sum(tokens for identity, tokens in parts if identity in self._used)

    def use(self, parts: Parts) -> None:
        for identity, tokens in parts:
            tokens, users = self._used.get(identity, (tokens, 0))
            self._used[identity] = tokens, users + 1
            if not users:
                self.used_tokens += tokens
                self.idle_tokens -= self._idle.pop(identity, 0)

    def release(self, parts: Parts, prefilled: int) -> None:
        """Only the first `prefilled` tokens are kept."""
        start = sum(tokens for _, tokens in parts)
        for identity, length in reversed(parts):
            start -= length
            tokens, users = self._used.pop(identity)
            if users > 1:
                self._used[identity] = tokens, users - 1
                continue
            self.used_tokens -= tokens
            if (kept := min(tokens, prefilled - start)) > 0:
                self._idle[identity] = kept
                self.idle_tokens += kept

    def evict(self, room: int) -> None:
        """Until the idle parts fit in `room`."""
        while (excess := self.idle_tokens - max(room, 0)) > 0:
            identity, tokens = next(iter(self._idle.items()))
            if tokens > excess:
                self._idle[identity] = tokens - excess
            else:
                del self._idle[identity]
            self.idle_tokens -= min(tokens, excess)
