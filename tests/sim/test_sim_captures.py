"""The simulator against responses captured from real vLLM: the same request in the same state gets the same reply."""

import asyncio
import json
from dataclasses import replace

import aiohttp
import pytest

from fallback_ladder.loadtests.sim.profiles import H100
from fallback_ladder.loadtests.sim.server import SimServer
from support.router import until
from support.tools import shared

HEALTHY = [
    *("health", "health_generate", "version", "models", "chat_whole", "chat_stream", "chat_stream_usage"),
    *("chat_stream_continuous_usage", "completions_whole", "completions_stream", "chat_continue_stream"),
    *("error_unknown_model", "error_max_tokens_above_context", "error_context_prompt_stream"),
]
# The simulator has no scripts, so it is asked for the same parts in its own words.
ASKED = {"chat_tools": "make 1 call", "chat_reasoning": "think for 3 tokens"}
AFTERWARDS = ("then_health", "then_metrics", "then_models", "then_chat")
FAULTS = {
    **{f"sigterm_timeout15_{name}": "drain" for name in AFTERWARDS},
    **{f"sigterm_default_{name}": "terminate" for name in AFTERWARDS},
    **{f"sigstop_core_{name}": "hang" for name in ("then_health", "then_metrics", "idle_health_generate")},
}


@pytest.fixture
async def sim():
    async with SimServer(replace(H100.at_speed(20), context_tokens=2048), model="m") as server:
        yield server


@pytest.fixture
async def http(sim):
    async with aiohttp.ClientSession(sim.url) as session:
        yield session


def captured(name):
    requests = json.loads(shared("captures", "vllm", "requests.json").read_text())["requests"]
    request = next(each for each in requests if each["name"] == name)
    head, _, body = shared("captures", "vllm", f"{name}.http").read_text().partition("\n\n")
    return json.loads(json.dumps(request).replace("<word*3000>", "word " * 3000)), head, body


def fields(value, path=""):
    """Each field that has a value, with its type. The finish reason and a probe's verdict count with their values."""
    if isinstance(value, dict):
        return {field for name, each in value.items() for field in fields(each, f"{path}.{name}")}
    if isinstance(value, list):
        return {field for each in value for field in fields(each, f"{path}[]")}
    is_compared = path.endswith((".object", ".type", ".code", ".status", ".reason", ".version", ".owned_by"))
    return set() if value is None else {(path, value if is_compared else type(value).__name__)}


def shape(body, content_type):
    if content_type == "text/event-stream":
        *events, done = body.strip().split("\n\n")
        assert done == "data: [DONE]"
        return fields([json.loads(event.removeprefix("data: ")) for event in events])
    if content_type == "text/plain":
        return {line.partition("{")[0] for line in body.splitlines() if not line.startswith("#")}
    return fields(json.loads(body)) if body else set()


async def compare(http, request, head, body):
    """Returns the fields that only vLLM sent. The simulator may send none of its own."""
    call = http.request(request["method"], request["path"], json=request["body"])
    if request["status"] is None:
        assert request["connection_end"].startswith("ConnectionRefusedError")
        with pytest.raises(aiohttp.ClientConnectorError):
            await call
        return set()
    async with call as response:
        assert response.status == request["status"]
        assert not body or f"content-type: {response.content_type}" in head
        simulated, real = shape(await response.text(), response.content_type), shape(body, response.content_type)
    assert simulated <= real and bool(simulated) == bool(real)
    return real - simulated


@pytest.mark.parametrize("name", [*HEALTHY, *FAULTS])
async def test_a_request_gets_the_status_and_fields_that_vllm_gave(sim, http, name):
    if name in FAULTS:
        await sim.apply(FAULTS[name])
    await compare(http, *captured(name))


@pytest.mark.parametrize("form", ["stream", "whole"])
@pytest.mark.parametrize("name", ASKED)
async def test_reasoning_and_calls_have_every_field_that_vllm_gave_them(http, name, form):
    request, head, body = captured(f"{name}_{form}")
    request["body"]["messages"] = [{"role": "user", "content": ASKED[name]}]
    if name == "chat_tools" and form == "whole":  # vLLM's answer had no text
        body = body.replace('"content":null', '"content":""')
    absent = await compare(http, request, head, body)
    assert [path for path, _ in absent if ".delta." in path or ".message." in path] == []


@pytest.mark.parametrize("form", ["chat", "chat_whole"])
@pytest.mark.parametrize(("capture", "fault"), [("sigterm_timeout15", "drain"), ("sigterm_default", "terminate")])
async def test_an_open_request_ends_or_goes_silent_after_sigterm_as_on_vllm(sim, http, capture, fault, form):
    request, _, _ = captured(f"{capture}_{form}")

    async def read():
        async with http.post(request["path"], json=request["body"] | {"max_tokens": 300}) as response:
            return await response.text()

    await sim.apply("slow", factor=1000)
    reading = asyncio.create_task(read())
    await until(lambda: sim.engine.running)
    await sim.apply(fault)
    await sim.set_condition(replace(sim.condition, speed=1))
    if request["connection_end"] == "complete":
        assert '"finish_reason":"length"' in await reading
        return
    assert "Timeout" in request["connection_end"]
    await asyncio.wait([reading], timeout=1)  # three times as long as the answer would take
    assert not reading.done()
    await sim.apply("return")
    with pytest.raises(aiohttp.ClientError):
        await reading
