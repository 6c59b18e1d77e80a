"""Records are entries of the ladder's cache, so they share its store, its lifetime and its size with the answers."""

import math
import time
from collections.abc import AsyncIterator, Sequence

import msgspec
from pydantic import SecretStr

from fallback_ladder.rungs.cache.cache import Cache
from fallback_ladder.rungs.cache.entry import CacheError
from fallback_ladder.rungs.config import CacheRung
from fallback_ladder.rungs.similar import record
from fallback_ladder.rungs.similar.messages import Setup
from fallback_ladder.rungs.similar.record import KEY_PREFIX, Record

OVERLAP_SECONDS = 10.0  # a record may reach the store this long after its time: writes are batched, and clocks differ


class Records:
    def __init__(self, setup: Setup) -> None:
        self._cache = Cache(_config(setup), setup.ladder)
        self.problem: str | None = None
        self.oldest = -math.inf  # the cache holds no answer from before this time
        self._read_until = 0.0

    def configure(self, setup: Setup) -> None:
        self._cache.configure(_config(setup))

    def save(self, learned: Record, rungs: Sequence[str]) -> None:
        self._cache.remember(learned.key, record.encode(learned), rungs, yields_to=())

    async def write(self) -> None:
        await self._cache.run()

    async def news(self) -> AsyncIterator[Record]:
        """What has been stored since the last call, and some that it gave too. The first call gives everything."""
        started = time.time()
        try:
            async for entry in self._cache.scan(KEY_PREFIX, after=self._read_until - OVERLAP_SECONDS):
                try:
                    yield record.decode(entry.answer)
                except msgspec.DecodeError:
                    continue
            expired = started - self._cache.config.ttl_seconds
            self.oldest = max(await self._cache.oldest() or started - OVERLAP_SECONDS, expired)
        except CacheError as error:
            self.problem = str(error)
        else:
            self.problem, self._read_until = None, started

    async def close(self) -> None:
        await self._cache.close()


def _config(setup: Setup) -> CacheRung:
    """The ladder file's reader has checked these values already."""
    return CacheRung.model_construct(
        name="cache",
        path=setup.path,
        url=SecretStr(setup.url) if setup.url else None,
        ttl_seconds=setup.ttl_seconds,
        max_megabytes=setup.max_megabytes,
    ).owned_by(setup.owner)
