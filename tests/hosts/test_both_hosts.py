"""What depends on the host, on Ray Serve and with --no-ray. Each host starts once; the last test ends it."""

import asyncio
import ipaddress
import json
import signal

import openai
import psutil
import pytest

from fallback_ladder.router.http.body import MAX_BODY_BYTES
from support.backend import TEXT, Call, failing
from support.router import until
from support.served import SMALL_MODEL, Served, wait_until_gone


@pytest.fixture(scope="module", params=["plain", "ray"])
def host(request, tmp_path_factory):
    served = Served(tmp_path_factory.mktemp(request.param), *(["--no-ray"] if request.param == "plain" else []))
    yield served
    served.stop()


@pytest.fixture
async def load(host):
    clients = []

    async def load(rungs, policy=None, **top):
        clients.append(client := await host.load(rungs, policy, **top))
        for name in rungs:
            await client.until_rung(name, state="up", seconds=240)
        return client

    yield load
    for client in clients:
        await client.close()


async def test_the_five_rung_walk_down_and_back_up(host, load, a, b, c, cache):
    async def rung(prompt="What is the capital of France?", **options):
        return (await router.ask(prompt, max_tokens=24, temperature=0, **options)).rung

    gpus = {"h100": a, "a100": b, "l4": c}
    cpu = {"kind": "local", "model": SMALL_MODEL, "probe_interval_seconds": 0.25}
    router = await load(gpus | {"cpu": cpu, "cached": cache})
    for name, gpu in gpus.items():
        assert await rung("on the way down", stream=name == "a100") == name
        await gpu.kill()
    real = await router.ask("What is the capital of France?", stream=True, max_tokens=24, temperature=0)
    assert (real.rung, real.chunks[0].model) == ("cpu", SMALL_MODEL)
    assert "Paris" in real.text

    (model,) = [process for process in host.family() if "fallback_ladder.models.worker" in process.cmdline()]
    model.kill()
    cached = await router.ask("What is the capital of France?", max_tokens=24, temperature=0)
    assert (cached.rung, cached.text) == ("cached", real.text)

    await router.until_rung("cpu", state="up", seconds=120)
    assert await rung() == "cpu"
    for name, gpu in reversed(gpus.items()):
        await gpu.start()
        await router.until_rung(name, state="up")
        assert await rung() == name
    await until(lambda: len([line for line in host.lines("request") if line["ladder"] == router.ladder]) == 9)


async def test_it_listens_on_loopback_but_for_the_ports_that_the_manual_names(host):
    for process in [psutil.Process(host.process.pid), *host.family()]:
        for socket in process.net_connections("tcp"):
            address = ipaddress.ip_address((socket.raddr or socket.laddr).ip)
            if not (getattr(address, "ipv4_mapped", None) or address).is_loopback:
                assert socket.status == psutil.CONN_LISTEN
                assert process.name().startswith(("ray::ServeRepli", "ray::HAProxyMan"))


def test_no_part_of_it_yields_to_other_programs(host):
    assert {process.nice() for process in host.family()} <= {psutil.Process(host.process.pid).nice()}


@pytest.mark.parametrize("moment", ["waiting", "first token", "mid-stream", "whole", "fallback"])
async def test_a_client_hangs_up(load, a, b, c, moment):
    a.hold()
    if moment in ("first token", "fallback"):
        a.script = Call.hang
    c.script = failing(500)
    rungs = {"a": {"url": a, "max_concurrency": 1}, "b": {"url": b, "overflow_after_seconds": "never"}}
    router = await load(({"c": c} if moment == "fallback" else {}) | rungs, {"max_wait_seconds": 600})
    holder = await router.begin() if moment == "waiting" else None
    reader, writer = await router.dial(stream=moment != "whole")
    await (router.until_waiting(1) if holder else until(lambda: a.open))
    if moment == "mid-stream":
        await reader.readuntil(b" w0")
    writer.close()
    if holder:
        await router.until_waiting(0)
        holder.cancel()
    await until(lambda: not a.open, seconds=5)
    await router.until_rung("a", in_flight=0, state="up")
    assert (len(a.calls), b.calls) == (1, [])
    assert await router.metric("ladder_requests_total", ladder=router.ladder, outcome="cancelled") == 1 + bool(holder)


