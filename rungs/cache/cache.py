"""One ladder's cache. Writes are batched in the background, and no failure of the store reaches a request."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from pathlib import Path

from fallback_ladder.rungs.cache.checksum import CHECKSUM_BYTES, verified, with_checksum
from fallback_ladder.rungs.cache.entry import ENTRY_OVERHEAD_BYTES, CacheError, CacheStore, Entry, Write
from fallback_ladder.rungs.cache.sqlite import SqliteStore, default_path
from fallback_ladder.rungs.config import CacheRung

BATCH_SECONDS = 0.1
CHECK_SECONDS = 5.0
READ_SECONDS = 1.0
MAX_PENDING_BYTES = 16 * 2**20  # past this, a store that cannot keep up loses new entries
_BUSY_ENTRIES = 50  # with this many new entries in BATCH_SECONDS, a batch waits for more
_MAX_BATCH_WAITS = 10
_FULL_BATCH_BYTES = 2 * 2**20
_PAGE_ENTRIES = 1000
_TOO_SLOW = "the cache is too slow"


class Cache:
    """`remember` only queues an answer, `run` writes the queue in batches, and `recall` sees both.

    - A failed write loses its batch and sets `problem`, which status shows until the store works again.
    - After a write has timed out, reads fail at once, so that no request waits for a store that hangs.
    - An entry that is expired or damaged is a miss.
    """

    def __init__(self, config: CacheRung, ladder: str, wall_time: Callable[[], float] = time.time) -> None:
        self.configure(config)
        self.problem: str | None = None
        self._store = _open(config, ladder)
        self._wall_time = wall_time
        self._pending: list[Write] = []
        self._pending_bytes = 0
        self._batch: list[Write] = []  # being written
        self._wanted = asyncio.Event()
        self._writing = asyncio.Lock()
        self._write_failed = False
        self._is_hung = False  # the last write timed out, so no request is made to wait for a read

    def configure(self, config: CacheRung) -> None:
        """For the same store."""
        self.config, self._max_bytes = config, int(config.max_megabytes * 1e6)

    def is_same_store(self, config: CacheRung) -> bool:
        return (config.path, config.url) == (self.config.path, self.config.url)

    def remember(self, key: bytes, answer: bytes, rungs: Sequence[str], yields_to: Sequence[str]) -> None:
        size = len(answer) + ENTRY_OVERHEAD_BYTES
        if size + CHECKSUM_BYTES <= self._max_bytes and self._pending_bytes + size <= MAX_PENDING_BYTES:
            if not self._pending:
                self._wanted.set()
            self._pending.append(Write(key, Entry(answer, rungs, self._wall_time()), yields_to))
            self._pending_bytes += size

    async def recall(self, key: bytes) -> tuple[Entry, float] | None:
        """A fresh entry and its age in seconds. Raises CacheError."""
        if self._is_hung:
            self._wanted.set()  # the writer finds out whether it is back
            raise CacheError(_TOO_SLOW)
        unwritten = [write for write in (*self._batch, *self._pending) if write.key == key]
        try:
            async with asyncio.timeout(READ_SECONDS):
                stored = self._if_fresh(await self._store.get(key))
        except TimeoutError:
            self.problem = _TOO_SLOW
            self._wanted.set()
            raise CacheError(_TOO_SLOW) from None
        entry = stored and verified(key, stored)
        for write in unwritten:
            if entry is None or entry.rungs[-1] not in write.yields_to:
                entry = self._if_fresh(write.entry)
        return (entry, max(self._wall_time() - entry.stored_at, 0)) if entry else None

    async def scan(self, prefix: bytes, after: float) -> AsyncIterator[Entry]:
        """The fresh entries stored after a time whose keys have this prefix, oldest first. Raises CacheError."""
        while (page := await self._store.page(prefix, after, _PAGE_ENTRIES)).times:
            for key, stored in page.entries:
                if entry := self._if_fresh(verified(key, stored)):
                    yield entry
            after = page.times[-1]

    async def oldest(self) -> float | None:
        """When the oldest entry was stored. Raises CacheError."""
        return next(iter((await self._store.page(b"", 0, 1)).times), None)

    async def forget(self, rung: str) -> int:
        """Drop the entries that this rung had a part in, and count them. Raises CacheError."""
        await self.flush()
        return await self._store.forget(rung)

    async def run(self) -> None:
        """Write what is pending; when nothing is, drop what has expired, which also tests the store."""
        while True:
            await self.flush()
            with suppress(TimeoutError):
                async with asyncio.timeout(CHECK_SECONDS):
                    await self._wanted.wait()
                await self._wait_for_batch()

    async def flush(self) -> None:
        async with self._writing:
            self._batch, self._pending, self._pending_bytes = self._pending, [], 0
            self._wanted.clear()
            started = time.monotonic()
            writes = [Write(one.key, with_checksum(one.key, one.entry), one.yields_to) for one in self._batch]
            try:
                await self._store.put(writes, self._wall_time(), self.config.ttl_seconds, self._max_bytes)
            except CacheError as error:
                self._is_hung = error.is_hung
                self._write_failed = bool(self._batch) and self.problem in (None, str(error))
                self.problem = str(error)
            else:
                self._is_hung = False
                is_slow = self.problem == _TOO_SLOW and time.monotonic() - started >= READ_SECONDS
                if (self._batch or not self._write_failed) and not is_slow:  # a full disk still takes an empty batch
                    self.problem = None
            finally:
                self._batch = []

    async def close(self) -> None:
        if self._pending:
            await self.flush()
        await self._store.close()

    async def _wait_for_batch(self) -> None:
        """A busy cache waits longer. Most of a write's cost is in index pages, which a larger batch shares."""
        for _ in range(_MAX_BATCH_WAITS):
            before = len(self._pending)
            await asyncio.sleep(BATCH_SECONDS)
            if len(self._pending) - before < _BUSY_ENTRIES or self._pending_bytes >= _FULL_BATCH_BYTES:
                return

    def _if_fresh(self, entry: Entry | None) -> Entry | None:
        return entry if entry and self._wall_time() - entry.stored_at < self.config.ttl_seconds else None


def _open(config: CacheRung, ladder: str) -> CacheStore:
    if config.url:
        from fallback_ladder.rungs.cache.redis import RedisStore  # slow to import, and most routers have no Redis

        return RedisStore(config.url.get_secret_value(), ladder)
    return SqliteStore(Path(config.path) if config.path else default_path(), ladder, config.owner)
