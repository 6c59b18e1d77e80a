"""What makes a rung fall, and what must not."""

import asyncio
import ssl
import time

import pytest
import trustme
from aiohttp import web

from fallback_ladder.rungs.transport import pools
from support.backend import TEXT, Call, failing
from support.router import until


async def test_one_unhealthy_probe_is_a_fall(serve, a):
    router = await serve({"a": a})
    answers = [web.Response(status=503)]

    async def probe(request):
        return answers.pop() if answers and request.path == "/health" else None

    a.probe = probe
    assert [line["to"] for line in await router.logged("rung", 3)] == ["down", "recovering", "up"]
    assert await router.metric("ladder_transitions_total", rung="a", to="down") == 1


async def test_slow_probes_are_forgiven_while_tokens_flow(serve, a, b):
    async def steady(call):
        while a.probes < probes + 8:
            await call.choice(content=".")
            await asyncio.sleep(0.01)
        a.probe = None
        await call.finish()

    a.script, probes = steady, float("inf")
    router = await serve({"a": a, "b": b}, {"probe_timeout_seconds": 0.3})
    reading = await router.begin()
    a.probe, probes = lambda request: asyncio.Event().wait(), a.probes
    assert (await reading).label["rung"] == "a"
    assert await router.metric("ladder_transitions_total") == 0


async def test_a_fall_on_probe_timeouts_abandons_nothing(serve, a, b):
    gate = a.hold()
    a.canary = Call.hang
    router = await serve({"a": {"url": a, "probe_timeout_seconds": 0.3}, "b": b})
    asking = asyncio.create_task(router.ask())
    await until(lambda: a.open)
    a.probe = lambda request: asyncio.Event().wait()
    await router.until_rung("a", state="down")
    assert (await router.ask()).rung == "b"
    gate.set()
    assert (await asking).rung == "a"


@pytest.mark.parametrize(
    "metrics",
    ["vllm:generation_tokens_total {}\n", "vllm:generation_tokens_total 7\nvllm:kv_cache_usage_perc {}e-5\n"],
    ids=["tokens are generated", "a long prompt fills the KV cache"],
)
async def test_progress_in_the_metrics_stands_in_for_a_canary(serve, a, b, metrics):
    async def probe(request):
        a.metrics = metrics.format(a.probes)

    gate, a.canary, a.probe = a.hold(), Call.hang, probe
    router = await serve({"a": a, "b": b}, {"probe_timeout_seconds": 0.5})
    asking = asyncio.create_task(router.ask())
    await until(lambda: a.probes > 60)
    gate.set()
    assert (await asking).rung == "a"


async def test_lost_probes_fell_no_rung(serve, a):
    lost = []

    async def lossy(request):
        if request.path == "/health" and request.headers.get("connection") != "close":
            lost.append(request.transport.abort())

    router = await serve({"a": a})
    a.probe = lossy
    await until(lambda: len(lost) > 10)
    assert await router.metric("ladder_transitions_total") == 0


async def test_a_stall_of_the_routers_own_loop_counts_for_nothing(serve, a, b):
    async def stall(request):
        a.probe = None
        time.sleep(2.5)  # noqa: ASYNC251 (the router shares this loop)
        gate.set()

    gate = a.hold()
    router = await serve({"a": a, "b": b}, {"probe_timeout_seconds": 1, "stall_timeout_seconds": 1})
    reading = await router.begin()
    a.probe = stall
    seen = await reading
    assert (seen.text, seen.label["rung"]) == (TEXT, "a")
    assert await router.metric("ladder_transitions_total") == 0


async def test_a_server_that_returns_with_another_model_is_asked_for_that(serve, a):
    router = await serve({"a": a})
    await a.kill()
    await router.until_rung("a", state="down")
    a.model = "newer"
    await a.start()
    await router.until_rung("a", state="up")
    await router.ask()
    assert a.calls[0].body["model"] == "newer"


async def test_a_balanced_url_is_forgiven_one_bad_server(serve, a, b):
    a.script = lambda call: call.error(502) if len(a.calls) % 2 else call.answer()
    a.metrics = "vllm:kv_cache_usage_perc 1\n"
    router = await serve({"a": {"url": a, "balanced": True}, "b": b})
    assert [(await router.ask()).rung for _ in range(3)] == ["a"] * 3


@pytest.mark.parametrize("drops", [True, False])
async def test_a_picky_hosted_api_works_as_a_rung(serve, backend, a, c, drops):
    def picky(call):
        refused = "top_k" in call.body or call.body.get("max_tokens") == 1
        return call.error(400, "unsupported parameter") if refused else call.answer()

    await a.kill()
    hosted = await backend(owner="system")
    hosted.script = hosted.canary = picky
    rung = {"url": hosted, "model": "m", "balanced": True, "headers": {"x-team": "search"}}
    router = await serve({"a": a, "hosted": rung | ({"body": {"drop": ["top_k"]}} if drops else {}), "c": c})
    probes = hosted.probes
    assert (await router.ask(extra_body={"top_k": 5})).rung == ("hosted" if drops else "c")
    assert hosted.calls[0].request.headers["x-team"] == "search"
    await until(lambda: c.probes > 20)
    assert hosted.probes == probes, "a hosted API is left alone while it is up"
    hosted.script = hosted.canary = failing(500)
    await router.ask()
    await router.until_rung("hosted", state="down")
    hosted.script = hosted.canary = picky
    await router.until_rung("hosted", state="up")


@pytest.mark.parametrize("trusted", [True, False])
async def test_https_is_verified(serve, backend, b, trusted):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").configure_cert(tls := ssl.create_default_context(ssl.Purpose.CLIENT_AUTH))
    if trusted:
        authority.configure_trust(pools.trusted())
    router = await serve({"a": await backend(tls=tls), "b": b})
    assert (await router.ask()).rung == ("a" if trusted else "b")
    assert trusted or "TLS failed" in (await router.rungs())["a"]["reason"]
