"""Full is not down: spilling, waiting, and clients that do not keep up."""

import asyncio

import openai
import pytest

from fallback_ladder.router.core import queue
from support.backend import TEXT, Call
from support.router import until

ONE_SLOT = {"max_concurrency": 1}


async def test_a_rung_at_its_limit_spills_and_owes_no_streak(serve, a, b):
    gate = a.hold()
    router = await serve({"a": {"url": a, "max_concurrency": 2}, "b": b})
    held = [await router.begin() for _ in range(2)]
    assert (await router.ask()).reason == "a=full"
    assert {"state": "up", "full": True, "in_flight": 2, "limit": 2}.items() <= (await router.rungs())["a"].items()
    gate.set()
    await asyncio.gather(*held)
    assert (await router.ask()).rung == "a"


async def test_a_conversation_stays_on_one_endpoint(serve, a, b, c):
    router = await serve({"a": [a, b, c]})
    for topic in range(12):
        messages = [{"role": "system", "content": "Be brief."}]
        for turn in range(3):
            messages += [{"role": "user", "content": f"topic {topic}, turn {turn}"}]
            await router.ask(messages=messages)
            messages += [{"role": "assistant", "content": "Yes."}]
    topics = [{call.body["messages"][1]["content"] for call in one.calls} for one in (a, b, c)]
    assert sum(map(len, topics)) == 12
    assert max(map(len, topics)) < 12


async def test_a_client_that_does_not_read_holds_the_server_back(serve, a, b):
    held_back = a.flood()
    router = await serve({"a": a, "b": b}, {"stall_timeout_seconds": 2})
    _, writer = await router.dial(stream=True)
    assert await held_back(20) < 30, "no more than the sockets' own buffers"
    router.clock.advance(100)
    await held_back(20)
    assert (a.open, b.calls, (await router.states())["a"]) == (1, [], "up")
    router.clock.advance(600)
    await until(lambda: not a.open)
    assert (b.calls, (await router.states())["a"]) == ([], "up")
    writer.close()


@pytest.mark.parametrize(
    "metrics",
    [
        'vllm:gpu_cache_usage_perc{model_name="m"} 0.98\n',
        "vllm:kv_cache_usage_perc 0.98\n",
        "".join(f'vllm:kv_cache_usage_perc{{engine="{n}"}} {0.98 if n == 5 else 0.1}\n' for n in range(8)),
    ],
    ids=["old name", "new name", "one of eight"],
)
async def test_a_nearly_full_kv_cache_spills(serve, a, b, metrics):
    a.metrics = metrics
    router = await serve({"a": a, "b": b})
    assert (await router.ask()).reason == "a=full"
    a.metrics = ""
    endpoint = (await router.until_rung("a", full=False))["endpoints"][0]
    assert (endpoint["kv_usage"], endpoint["waiting"]) == (None, None)
    assert (await router.ask()).rung == "a"


async def test_load_from_other_clients_counts_against_the_limit(serve, a, b):
    a.metrics = "vllm:num_requests_running 4\nvllm:num_requests_waiting 0\n"
    assert (await (await serve({"a": {"url": a, "max_concurrency": 4}, "b": b})).ask()).reason == "a=full"


async def test_a_cold_rung_is_not_flooded_and_can_fall_at_once(serve, a, b):
    async def burst():
        """How many of 40 long prompts the rung is given before it has answered any."""
        a.calls.clear()
        b.calls.clear()
        gate = a.hold()
        asking = [asyncio.create_task(router.ask("word " * 1000)) for _ in range(40)]
        await until(lambda: len(a.calls) + len(b.calls) == 40)
        gate.set()
        await asyncio.gather(*asking)
        return len(a.calls)

    await a.kill()
    a.metrics = "vllm:num_requests_waiting 1000\n"
    router = await serve({"a": a, "b": b})
    await a.start()
    await router.until_rung("a", state="up")
    router.clock.hold()
    cold = await burst()
    router.clock.advance(20)
    assert 0 < cold < await burst()
    await a.kill()
    assert (await router.ask()).rung == "b"


async def test_a_burst_at_an_idle_rung_does_not_spill(serve, a, b):
    gate = asyncio.Event()

    async def after_all_have_come(call):
        await gate.wait()
        await call.answer()

    a.script = after_all_have_come
    router = await serve({"a": a, "b": b})
    router.clock.hold()
    asking = [asyncio.create_task(router.ask(f"short {n}", stream=bool(n % 2))) for n in range(100)]
    await until(lambda: len(a.calls) + len(b.calls) == 100)
    gate.set()
    assert {seen.rung for seen in await asyncio.gather(*asking)} == {"a"}


