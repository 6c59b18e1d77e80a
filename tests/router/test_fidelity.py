"""What a client sends reaches the server, and what the server sends reaches the client."""

import asyncio
import json
import re

import pytest
from aiohttp import web

from fallback_ladder.router.request import pacing
from fallback_ladder.rungs.transport.connection import Connection
from support.backend import TEXT, failing
from support.router import until
from support.tools import shared

FRAMINGS = {
    "CRLF": lambda data: b"data: " + data + b"\r\n\r\n",
    "CR": lambda data: b"data: " + data + b"\r\r",
    "no space": lambda data: b"data:" + data + b"\n\n",
    "other fields": lambda data: b": hi\nevent: message\nid: 1\ndata: " + data + b"\n\n",
}


@pytest.mark.parametrize("framing", FRAMINGS)
async def test_any_framing_gives_the_same_result(serve, a, framing):
    a.frame = FRAMINGS[framing]
    seen = await (await serve({"a": a})).ask(stream=True)
    assert (seen.text, seen.finish) == (TEXT, "stop")


async def test_text_survives_being_split_at_every_byte(serve, a):
    text = "naïve 🪜 \u2028 line\r\nbreak"

    async def dribble(call):
        event = {"choices": [{"delta": {"content": text}, "finish_reason": "stop"}]}
        for byte in b"data: " + json.dumps(event, ensure_ascii=False).encode() + b"\n\n":
            await call.raw(bytes([byte]))
            await asyncio.sleep(0.001)

    a.script = dribble
    assert (await (await serve({"a": a})).ask(stream=True)).text == text


async def test_the_first_token_is_not_held_back(serve, a):
    a.hold(words=1)
    async with (await serve({"a": a})).post(stream=True) as response:
        assert await response.content.readuntil(b" w0")


@pytest.mark.parametrize("then_from_cache", [False, True])
async def test_interleaved_tool_calls_arrive_intact(serve, a, cache, then_from_cache):
    async def three_calls(call):
        for n in range(3):
            await call.choice(
                tool_calls=[
                    {"index": n, "id": f"call_{n}", "type": "function", "function": {"name": f"f{n}", "arguments": ""}}
                ]
            )
        for part in ('{"n": ', "%d", "}"):
            for n in (2, 0, 1):
                await call.choice(tool_calls=[{"index": n, "function": {"arguments": part.replace("%d", str(n))}}])
        await call.finish("tool_calls")

    async def calls():
        async with router.openai.chat.completions.stream(
            model="chat", messages=[{"role": "user", "content": "go"}]
        ) as stream:
            return (await stream.get_final_completion()).choices[0].message.tool_calls

    a.script = three_calls
    router = await serve({"a": a, "cached": cache})
    forms = [await calls()]
    if then_from_cache:
        await a.kill()
        forms = [await calls(), (await router.ask("go")).whole.choices[0].message.tool_calls]
    for form in forms:
        got = [(call.id, call.function.name, call.function.arguments) for call in form]
        assert got == [(f"call_{n}", f"f{n}", f'{{"n": {n}}}') for n in range(3)]


@pytest.mark.parametrize("stream", [False, True])
async def test_every_field_reaches_every_server(serve, a, b, stream):
    extra = {"top_k": 5, "chat_template_kwargs": {"think": False}, "x": {"y": [1.5, None, "é"]}, "seed": 2**70}
    a.script = failing(500)
    await (await serve({"a": a, "b": b})).ask(stream=stream, extra_body=extra)
    assert extra.items() <= a.calls[0].body.items()
    assert a.calls[0].body == b.calls[0].body


async def test_usage_that_only_the_router_asked_for_is_not_sent_on(serve, a):
    router = await serve({"a": a})
    assert all(chunk.choices and not chunk.usage for chunk in (await router.ask(stream=True)).chunks)
    assert await router.metric("ladder_tokens_total", kind="prompt") == 7


async def test_a_whole_answer_to_a_stream_request_is_streamed(serve, a):
    a.script = lambda call: call.whole()
    seen = await (await serve({"a": a})).ask(stream=True)
    assert (seen.text, seen.finish, seen.roles) == (TEXT, "stop", ["assistant"])


async def test_body_rules_drop_rename_and_set(serve, a):
    rules = {"drop": ["top_k"], "rename": {"max_tokens": "max_completion_tokens"}, "set": {"store": False}}
    await (await serve({"a": {"url": a, "body": rules}})).ask(max_tokens=5, extra_body={"top_k": 1})
    assert a.calls[0].body.keys() == {"model", "messages", "stream", "max_completion_tokens", "store"}


async def test_real_servers_streams_are_relayed_whole(serve, a):
    async def play(call):
        call.response = web.Response(body=body, content_type="text/event-stream")

    a.script = play
    router, played = await serve({"a": a}), 0
    for path in sorted(shared("captures").rglob("*")):
        recorded = path.read_bytes() if path.is_file() and path.suffix != ".md" else b""
        events = [json.loads(line) for line in re.findall(rb"^data: ?(\{.*)$", recorded, re.MULTILINE)]
        choices = [choice for event in events for choice in event.get("choices", ())]
        if not any(choice.get("finish_reason") for choice in choices):
            continue
        body, chat, played = recorded[recorded.index(b"data:") :], "delta" in choices[0], played + 1
        seen = await router.ask(stream=True, chat=chat)
        said = "".join((choice["delta"].get("content") if chat else choice["text"]) or "" for choice in choices)
        assert (seen.text, seen.error) == (said, None), path
    assert played >= 2


async def test_on_a_busy_replica_tokens_are_batched_but_never_the_first(serve, a, monkeypatch):
    monkeypatch.setattr(pacing, "BUSY_REQUESTS", 1)
    monkeypatch.setattr(pacing, "PAUSE_SECONDS_EACH", 3600)
    monkeypatch.setattr(pacing, "LONGEST_PAUSE_SECONDS", 3600)
    rests = []

    async def slow_start(call):
        await call.role()
        await router.get("/healthz")
        rests.append("the first token")
        await call.words(1)
        await until(lambda: len(rests) > 1)
        await call.words()
        await call.finish()

    monkeypatch.setattr(Connection, "pause_reading", lambda connection: rests.append("a pause"))
    a.script, router = slow_start, await serve({"a": a})
    assert (await router.ask(stream=True)).text == TEXT
    assert rests[:2] == ["the first token", "a pause"]
