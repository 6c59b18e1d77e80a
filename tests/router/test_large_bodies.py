"""A large chat's long texts are relayed as they came, and every check still holds."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw

from fallback_ladder.router.http.body import MAX_DEPTH, parse_body
from fallback_ladder.router.http.errors import ApiError
from fallback_ladder.rungs.codec import dumps, loads
from fallback_ladder.rungs.protocols.chat import CHAT
from support.backend import TEXT

LONG = "naïve </b>\n" * 3000
MESSAGES = [
    {"role": "user", "content": "Go."},
    {"role": "assistant", "content": LONG},
    {"role": "user", "content": "More."},
]
RELEASED_KEY = "a04d6c23884345ce43c4bb68c5fef77a2316d1cb1ec886cd154a8b6dac619ea1"  # as commit 2831264 hashed them
ESCAPED = json.dumps({"model": "chat", "messages": MESSAGES}).replace("/", "\\/").encode()


def large(message=b"{}", top=b"0"):
    return b'{"x":%b,"messages":[{"content":"%b"},%b,{}]}' % (top, b"a" * 20_000, message)


def result(raw, spares_text):
    try:
        return loads(dumps(parse_body(raw, spares_text)))
    except ApiError as error:
        return error.status, error.message


def nested(levels):
    return b"[" * levels + b"]" * levels


@pytest.mark.parametrize("levels", range(MAX_DEPTH - 4, MAX_DEPTH + 2))
def test_the_depth_limit_is_the_same_wherever_the_nesting_is(levels):
    inner = nested(levels)
    for raw in (large(b'{"content":%b}' % inner), large(inner), large(top=inner), large(top=b'{"y":%b}' % inner)):
        assert result(raw, True) == result(raw, False)
    assert isinstance(result(large(b'{"a":%b}' % inner), True), dict) == (levels + 3 <= MAX_DEPTH)


PIECES = [b"a", b"\xc3\xa9", b"\xff", b"\n", b"\\n", b"\\x", b"\\u00e9", b"\\ud83e", b"\\uZZZZ", b'"', b"\\/"]
texts = st.lists(st.sampled_from(PIECES), max_size=3).map(lambda pieces: b'"%b%b"' % (b"a" * 300, b"".join(pieces)))
values = texts | st.sampled_from([b"1e999", b"NaN", b"9" * 30, b"[1e999]", b'[{"text":"x"}]', b"null", b"{", b"1.50"])


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(values, values, st.sampled_from([b"content", b"name"]))
def test_sparing_the_text_accepts_and_refuses_the_same_bodies(value, top, field):
    for raw in (large(b'{"%b":%b}' % (field, value)), large(top=top)):
        assert result(raw, True) == result(raw, False)


@pytest.mark.parametrize(
    "text", ["plain words " * 3000, "слова " * 3000, "言葉" * 5000], ids=["ascii", "cyrillic", "cjk"]
)
@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_routing_learns_the_same_about_it(text, ensure_ascii):
    messages = [{"role": role, "content": text} for role in ("system", "user", "assistant", "user", "tool", "user")]
    raw = json.dumps({"messages": messages}, ensure_ascii=ensure_ascii).encode()
    spared, parsed = CHAT.read(parse_body(raw, spares_text=True)), CHAT.read(parse_body(raw))
    assert [type(message["content"]) for message in spared.body["messages"]] == [Raw] * 5 + [str]
    assert spared.prompt_tokens == pytest.approx(parsed.prompt_tokens, rel=0.001)
    assert spared.conversation == parsed.conversation
    assert [identity for identity, _ in spared.prefixes] == [identity for identity, _ in parsed.prefixes]


async def test_it_reaches_the_server_whole_is_continued_and_is_cached(serve, a, b, cache):
    a.script = lambda call: call.words(3)
    router = await serve({"a": a, "b": b, "cached": cache})
    assert (await router.ask(stream=True, messages=MESSAGES)).text == TEXT
    assert a.calls[0].body["messages"] == b.calls[0].body["messages"][:-1] == MESSAGES
    await a.kill()
    await b.kill()
    assert (await router.ask(messages=MESSAGES)).rung == "cached"


async def test_an_entry_of_the_first_release_is_found_however_the_client_escapes(serve, a, cache):
    await a.kill()
    router = await serve({"a": a, "cached": cache})
    answer = {"choices": [{"message": {"content": "Stored."}, "finish_reason": "stop"}]}
    router.replica.registry.live["chat"].cache.remember(bytes.fromhex(RELEASED_KEY), dumps(answer), ["a"], [])
    assert (await router.ask(messages=MESSAGES)).text == "Stored."
    async with router.http.post("/v1/chat/completions", data=ESCAPED) as response:
        assert (await response.json())["choices"] == answer["choices"]
