"""The five-rung ladder on Ray Serve, over real vLLM and the real CPU model, through the `openai` client.

`h100` is a server of its own and gets real signals. `a100` and `l4` are the shared server behind two relays.
In this order the tests start `h100` three times; each also passes alone.
"""

import asyncio

import openai
import pytest

from support.router import until
from support.served import SMALL_MODEL, Served
from support.vllm import AGENT_FLAGS, MODEL, Vllm, require_vllm, turn

pytestmark = pytest.mark.timeout(900)

TEXT = " ".join(["Rain fell on the hill all day, and the river rose."] * 5)
QUICK, SLOW = turn(TEXT), turn(TEXT, pace_ms=60)
SMALL_BATCHES = ["--max-num-seqs", 2, "--max-num-batched-tokens", 256]
DRAINS = ["--shutdown-timeout", 120]
# The other tests' requests can hold up the shared server, and that is not under test here.
PATIENT = {"probe_timeout_seconds": 120, "max_queue_seconds": 120, "stall_timeout_seconds": 120}
# Only the probes can then move a request in time.
NO_DEADLINES = {"stall_timeout_seconds": 600, "first_token_timeout_seconds": 600}


@pytest.fixture(scope="module")
def h100(tmp_path_factory):
    yield (server := Vllm(tmp_path_factory.mktemp("vllm"), *AGENT_FLAGS, *SMALL_BATCHES).launch())
    server.kill()


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    require_vllm()
    yield (served := Served(tmp_path_factory.mktemp("ray")))
    served.stop()


@pytest.fixture
async def lower(vllm, relay):
    return {"a100": await relay(vllm), "l4": await relay(vllm)}


@pytest.fixture
async def router(h100, lower, host, tmp_path):
    if h100.process.poll() is not None:
        h100.launch()
    await asyncio.to_thread(h100.wait_until_ready)
    rungs = {"h100": {"url": h100.url, **NO_DEADLINES}}
    rungs |= {name: {"url": front.url, **PATIENT} for name, front in lower.items()}
    rungs |= {"cpu": {"kind": "local", "model": SMALL_MODEL}}
    rungs |= {"cached": {"kind": "cache", "path": str(tmp_path / "answers.db")}}
    client = await host.load(rungs, {"probe_interval_seconds": 0.25})
    for name in rungs:
        await client.until_rung(name, state="up", seconds=120)
    yield client
    await client.close()


async def open_requests(router, prompt=SLOW):
    """A whole request that `h100` is working on, and a stream that has had some of its text from it."""
    whole, begun = asyncio.create_task(router.ask(prompt)), asyncio.Event()
    await router.until_rung("h100", in_flight=1)

    async def read():
        messages = [{"role": "user", "content": prompt}]
        async with router.openai.chat.completions.stream(model=router.ladder, messages=messages) as stream:
            async for event in stream:
                if event.type == "content.delta":
                    begun.set()
                elif event.type == "chunk" and event.chunk.choices and event.chunk.choices[0].finish_reason:
                    label = event.chunk.ladder
            return stream.current_completion_snapshot.choices[0].message.content, label

    stream = asyncio.create_task(read())
    await until(lambda: begun.is_set() or (stream.done() and stream.result()), "text", seconds=60)
    return whole, stream


async def finished_on(requests):
    """The rungs that finished the whole request and the stream, and the one that the stream left."""
    whole, (text, label) = await asyncio.wait_for(asyncio.gather(*requests), 90)
    assert (whole.text, text) == (TEXT, TEXT)
    return whole.rung, label["rung"], label.get("resumed_from")


async def returns(router, name):
    await router.until_rung(name, state="up", seconds=120)
    assert (await router.ask(QUICK)).rung == name


async def restart(h100, *flags):
    h100.kill()
    await asyncio.to_thread(h100.launch(*flags).wait_until_ready)


async def test_a_long_prefill_is_not_taken_for_a_hang(router):
    seen = await router.ask("word " * 7000 + turn("Read.", pace_ms=600))  # 17 s with no token
    assert (seen.rung, seen.text) == ("h100", "Read.")


async def test_a_queue_that_other_clients_filled_is_passed_at_once(router, h100):
    async with openai.AsyncOpenAI(base_url=f"{h100.url}/v1", api_key="none") as other:
        request = {"model": MODEL, "messages": [{"role": "user", "content": turn(TEXT, pace_ms=500)}], "stream": True}
        streams = await asyncio.gather(*(other.chat.completions.create(**request) for _ in range(10)))
        await router.until_rung("h100", full=True)
        before = h100.log.read_text().count("POST /v1/chat")
        seen = await router.ask(QUICK, stream=True)
        assert h100.log.read_text().count("POST /v1/chat") == before >= 10
        for stream in streams:
            await stream.close()
    assert (seen.rung, seen.reason) == ("a100", "h100=full")
    await router.until_rung("h100", full=False)
    await returns(router, "h100")


async def test_an_engine_core_that_freezes_while_idle_falls_before_a_request_meets_it(router, h100):
    with h100.frozen():
        assert "the engine does not answer" in (await router.until_rung("h100", state="down"))["reason"]
        assert (await router.ask(QUICK)).reason == "h100=down"
    await returns(router, "h100")


async def test_requests_leave_an_engine_core_that_freezes_while_it_answers(router, h100):
    requests = await open_requests(router)
    with h100.frozen():
        assert await finished_on(requests) == ("a100", "a100", "h100")
    await returns(router, "h100")


async def test_requests_leave_a_server_that_goes_silent_after_sigterm(router, h100):
    requests = await open_requests(router)
    h100.process.terminate()
    assert await finished_on(requests) == ("a100", "a100", "h100")
    await restart(h100)
    await returns(router, "h100")


async def test_after_kill_9_traffic_walks_down_all_five_rungs_and_back_up(router, h100, lower, host):
    requests = await open_requests(router)
    h100.kill()
    assert await finished_on(requests) == ("a100", "a100", "h100")

    lower["a100"].cut_before("Stop", then="refuse")  # by text, since a busy vLLM joins tokens into fewer events
    seen = await router.ask(turn(f"{TEXT} Stop.", pace_ms=40), stream=True)
    assert (seen.text, seen.label["rung"], seen.label["resumed_from"]) == (f"{TEXT} Stop.", "l4", "a100")

    lower["l4"].refuse()
    seen = await router.ask("What is the capital of France?", max_tokens=24, temperature=0)
    assert seen.rung == "cpu" and "Paris" in seen.text

    (model,) = [process for process in host.family() if "fallback_ladder.models.worker" in process.cmdline()]
    model.kill()
    seen = await router.ask(SLOW)
    assert (seen.rung, seen.text) == ("cached", TEXT)

    await router.until_rung("cpu", state="up", seconds=120)
    assert (await router.ask(max_tokens=2)).rung == "cpu"
    for name in ("l4", "a100"):
        await lower[name].restore()
        await returns(router, name)
    await restart(h100, *DRAINS)
    await returns(router, "h100")


async def test_a_server_that_drains_after_sigterm_keeps_its_answers_and_gets_no_more(router, h100):
    if DRAINS[0] not in h100.process.args:
        await restart(h100, *DRAINS)
        await returns(router, "h100")
    requests = await open_requests(router, turn(TEXT, pace_ms=150))  # longer than a probe's timeout
    h100.process.terminate()

    async def is_passed():
        return (await router.ask(turn("Next."))).rung == "a100"

    await until(is_passed, "new requests to go down a rung")
    assert await finished_on(requests) == ("h100", "h100", None)