async def test_a_client_that_does_not_read_holds_the_server_back(load, a, b):
    held_back = a.flood()
    router = await load({"a": a, "b": b}, {"stall_timeout_seconds": 1})
    _, writer = await router.dial(stream=True)
    assert await held_back(80) < 50, "no more than the sockets' own buffers"
    assert (a.open, b.calls, (await router.states())["a"]) == (1, [], "up")
    writer.close()


async def test_a_stream_is_continued_and_a_deadline_is_kept(load, a, b, c):
    a.hold(words=5)
    b.script = Call.hang
    router = await load({"a": a, "b": {"url": b, "first_token_timeout_seconds": 0.3}, "c": c})
    reading = await router.begin()
    await a.kill()
    seen = await reading
    assert (seen.text, seen.label["reason"], seen.label["resumed_from"]) == (TEXT, "a=failed, b=timeout", "a")


@pytest.mark.parametrize("stated", [True, False], ids=["content-length", "chunked"])
async def test_a_body_past_the_limit_is_refused_before_it_ends(load, a, stated):
    router = await load({"a": a})
    reader, writer = await router.connect()
    framing = b"content-length: %d\r\n\r\n" if stated else b"transfer-encoding: chunked\r\n\r\n%x\r\n"
    writer.write(b"POST /v1/completions HTTP/1.1\r\nhost: x\r\n" + framing % (2 * MAX_BODY_BYTES))
    writer.write(b" " * (1 if stated else MAX_BODY_BYTES + 1))
    assert b" 413 " in await reader.readuntil(b"request_too_large")
    writer.transport.abort()
    assert (await router.ask("x" * 5_000_000)).text == TEXT


async def test_a_busy_host_answers_whole_however_the_connection_is_used(load, a):
    router = await load({"a": a})
    gate = a.hold()
    held = [await router.begin() for _ in range(3)]
    a.script = Call.answer
    body = json.dumps({"model": router.ladder, "prompt": "hello"}).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n" % len(body)
    reader, writer = await router.connect()
    writer.write(head + b"expect: 100-continue\r\n\r\n")
    await reader.readuntil(b"100 Continue\r\n")
    writer.write(body + head + b"\r\n" + body + head + b"connection: close\r\n\r\n" + body)
    answers = await reader.read()
    writer.close()
    assert (answers.count(b"HTTP/1.1 200 OK"), answers.count(TEXT.encode()), answers[-1:]) == (3, 3, b"}")
    gate.set()
    assert {seen.text for seen in await asyncio.gather(*held)} == {TEXT}


async def test_a_request_has_one_id_and_it_is_the_logs(host, load, a):
    async with (await load({"a": a})).post() as response:
        (given,) = response.headers.getall("x-request-id")
    await until(lambda: given in [line["id"] for line in host.lines("request")])


async def test_sigterm_drains_then_cuts_and_leaves_nothing(host, load, a, b):
    async def is_unready():
        return (await router.get("/readyz"))[0] == 503

    gate = a.hold()
    b.hold()
    router, family = await load({"a": a, "b": b}, drain_seconds=5), host.family()
    finishing, endless = await router.begin(), await router.begin(headers={"x-ladder-skip": "a"})
    host.process.send_signal(signal.SIGTERM)
    await until(is_unready, seconds=3)
    with pytest.raises(openai.InternalServerError, match="shutting down"):
        await router.ask()
    gate.set()
    assert (await finishing).text == TEXT
    assert (await endless).error.code == "shutting_down"
    assert await asyncio.to_thread(host.process.wait, 60) == 0
    wait_until_gone(family)
    assert not host.lines("error")
    assert "Traceback" not in host.log.read_text()
