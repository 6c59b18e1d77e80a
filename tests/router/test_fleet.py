"""Several replicas as one router. They share a board in this process; the host tests repeat this on Ray."""

import asyncio

import pytest

from fallback_ladder.router.fleet.board import Board
from fallback_ladder.router.fleet.member import BoardUnreachable
from support.router import until


class Link:
    """A board that can be cut off, or replaced by an empty one."""

    def __init__(self):
        self.board = Board()

    def __getattr__(self, method):
        async def call(*arguments):
            if self.board is None:
                await asyncio.sleep(0)
                raise BoardUnreachable
            return await getattr(self.board, method)(*arguments)

        return call


@pytest.fixture
def link():
    return Link()


@pytest.fixture
def pair(serve, link):
    async def start(rungs, policy=None):
        replicas = [await serve(rungs, policy, hosting={"board": link}) for _ in range(2)]
        await sync(*replicas)
        return replicas

    return start


async def sync(*replicas):
    for replica in replicas:
        await replica.status()


async def drain(router, **order):
    async with router.http.post("/ladder/drains", json={"ladder": "chat"} | order) as response:
        return response.status


async def test_replicas_share_a_limit(pair, a, b):
    a.hold()
    b.hold()
    replicas = await pair({"a": {"url": a, "max_concurrency": 4}, "b": b})
    held = [await replicas[n % 2].begin() for n in range(16)]
    await sync(*replicas)
    assert (a.most_open, b.open) == (4, 12)
    assert [rung["in_flight"] for rung in (await replicas[0].rungs()).values()] == [4, 12]
    for reading in held:
        reading.cancel()


async def test_counters_never_fall(pair, serve, link, a):
    async def answered(router):
        return await router.metric("ladder_requests_total", outcome="ok")

    first, second = await pair({"a": a})
    for router in (first, first, second):
        await router.ask()
    await sync(first, second)
    assert [await answered(first), await answered(second)] == [3, 3]
    await first.close()
    assert await answered(second) == 3
    link.board = None
    await second.ask()
    assert (await answered(second), (await second.status())["isolated"]) == (4, True)
    link.board = Board()
    await until(link.board.overview)
    assert await answered(await serve({"a": a}, hosting={"board": link})) == 4


async def test_an_alert_fires_once_even_if_its_replica_dies(pair, a, b):
    first, second = await pair({"a": a, "b": b}, {"max_degraded_seconds": 0.1})
    await a.kill()
    await first.logged("alert")
    await second.until_rung("a", state="down")
    assert await second.metric("ladder_transitions_total", rung="a", to="down") == 1
    await first.close()
    assert (await second.metric("ladder_degraded_alert"), (await second.ask()).rung) == (1, "b")
    await a.start()
    await second.logged("all_clear")
    assert (len(first.lines("alert")), second.lines("alert")) == (1, [])


async def test_a_drain_reaches_every_replica_and_outlives_the_board(pair, link, a, b):
    first, second = await pair({"a": a, "b": b})
    assert await drain(first, rung="a") == 200
    assert (await second.ask()).reason == "a=draining"
    link.board = None
    await sync(first, second)
    assert (await drain(first, rung="b"), (await second.ask()).reason) == (503, "a=draining")
    link.board = Board()
    await second.until_status(lambda status: status["replicas"] == 2 and status["drains"])
