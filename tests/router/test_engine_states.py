"""States of a real vLLM that its /health does not show: stopping, prefilling, queueing for others, and frozen."""

import asyncio

import pytest
from aiohttp import web

from support.backend import TEXT
from support.router import until

QUICK = {"probe_timeout_seconds": 1}


def close_port(backend):
    """As uvicorn does on SIGTERM: connections that are in the middle of an answer stay open."""
    backend._listener.close()

    async def drop(request):
        request.transport.abort()

    backend.probe = drop


@pytest.mark.parametrize("stream", [True, False])
async def test_requests_leave_a_server_that_closed_its_port_and_went_silent(serve, a, b, stream):
    a.hold(words=5)
    router = await serve({"a": a, "b": b}, QUICK | {"stall_timeout_seconds": 600})
    asking = asyncio.create_task(router.ask(stream=stream))
    await until(lambda: a.open)
    close_port(a)
    seen = await asyncio.wait_for(asking, 30)
    assert (seen.text, seen.label["rung"]) == (TEXT, "b")


async def test_a_server_that_closed_its_port_keeps_the_answers_that_it_is_finishing(serve, a, b):
    finished = asyncio.Event()

    async def steady(call):
        while not finished.is_set():
            await (call.choice(content=".") if call.body.get("stream") else asyncio.sleep(0))
            await asyncio.sleep(0.01)
        await (call.finish() if call.body.get("stream") else call.whole())

    a.script = steady
    router = await serve({"a": a, "b": b}, QUICK)
    asking = [asyncio.create_task(router.ask(stream=stream)) for stream in (True, False)]
    await until(lambda: a.open == 2)
    close_port(a)
    await router.until_rung("a", state="down")
    closed_at = router.clock.now()
    await until(lambda: router.clock.now() > closed_at + 1.5)
    finished.set()
    assert [seen.label["rung"] for seen in await asyncio.gather(*asking)] == ["a", "a"]


async def test_a_queue_that_other_clients_filled_is_passed_at_once(serve, a, b):
    a.metrics = "vllm:num_requests_running 2\nvllm:num_requests_waiting 8\n"
    router = await serve({"a": a, "b": b})
    assert ((await router.ask()).reason, a.calls) == ("a=full", [])
    a.metrics = "vllm:num_requests_running 2\nvllm:num_requests_waiting 0\n"
    await router.until_rung("a", full=False)
    assert (await router.ask()).rung == "a"


async def test_an_idle_engine_that_freezes_falls_before_a_request_meets_it(serve, a, b):
    frozen = {"status": "not_ready", "reason": "probe_timeout", "message": "Health check timed out after 2s"}
    is_frozen = False

    async def probe(request):
        if request.path_qs == "/health_generate?timeout_s=2":
            return web.json_response(frozen, status=503) if is_frozen else web.Response()
        return None

    a.probe = probe
    router = await serve({"a": a, "b": b})
    is_frozen = True
    assert "the engine does not answer" in (await router.until_rung("a", state="down"))["reason"]
    assert ((await router.ask()).rung, a.calls) == ("b", [])
    is_frozen = False
    await router.until_rung("a", state="up")


async def test_a_vllm_with_no_engine_check_is_asked_for_it_only_once(serve, a):
    paths = []

    async def probe(request):
        paths.append(request.path)

    a.probe = probe
    router = await serve({"a": a})
    await until(lambda: paths.count("/health") > 5)
    assert (paths.count("/health_generate"), await router.states()) == (1, {"a": "up"})
