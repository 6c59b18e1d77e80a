"""The means by which other tests script real vLLM and break its streams."""

import json

import aiohttp
import openai
import pytest

from support.vllm import MODEL, turn

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


async def test_a_scripted_turn_comes_back_as_reasoning_text_and_calls(vllm):
    prompt = turn("Adding.", reasoning="Two sums.", calls=[("add", {"a": 1}), ("add", {"a": 2})])
    async with openai.AsyncOpenAI(base_url=f"{vllm}/v1", api_key="none") as client:
        answer = await client.chat.completions.create(
            model=MODEL, messages=[{"role": "user", "content": prompt}], tools=TOOLS
        )
    message = answer.choices[0].message
    assert (message.reasoning, message.content) == ("Two sums.", "Adding.")
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == [{"a": 1}, {"a": 2}]


@pytest.mark.parametrize("events", [0, 3])
async def test_the_relay_cuts_a_stream_at_the_chosen_event_and_can_come_back(vllm, relay, events):
    front = await relay(vllm)
    front.cut_after(events, then="refuse")
    body = {"model": MODEL, "stream": True, "messages": [{"role": "user", "content": turn("a b c d e f", pace_ms=20)}]}
    async with aiohttp.ClientSession(front.url) as http:
        async with http.get("/v1/models") as response:
            assert (await response.json())["data"][0]["id"] == MODEL
        async with http.post("/v1/chat/completions", json=body) as response:
            with pytest.raises(aiohttp.ClientPayloadError):
                await response.read()
        assert (front.events, front.bodies) == (events, [body])
        with pytest.raises(aiohttp.ClientConnectorError):
            await http.get("/health")
        await front.restore()
        async with http.post("/v1/chat/completions", json=body) as response:
            assert (await response.text()).endswith("data: [DONE]\n\n")
