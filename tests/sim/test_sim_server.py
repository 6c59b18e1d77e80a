"""The simulator as a client sees it."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import Any

import aiohttp
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from fallback_ladder.loadtests.sim import text
from fallback_ladder.loadtests.sim.control import control_for
from fallback_ladder.loadtests.sim.faults import HEALTHY, State
from fallback_ladder.loadtests.sim.profiles import H100
from fallback_ladder.loadtests.sim.server import SimServer

CHAT = "/v1/chat/completions"
HELLO: list[Any] = [{"role": "user", "content": "Hello"}]
ENDLESS = {"messages": HELLO, "max_tokens": 30_000, "stream": True}


@pytest.fixture
async def sim() -> AsyncIterator[SimServer]:
    async with SimServer(replace(H100.at_speed(10), slots=2), model="m") as server:
        yield server


@pytest.fixture
async def http(sim: SimServer) -> AsyncIterator[aiohttp.ClientSession]:
    async with aiohttp.ClientSession(sim.url) as session:
        yield session


@pytest.fixture
async def client(sim: SimServer) -> AsyncIterator[openai.AsyncOpenAI]:
    async with openai.AsyncOpenAI(base_url=f"{sim.url}/v1", api_key="none", max_retries=0) as sdk:
        yield sdk


async def until(condition: Callable[[], object]) -> None:
    async with asyncio.timeout(20):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


async def events(http: aiohttp.ClientSession, body: dict[str, Any]) -> list[Any]:
    response = await http.post(CHAT, json={**body, "stream": True})
    *lines, done = (await response.text()).removesuffix("\n\n").split("\n\n")
    assert done == "data: [DONE]"
    return [json.loads(line.removeprefix("data: ")) for line in lines]


async def test_whole_and_streamed_answers_agree_and_say_they_are_simulated(client: openai.AsyncOpenAI) -> None:
    whole = await client.chat.completions.create(model="m", messages=HELLO, max_tokens=12)
    async with client.chat.completions.stream(model="m", messages=HELLO) as stream:
        streamed = await stream.get_final_completion()
    assert whole.choices[0].message.content == text.chat_answer("Hello", 12)
    assert whole.choices[0].finish_reason == "length"
    assert streamed.choices[0].message.content == text.chat_answer("Hello", text.DEFAULT_ANSWER_TOKENS)
    assert streamed.choices[0].finish_reason == "stop"
    assert text.chat_answer("Hello", 12).startswith("[simulated] ")
    assert text.chat_answer("Hello", 12) != text.chat_answer("Goodbye", 12)


@pytest.mark.parametrize("delivered", [1, 7, 20])
async def test_a_chat_continues_from_its_prefill(client: openai.AsyncOpenAI, delivered: int) -> None:
    question = "Answer in 20 tokens"
    head = text.chat_answer(question, delivered)
    stream = await client.chat.completions.create(
        model="m",
        messages=[{"role": "user", "content": question}, {"role": "assistant", "content": head}],
        extra_body={"continue_final_message": True, "add_generation_prompt": False},
        stream=True,
    )
    choices = [chunk.choices[0] async for chunk in stream]
    assert head + "".join(choice.delta.content or "" for choice in choices) == text.chat_answer(question, 20)
    assert choices[-1].finish_reason == "stop"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
async def test_a_text_completion_continues_from_appended_text(client: openai.AsyncOpenAI) -> None:
    head = (await client.completions.create(model="m", prompt="Once", max_tokens=5)).choices[0].text
    stream = await client.completions.create(model="m", prompt="Once" + head, max_tokens=6, stream=True)
    assert head + "".join([chunk.choices[0].text async for chunk in stream]) == text.answer("Once", 11)


async def test_merged_tokens_carry_their_count() -> None:
    async with SimServer(H100.at_speed(10), chunk_seconds=5) as sim, aiohttp.ClientSession(sim.url) as http:
        options = {"include_usage": True, "continuous_usage_stats": True}
        *chunks, last = await events(http, {"messages": HELLO, "max_tokens": 30, "stream_options": options})
        plain = await events(http, {"messages": HELLO, "max_tokens": 30})
    said = ""
    for chunk in chunks:
        said += chunk["choices"][0]["delta"]["content"]
        assert chunk["usage"]["completion_tokens"] == len(said.split())
    assert len(chunks) <= 3
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 30)
    assert len(plain) == 31
    assert not any("usage" in chunk for chunk in plain)


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"messages": HELLO, "model": "other"}, 404, "does not exist"),
        ({"messages": []}, 400, "messages"),
        ({"messages": HELLO, "max_tokens": 0}, 400, "at least 1"),
        ({"messages": HELLO, "max_tokens": "5"}, 400, "at least 1"),
        ({"messages": HELLO, "max_tokens": 40_000}, 400, "cannot be greater than"),
        ({"messages": [{"role": "user", "content": "x" * 2_000_000}]}, 400, "maximum context length"),
        ({"messages": HELLO, "continue_final_message": True}, 400, "add_generation_prompt"),
        ({"messages": HELLO, "stream_options": {"include_usage": True}}, 400, "stream=True"),
        ([], 400, "JSON object"),
    ],
)
async def test_bad_requests_get_vllms_errors(http: aiohttp.ClientSession, body: Any, status: int, words: str) -> None:
    response = await http.post(CHAT, json=body)
    error = (await response.json())["error"]
    assert response.status == error["code"] == status
    assert words in error["message"]


async def test_the_key_guards_v1_only() -> None:
    async with SimServer(api_key="k") as sim, aiohttp.ClientSession(sim.url) as http:
        assert [(await http.get(path)).status for path in ("/health", "/metrics", "/v1/models")] == [200, 200, 401]
        listing = await (await http.get("/v1/models", headers={"authorization": "Bearer k"})).json()
    assert (listing["data"][0]["owned_by"], listing["data"][0]["max_model_len"]) == ("vllm", H100.context_tokens)


async def test_metrics_show_the_queue_and_hang_ups_empty_it(sim: SimServer, http: aiohttp.ClientSession) -> None:
    streams = [await http.post(CHAT, json=ENDLESS) for _ in range(2)]
    whole = asyncio.ensure_future(http.post(CHAT, json={**ENDLESS, "stream": False}))
    await until(lambda: (sim.engine.running, sim.engine.waiting) == (2, 1) and sim.engine.generation_tokens_total)
    families = text_string_to_metric_families(await (await http.get("/metrics")).text())
    values = {sample.name: sample.value for family in families for sample in family.samples}
    assert (values["vllm:num_requests_running"], values["vllm:num_requests_waiting"]) == (2, 1)
    assert (
        min(values[f"vllm:{n}"] for n in ("kv_cache_usage_perc", "generation_tokens_total", "prompt_tokens_total")) > 0
    )
    whole.cancel()
    for stream in streams:
        stream.close()
    await until(lambda: sim.engine.running + sim.engine.waiting == 0)


async def test_vanish_cuts_streams_and_return_reuses_the_port(sim: SimServer, http: aiohttp.ClientSession) -> None:
    stream = await http.post(CHAT, json=ENDLESS)
    await stream.content.readline()
    await sim.apply("vanish")
    with pytest.raises(aiohttp.ClientError):
        await stream.read()
    with pytest.raises(aiohttp.ClientConnectorError):
        await http.get("/health")
    await sim.apply("return")
    assert (await http.post(CHAT, json={"messages": HELLO, "max_tokens": 1})).status == 200


async def test_a_hung_server_passes_health_and_generates_nothing(sim: SimServer, http: aiohttp.ClientSession) -> None:
    await sim.apply("hang")
    answer = asyncio.ensure_future(http.post(CHAT, json={"messages": HELLO, "max_tokens": 1}))
    await until(lambda: sim.engine.waiting)
    assert (await http.get("/health")).status == 200
    assert [(await http.get(f"/health_generate?timeout_s={given}")).status for given in (0.01, 0, "x")] == [
        503,
        400,
        400,
    ]
    assert sim.engine.next_event_at() == float("inf")
    await sim.apply("return")
    assert (await answer).status == 200


async def test_a_draining_server_finishes_what_it_has(sim: SimServer, http: aiohttp.ClientSession) -> None:
    stream = await http.post(CHAT, json={**ENDLESS, "max_tokens": 100})
    await sim.apply("drain")
    assert (await http.get("/health")).status == 200
    assert (await (await http.get("/health_generate")).json())["reason"] == "probe_failed"
    assert (await http.post(CHAT, json={"messages": HELLO})).status == 500
    assert (await stream.text()).endswith("data: [DONE]\n\n")


async def test_the_control_port_outlives_a_vanish(sim: SimServer) -> None:
    control = control_for(sim)
    await control.open()
    async with aiohttp.ClientSession(control.url) as http:
        assert (await (await http.post("/vanish")).json())["state"] == "gone"
        assert (await http.post("/explode")).status == 404
        assert "factor" in (await (await http.post("/slow?factor=fast")).json())["error"]
        assert "does not apply" in (await (await http.post("/hang?keep=0.5")).json())["error"]
        assert sim.condition.state is State.GONE
        assert (await (await http.post("/return_cold?seconds=0.1")).json())["state"] == "up"
        await until(lambda: sim.condition == HEALTHY)
    await control.close()
