"""Bad and oversized input, from clients and from servers."""

import itertools
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fallback_ladder.router.http.body import MAX_DEPTH, parse_body
from fallback_ladder.router.http.errors import ApiError
from fallback_ladder.router.request import relay
from fallback_ladder.rungs.protocols import sse
from fallback_ladder.rungs.protocols.base import InvalidRequest
from fallback_ladder.rungs.protocols.chat import CHAT
from fallback_ladder.rungs.protocols.held import Held
from fallback_ladder.rungs.protocols.joiner import Joiner
from fallback_ladder.rungs.protocols.text import TEXT
from fallback_ladder.rungs.protocols.transcript import Transcript
from fallback_ladder.rungs.transport.failure import Failure
from support.router import until

MESSAGES = '"messages": [{"role": "user", "content": "hi"}]'
seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)
NAMES = [
    "choices",
    "delta",
    "content",
    "text",
    "index",
    "finish_reason",
    "tool_calls",
    "function",
    "arguments",
    "id",
    "role",
    "usage",
    "logprobs",
    "type",
]
values = st.recursive(
    st.sampled_from([None, True, 0, 1, -1, 1.5, "", "stop", "x"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=4),
    max_leaves=8,
)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("", "not valid JSON"),
        ("[]", "must be a JSON object"),
        ('{"model": "chat"}', "`messages`"),
        (f'{{"model": 5, {MESSAGES}}}', "`model`"),
        (f'{{"model": "chat", "stream": "yes", {MESSAGES}}}', "`stream`"),
        (f'{{"model": "chat", "x": {"[" * 200}{"]" * 200}, {MESSAGES}}}', "nested"),
        ("[" * 1_000_000, "nested"),
    ],
    ids=range(7),
)
async def test_a_bad_body_is_a_400_that_names_the_cause(serve, a, body, words):
    async with (await serve({"a": a})).http.post("/v1/chat/completions", data=body) as response:
        assert response.status == 400
        assert words in (await response.json())["error"]["message"]
    assert not a.calls


async def test_a_wrong_route_is_an_openai_shaped_error(serve, a):
    router = await serve({"a": a})
    for path, status in (("/chat/completions", 404), ("/v1/chat/completions", 405)):
        code, text = await router.get(path)
        assert (code, json.loads(text)["error"]["code"]) == (status, "unknown_route")


async def test_an_endless_event_or_answer_is_the_servers_failure(serve, a, b, monkeypatch):
    monkeypatch.setattr(relay, "MAX_ANSWER_BYTES", 2**20)

    async def endless(call):
        await call.raw(b"data: ")
        while True:
            await call.raw(b"x" * 2**18)

    a.script = endless
    router = await serve({"a": a, "b": b})
    assert [(await router.ask(stream=stream)).reason for stream in (True, False)] == ["a=failed"] * 2
    assert all("larger than" in line["failures"][0] for line in await router.logged("request", 2))
    await until(lambda: not a.open)


async def test_an_upload_that_never_ends_is_given_up(serve, a):
    router = await serve({"a": a})
    reader, writer = await router.connect()
    writer.write(b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: 10\r\n\r\n{")
    await until(lambda: router.replica.handler.open)
    router.clock.advance(300)
    assert b" 408 " in await reader.readline()
    writer.close()


@seeded
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r\n"), min_size=1)), st.data())
def test_events_are_the_same_however_they_are_framed_and_split(texts, data):
    events = [json.dumps(text, ensure_ascii=False).encode() for text in texts]
    end, field = data.draw(st.sampled_from([b"\n", b"\r\n", b"\r"])), data.draw(st.sampled_from([b"data:", b"data: "]))
    wire = b"".join(b": note" + end + field + event + end + end for event in events)
    cuts = sorted(data.draw(st.sets(st.integers(0, len(wire)))) | {0, len(wire)})
    reader = sse.EventReader()
    assert [event for start, stop in itertools.pairwise(cuts) for event in reader.feed(wire[start:stop])] == events


@seeded
@given(st.lists(st.lists(st.sampled_from([b"data:", b"error:", b"\r", b"\n", b"\xff", b" ", b"{"])).map(b"".join)))
def test_noise_gives_the_same_events_split_or_not(parts):
    reader = sse.EventReader()
    assert [event for part in parts if part for event in reader.feed(part)] == sse.EventReader().feed(b"".join(parts))


deltas = st.fixed_dictionaries(
    {},
    optional={
        "content": values,
        "role": values,
        "tool_calls": st.lists(st.dictionaries(st.sampled_from(["index", "id", "function"]), values), max_size=2)
        | values,
    },
)
choices = st.fixed_dictionaries(
    {},
    optional={
        "delta": deltas | values,
        "text": values,
        "index": values,
        "logprobs": values,
        "finish_reason": st.sampled_from([None, "stop", 5]),
    },
)


@seeded
@given(
    st.lists(st.fixed_dictionaries({"choices": st.lists(choices, max_size=2) | values}, optional={"usage": values})),
    st.sampled_from([CHAT, TEXT]),
    st.booleans(),
)
def test_any_events_give_a_failure_or_a_valid_stream(chunks, protocol, is_held):
    joiner = Joiner(protocol.read({"messages": [{}], "prompt": "", "stream": True}), "m")
    transcript, held, events = Transcript(protocol), Held(protocol), []
    is_finished = False
    with suppress(Failure):
        for chunk in chunks:
            for event in joiner.accept(chunk):
                (held.add if is_held else events.append)(event)
            is_finished = joiner.is_finished
    for event in (events := events + held.take()):
        transcript.add(event)
    assert not is_finished or transcript.as_whole(None)["choices"][0]["finish_reason"] == "stop"
    assert len({event.chunk["id"] for event in events}) <= 1


@seeded
@given(
    st.dictionaries(st.sampled_from(["messages", "prompt", "tools", "n", "max_tokens", "response_format"]), values),
    st.booleans(),
)
def test_any_body_is_read_or_refused(body, chat):
    try:
        assert (CHAT if chat else TEXT).read(body).choices >= 1
    except InvalidRequest as error:
        assert error.param


@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}"), ('[{"a":', "}]")])
def test_the_depth_limit_is_exact_whichever_brackets_nest(opening, closing):
    pairs = MAX_DEPTH // len(closing)
    parse_body(f'{{"x":{opening * (pairs - 1)}1{closing * (pairs - 1)}}}'.encode())
    with pytest.raises(ApiError, match="nested"):
        parse_body(f'{{"x":{opening * pairs}1{closing * pairs}}}'.encode())
