"""One ladder with its running parts, as a request sees it."""

import asyncio
from collections.abc import Mapping

from fallback_ladder.router.core.ladder import LadderState
from fallback_ladder.router.core.server import Server
from fallback_ladder.router.live.prober import Prober, ProberContext
from fallback_ladder.rungs.cache.cache import Cache
from fallback_ladder.rungs.config import CacheRung, SimilarRung
from fallback_ladder.rungs.similar.client import Similar, setup_of


class LiveLadder:
    def __init__(self, ladder: LadderState, probers: Mapping[Server, Prober], context: ProberContext) -> None:
        self.ladder, self.probers = ladder, probers
        self.clock, self.pools, self.scrub = context.clock, context.pools, context.scrub
        self.cache: Cache | None = None
        self._cache_task: asyncio.Task[None] | None = None
        self.similar: Similar | None = None
        self._similar_task: asyncio.Task[None] | None = None
        self.servers: dict[str, tuple[str, str | None]] = {}  # by URL: that URL as it may be shown, and its pod

    def use_stores(self, cache: CacheRung | None, similar: SimilarRung | None) -> list[asyncio.Task[None]]:
        """Returns the tasks that are ending, where a store or a worker has been replaced."""
        return self._use_cache(cache) + self._use_similar(cache, similar)

    def _use_similar(self, cache: CacheRung | None, rung: SimilarRung | None) -> list[asyncio.Task[None]]:
        setup = setup_of(self.ladder.name, rung, cache) if cache and cache.enabled and rung and rung.enabled else None
        if self.similar and setup and self.similar.adopt(setup):
            return []
        ending = [self._similar_task] if self._similar_task else []
        for task in ending:
            task.cancel()
        self.similar = Similar(setup) if setup else None
        self._similar_task = asyncio.create_task(self.similar.run()) if self.similar else None
        return ending

    def _use_cache(self, config: CacheRung | None) -> list[asyncio.Task[None]]:
        if self.cache and config and self.cache.is_same_store(config):
            self.cache.configure(config)
            return []
        closing = []
        if self.cache and self._cache_task:
            self._cache_task.cancel()
            closing = [self._cache_task, asyncio.create_task(self.cache.close())]
        self.cache = Cache(config, self.ladder.name) if config else None
        self._cache_task = asyncio.create_task(self.cache.run()) if self.cache else None
        return closing
