"""The cache in Redis or Valkey, shared by every replica and router that names it."""

import asyncio
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from redis import RedisError, exceptions
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from fallback_ladder.rungs.cache.entry import (
    ENTRY_OVERHEAD_BYTES,
    FORMAT_VERSION,
    CacheError,
    Entry,
    Page,
    Write,
    name_list,
)
from fallback_ladder.rungs.config.values import shown_url

_TIMEOUT_SECONDS = 2
# A ladder is one hash, of entries and their total size, and one sorted set of their ages.
# An entry is "stored_at rung,rung answer".
_PUT = f"""
local entries, ages = KEYS[1], KEYS[2]
local function drop(key)
    local size = redis.call('HSTRLEN', entries, key)
    if size > 0 then
        redis.call('HDEL', entries, key)
        redis.call('HINCRBY', entries, 'size', -size - {ENTRY_OVERHEAD_BYTES})
    end
    redis.call('ZREM', ages, key)
end
if redis.call('EXISTS', entries, ages) == 1 then redis.call('UNLINK', entries, ages) end -- the other was evicted
-- The server holds a script to its maxmemory only at its first write, and only if that can add data.
if #ARGV > 3 then redis.call('HINCRBY', entries, 'size', 0) end
for _, key in ipairs(redis.call('ZRANGEBYSCORE', ages, '-inf', ARGV[1], 'LIMIT', 0, 1000)) do drop(key) end
for at = 4, #ARGV, 3 do
    local key, entry, better = ARGV[at], ARGV[at + 1], ARGV[at + 2]
    local old_at, lowest = string.match(redis.call('HGET', entries, key) or '', '^(%S+) %S-([^, ]+) ')
    local is_fresh = lowest and (tonumber(old_at) or 0) >= tonumber(ARGV[1])
    if not (is_fresh and string.find(better, ',' .. lowest .. ',', 1, true)) then
        drop(key)
        redis.call('HSET', entries, key, entry)
        redis.call('HINCRBY', entries, 'size', #entry + {ENTRY_OVERHEAD_BYTES})
        redis.call('ZADD', ages, string.match(entry, '^%S+'), key)
    end
end
while tonumber(redis.call('HGET', entries, 'size') or 0) > tonumber(ARGV[2]) do
    local oldest = redis.call('ZRANGE', ages, 0, 0)[1]
    if not oldest then break end
    drop(oldest)
end
if #ARGV > 3 then
    redis.call('EXPIRE', entries, ARGV[3])
    redis.call('EXPIRE', ages, ARGV[3])
end
"""
_PAGE = """
local looked = redis.call('ZRANGEBYSCORE', KEYS[2], '(' .. ARGV[2], '+inf', 'WITHSCORES', 'LIMIT', 0, ARGV[3])
local found = {}
for at = 1, #looked, 2 do
    if string.sub(looked[at], 1, #ARGV[1]) == ARGV[1] then
        found[#found + 1] = {looked[at], redis.call('HGET', KEYS[1], looked[at])}
    end
end
return {found, #looked > 0 and {looked[2], looked[#looked]} or {}}
"""


class _Server:
    def __init__(self, url: str) -> None:
        self._url, self._shown = url, shown_url(url)
        self._client: Redis | None = None

    async def close(self) -> None:
        if self._client:
            await self._client.aclose()

    @contextmanager
    def _connected(self) -> Iterator[Redis]:
        task = asyncio.current_task()
        cancellations = task.cancelling() if task else 0
        try:
            if self._client is None:
                timeouts = dict.fromkeys(("timeout", "socket_timeout", "socket_connect_timeout"), _TIMEOUT_SECONDS)
                retry = Retry(NoBackoff(), 1, (exceptions.ConnectionError,))  # a pooled connection may be stale
                self._client = Redis.from_pool(
                    BlockingConnectionPool.from_url(self._url, max_connections=16, retry=retry, **timeouts)
                )
            yield self._client
        except (RedisError, OSError, ValueError, TypeError) as error:
            raise CacheError(f"{self._shown}: {str(error)[:200] or type(error).__name__}") from None
        finally:
            # The client uses `wait_for`, which on Python 3.11 can swallow a cancellation, so that a task never ends.
            if task and task.cancelling() > cancellations:
                raise asyncio.CancelledError


class RedisStore(_Server):
    def __init__(self, url: str, ladder: str) -> None:
        super().__init__(url)
        prefix = f"fallback-ladder:v{FORMAT_VERSION}:{{{ladder}}}"
        self._entries, self._ages = f"{prefix}:entries", f"{prefix}:ages"

    async def get(self, key: bytes) -> Entry | None:
        with self._connected() as client:
            return _entry(await client.hget(self._entries, key.hex()))

    async def page(self, prefix: bytes, after: float, count: int) -> Page:
        with self._connected() as client:
            found, times = await client.eval(_PAGE, 2, self._entries, self._ages, prefix.hex(), after, count)
            entries = [(bytes.fromhex(key.decode()), entry) for key, stored in found if (entry := _entry(stored))]
        return Page(entries, [*map(float, times)])

    async def put(self, writes: list[Write], expired_before: float, max_bytes: int) -> None:
        lifetime = max((write.entry.stored_at for write in writes), default=expired_before) - expired_before
        arguments: list[bytes | str | float] = [expired_before, max_bytes, int(lifetime) + 2]
        for write in writes:
            value = f"{write.entry.stored_at} {','.join(write.entry.rungs)} ".encode() + write.entry.answer
            arguments += [write.key.hex(), value, name_list(write.yields_to)]
        with self._connected() as client:
            await client.eval(_PUT, 2, self._entries, self._ages, *arguments)

    async def eviction_policy(self) -> str | None:
        """How the server drops keys when it is full, if it ever does."""
        with self._connected() as client:
            memory = await client.info("memory")
        policy = memory.get("maxmemory_policy")
        return policy if memory.get("maxmemory") and policy != "noeviction" else None


class RedisMap(_Server):
    """One hash of texts, beside the cache."""

    def __init__(self, url: str, key: str) -> None:
        super().__init__(url)
        self._key = key

    async def read(self) -> dict[str, str]:
        with self._connected() as client:
            stored = await client.hgetall(self._key)
            return {os.fsdecode(name): os.fsdecode(value) for name, value in stored.items()}

    async def write(self, entries: Mapping[str, str]) -> None:
        with self._connected() as client:
            await client.hset(self._key, mapping=dict(entries.items()))


def _entry(stored: object) -> Entry | None:
    if isinstance(stored, bytes):
        with suppress(ValueError):  # a damaged entry is a miss
            stored_at, rungs, answer = stored.split(b" ", 2)
            return Entry(answer, rungs.decode().split(","), float(stored_at))
    return None
