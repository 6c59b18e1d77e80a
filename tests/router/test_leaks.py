"""A short soak. The ten-minute one, with memory and sockets, is part of the benchmark."""

import asyncio
import gc
import random
from collections import Counter

import pytest

from fallback_ladder.router.core.lease import Lease
from fallback_ladder.router.core.queue import Waiter
from fallback_ladder.router.core.server import Flight
from fallback_ladder.router.core.walk import Walk
from fallback_ladder.router.hosts.exchange import Exchange
from fallback_ladder.router.http.client import Client
from fallback_ladder.router.request.attempt import Attempt
from fallback_ladder.router.request.driver import Driver
from fallback_ladder.router.request.handler import OpenRequest
from fallback_ladder.router.request.record import Record
from fallback_ladder.rungs.adapt.adapter import Adapter
from fallback_ladder.rungs.protocols.base import Request
from fallback_ladder.rungs.protocols.transcript import Transcript
from support.backend import Call, failing
from support.router import until

PER_REQUEST = (OpenRequest, Driver, Walk, Lease, Attempt, Client, Transcript, Flight, Waiter, Record)


@pytest.fixture
def no_collector():
    """A busy router seldom collects, so whatever is left to the collector makes its memory creep."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


async def test_failures_and_hang_ups_leave_nothing_behind(serve, a, b, cache, no_collector):
    chance = random.Random(30)
    scripts = [Call.answer, Call.answer, Call.reset, Call.hang, failing(500), failing(400), lambda call: call.words(3)]
    a.script = lambda call: chance.choice(scripts)(call)
    impatient = {"url": a, "request_timeout_seconds": 0.2, "max_concurrency": 8}
    router = await serve({"a": impatient, "b": {"url": b, "max_concurrency": 2}, "cached": cache})

    async def client(number):
        for turn in range(15):
            reader, writer = await router.dial(stream=bool(turn % 2), user=f"{number} {turn}", seed=chance.random())
            if chance.random() < 0.7:
                await reader.readline()
            writer.close()

    def ours():
        return [task for task in asyncio.all_tasks() if "fallback_ladder" in task.get_coro().cr_code.co_filename]

    def held():
        return Counter(type(one) for one in gc.get_objects() if issubclass(type(one), PER_REQUEST))

    tasks, before = len(ours()), held()
    await asyncio.gather(*map(client, range(20)))
    assert len(await router.logged("request", 300)) == 300
    await until(lambda: not a.open and not b.open and len(ours()) <= tasks, "the tasks to end")
    await until(lambda: held() <= before, "the requests' objects to be freed")
    assert await router.metric("ladder_rung_in_flight") == 0


async def test_no_object_of_an_open_request_shows_its_key_or_prompt(serve, a):
    release = a.hold()
    router = await serve({"a": a}, keys=[{"name": "web", "key": "sk-hidden"}], key="sk-hidden")
    answer = asyncio.create_task(router.ask("a private word", stream=True))
    await until(lambda: a.open)
    found = [one for one in gc.get_objects() if issubclass(type(one), (*PER_REQUEST, Exchange, Request, Adapter))]
    assert {Exchange, Request, Adapter, Attempt} <= set(map(type, found))
    assert [type(one) for one in found if "sk-hidden" in repr(one) or "private" in repr(one)] == []
    release.set()
    await answer
