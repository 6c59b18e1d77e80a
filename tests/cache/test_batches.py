"""How long answers are gathered before they are written."""

import asyncio

import pytest

from fallback_ladder.rungs.cache import cache as cache_module

from .entries import remember


@pytest.mark.parametrize(
    ("arrivals", "size", "waits"),
    [([5] * 20, 10, 1), ([100, 100, 0], 10, 3), ([100] * 20, 10, 10), ([100] * 20, 11_000, 2)],
    ids=["quiet", "a burst", "busy", "large answers"],
)
async def test_only_a_busy_cache_waits_longer_and_never_for_long(open_cache, monkeypatch, arrivals, size, waits):
    cache, slept = open_cache(), []

    async def sleep(seconds):
        for _ in range(arrivals[len(slept)]):
            remember(cache, b"key", b"x" * size)
        slept.append(seconds)

    with monkeypatch.context() as patch:
        patch.setattr(asyncio, "sleep", sleep)
        await cache._wait_for_batch()
    assert slept == [cache_module.BATCH_SECONDS] * waits