async def test_a_request_that_queues_for_too_long_is_moved(serve, a, b):
    async def probe(request):
        a.metrics = f"vllm:num_requests_running 1\nvllm:num_requests_waiting {a.open}\n"

    a.script, a.probe = Call.hang, probe
    router = await serve({"a": a, "b": b}, {"max_queue_seconds": 0.1})
    for stream in (True, False):
        seen = await router.ask(stream=stream)
        assert (seen.text, seen.reason) == (TEXT, "a=full")
        await until(lambda: not a.open)
        await router.until_status(lambda status: status["ladders"]["chat"]["rungs"][0]["endpoints"][0]["waiting"] == 0)
    assert (len(a.calls), (await router.states())["a"]) == (2, "up")


async def test_waiters_are_served_in_order(serve, a):
    gate = a.hold()
    router = await serve({"a": {"url": a, **ONE_SLOT}}, {"max_wait_seconds": 60})
    asking = [await router.begin("0")]
    for n in range(1, 5):
        asking.append(asyncio.create_task(router.ask(str(n))))
        await router.until_waiting(n)
    gate.set()
    await asyncio.gather(*asking)
    assert ([call.body["messages"][0]["content"] for call in a.calls], a.most_open) == (list("01234"), 1)


async def test_a_bounded_wait_then_a_503(serve, a, b, cache):
    a.hold()
    await b.kill()
    router = await serve({"a": {"url": a, **ONE_SLOT}, "b": b, "cached": cache})
    holder, waiter = await router.begin(), asyncio.create_task(router.ask("new"))
    await router.until_waiting(1)
    router.clock.advance(10)
    with pytest.raises(openai.InternalServerError, match="a=full, b=down, cached=miss") as refusal:
        await waiter
    headers = refusal.value.response.headers
    assert (refusal.value.code, headers["x-should-retry"]) == ("ladder_exhausted", "false")
    assert 1 <= int(headers["retry-after"]) <= 4
    holder.cancel()


async def test_max_wait_can_only_shorten_the_wait(serve, a):
    a.hold()
    router = await serve({"a": {"url": a, **ONE_SLOT}}, {"max_wait_seconds": 0.2})
    holder = await router.begin()
    for wait, waited in (("0", False), ("3600", True)):
        async with router.post(headers={"x-ladder-max-wait": wait}) as response:
            assert (response.status, "x-should-retry" in response.headers) == (503, waited)
    holder.cancel()


async def test_the_queue_is_bounded(serve, a, monkeypatch):
    monkeypatch.setattr(queue, "MAX_WAITERS", 2)
    gate = a.hold()
    router = await serve({"a": {"url": a, **ONE_SLOT}}, {"max_wait_seconds": 600})
    asking = [await router.begin(), *(asyncio.create_task(router.ask()) for _ in range(2))]
    await router.until_waiting(2)
    with pytest.raises(openai.InternalServerError, match="a=full"):
        await router.ask()
    gate.set()
    await asyncio.gather(*asking)


async def test_a_lone_rungs_429_is_waited_out(serve, a):
    a.script = lambda call: call.answer() if len(a.calls) > 2 else call.error(429, **{"retry-after": "0"})
    assert (await (await serve({"a": a})).ask()).text == TEXT


async def test_endless_429s_end_in_a_503(serve, a, b):
    a.script = b.script = lambda call: call.error(429, **{"retry-after": "0"})
    with pytest.raises(openai.InternalServerError, match="a=full, b=full"):
        await (await serve({"a": a, "b": b}, {"max_wait_seconds": 0.5})).ask()
    assert len(a.calls) <= 7


async def test_overflow_opens_after_the_wait_or_at_once_when_better_rungs_are_down(serve, a, b):
    a.hold()
    router = await serve({"a": {"url": a, **ONE_SLOT}, "paid": {"url": b, "overflow_after_seconds": 8}})
    holder, waiter = await router.begin(), asyncio.create_task(router.ask())
    await router.until_waiting(1)
    assert not b.calls
    router.clock.advance(8)
    assert (await waiter).rung == "paid"
    holder.cancel()
    await router.until_rung("a", in_flight=0)
    await a.kill()
    assert (await router.ask(headers={"x-ladder-max-wait": "0"})).rung == "paid"


async def test_the_walk_goes_past_a_held_rung(serve, a, b, c):
    a.script = lambda call: call.error(429)
    router = await serve({"a": a, "paid": {"url": b, "overflow_after_seconds": "never"}, "c": c})
    assert (await router.ask()).reason == "a=full, paid=held"


async def test_a_cpu_rung_takes_only_what_it_can_finish(serve, a):
    router = await serve({"cpu": {"url": a, "cpu": True}, "sorry": {"kind": "static", "text": "Later."}})
    assert (await router.ask()).rung == "cpu"
    assert (await router.ask("word " * 30_000, stream=True)).reason == "cpu=too_slow"


async def test_demand_stays_above_zero_on_rungs_that_are_down(serve, a, b):
    await a.kill()
    await b.kill()
    router = await serve({"a": a, "b": b})
    assert await router.metric("ladder_rung_demand") == 0
    async with router.post(headers={"x-ladder-skip": "b"}) as response:
        assert response.status == 503
    assert await router.metric("ladder_rung_demand", rung="a") > 0
    assert await router.metric("ladder_rung_demand", rung="b") == 0
