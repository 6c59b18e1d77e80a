"""The worker's embedding model."""

import asyncio
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fallback_ladder.models import ModelError, ModelSpec
from fallback_ladder.models.encoder import Encoder, TooLong
from fallback_ladder.rungs.similar.question import digest_of
from fallback_ladder.rungs.similar.record import cosines, packed

ANSWER_TOKENS = 128  # answers are compared by this much of their start
_REMEMBERED = 20_000
_UNRELATED = ("How long should I boil an egg?", "The train to the coast leaves at noon.")
_MOST_WHEN_UNRELATED = 0.5


class Embedder:
    """One thread of the model. Learning and lookups each have their own, so a lookup never waits for a long answer."""

    def __init__(self, spec: ModelSpec, path: Path) -> None:
        """Blocks. Raises ModelError."""
        self._encoder = Encoder(spec, path, threads=1)
        if self._encoder.task != "embed":
            raise ModelError(f"{spec.model} is not an embedding model.")
        one, other = map(packed, self._encoder.embed(_UNRELATED))
        if cosines(one, [other])[0] > _MOST_WHEN_UNRELATED:
            raise ModelError(f"{spec.model} finds even unrelated sentences similar. Name another embedding model.")
        self._thread = ThreadPoolExecutor(1)
        self._recent: OrderedDict[tuple[bytes, int | None], bytes] = OrderedDict()

    async def question(self, text: str) -> bytes | None:
        """None if the model cannot read all of it, since the rest might differ unseen."""
        try:
            return await self._embed(text, keep=None)
        except TooLong:
            return None

    async def answer(self, text: str) -> bytes:
        return await self._embed(text[: 20 * ANSWER_TOKENS], keep=min(ANSWER_TOKENS, self._encoder.context_tokens))

    async def _embed(self, text: str, keep: int | None) -> bytes:
        key = (digest_of(text), keep)
        vector = self._recent.pop(key, b"") or await asyncio.wrap_future(self._thread.submit(self._run, text, keep))
        self._recent[key] = vector
        if len(self._recent) > _REMEMBERED:
            self._recent.popitem(last=False)
        return vector

    def _run(self, text: str, keep: int | None) -> bytes:
        tokens = self._encoder.tokenize([text.encode(errors="replace").decode()], keep)
        return packed(self._encoder.run(tokens)[0][0])
