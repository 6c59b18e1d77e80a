"""A large conversation's long texts are relayed as they came, and every check still holds."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw

from fallback_ladder.router.http.body import MAX_DEPTH, parse_body
from fallback_ladder.router.http.errors import ApiError
from fallback_ladder.router.request.apis import APIS
from fallback_ladder.rungs.cache.entry import cache_key, digested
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


def turn(number):
    call = {"id": f"call-{number}", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "a/b = 1\n" * 300}
    return [{"role": "assistant", "content": None, "tool_calls": [call]}, result]


SESSION = [{"role": "user", "content": "Go."}, *(message for number in range(10) for message in turn(number))]
ESCAPED_SESSION = json.dumps({"model": "chat", "messages": SESSION}).replace("/", "\\/").encode()
SESSION_KEYS = {  # as these commits hashed ESCAPED_SESSION
    "2831264": "f29a666baf2fbf777740713c15ee98b23943957e140e8ba3a326c234def2e01c",
    "5ebe89c": "71bb26b8ae4db6c084600b1265918d4ed0159fa5e12e072c75c50db50ca884b9",
    "5fc5a86": "59bf6033b8de76b945b6ae7d73bdd4fb042c6e1c249d65ead008bd42623bbac1",
}
STORED = {"choices": [{"message": {"content": "Stored."}, "finish_reason": "stop"}]}


@pytest.fixture(params=[0, 20], ids=["short chat", "long history"], scope="module")
def large(request):
    def body(message=b"{}", top=b"0"):
        earlier = b'{"role":"user","content":"%b"},%b' % (b"a" * 20_000, b"{}," * request.param)
        return b'{"x":%b,"messages":[%b%b,{}]}' % (top, earlier, message)

    assert type(parse_body(body(), True)["messages"][0]["content"]) is Raw
    return body


def key_of(messages, **formatting):
    body = parse_body(json.dumps({"messages": messages}, **formatting).encode(), spares_text=True)
    assert digested(body) is not body
    return cache_key(None, "chat", True, digested(body))


def result(raw, spares_text):
    try:
        return loads(dumps(parse_body(raw, spares_text)))
    except ApiError as error:
        return error.status, error.message


def nested(levels):
    return b"[" * levels + b"]" * levels


@pytest.mark.parametrize("levels", range(MAX_DEPTH - 4, MAX_DEPTH + 2))
def test_the_depth_limit_is_the_same_wherever_the_nesting_is(large, levels):
    inner = nested(levels)
    for raw in (
        large(b'{"content":%b}' % inner),
        large(b'{"a":%b}' % inner),
        large(b'{"content":[{"content":[{"text":%b}]}]}' % inner),
        large(inner),
        large(top=inner),
        large(top=b'{"y":%b}' % inner),
    ):
        assert result(raw, True) == result(raw, False)
    assert isinstance(result(large(b'{"a":%b}' % inner), True), dict) == (levels + 3 <= MAX_DEPTH)


PIECES = [b"a", b"\xc3\xa9", b"\xff", b"\n", b"\\n", b"\\x", b"\\u00e9", b"\\ud83e", b"\\uZZZZ", b'"', b"\\/"]
texts = st.lists(st.sampled_from(PIECES), max_size=3).map(lambda pieces: b'"%b%b"' % (b"a" * 300, b"".join(pieces)))
values = texts | st.sampled_from([b"1e999", b"NaN", b"9" * 30, b"[1e999]", b'[{"text":"x"}]', b"null", b"{", b"1.50"])


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(values, values, st.sampled_from([b"content", b"name"]))
def test_sparing_the_text_accepts_and_refuses_the_same_bodies(large, value, top, field):
    for raw in (large(b'{"%b":%b}' % (field, value)), large(top=top), large(b'{"content":[{"text":%b}]}' % value)):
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


@pytest.mark.parametrize(
    "content",
    ["plain", "слова " * 3000, [{"type": "image_url", "image_url": {"url": "data:,"}}]],
    ids=["text", "cyrillic", "image"],
)
def test_routing_learns_the_same_about_a_long_history(content):
    raw = dumps({"messages": [*SESSION[:9], {"role": "user", "content": content}, *SESSION[9:]]})
    spared, parsed = CHAT.read(parse_body(raw, spares_text=True)), CHAT.read(parse_body(raw))
    assert type(spared.body["messages"][2]["content"]) is Raw
    assert dumps(spared.body) == raw
    assert spared.prompt_tokens == pytest.approx(parsed.prompt_tokens, rel=0.12)  # an escape counts as two bytes
    assert (spared.features, spared.conversation) == (parsed.features, parsed.conversation)
    assert spared.prefixes[:-1] == parsed.prefixes[:-1]
    assert spared.prefixes[-1][0] == parsed.prefixes[-1][0]


def test_a_history_s_key_follows_what_it_says_and_not_how_it_is_written():
    assert key_of(SESSION) == key_of([dict(reversed(message.items())) for message in SESSION], indent=1)
    changes = [{"content": "other"}, {"role": "user"}, {"name": "x"}, {"tool_calls": [{"id": "other"}]}]
    sessions = [
        [*SESSION[:at], SESSION[at] | change, *SESSION[at + 1 :]] for at in (0, 9, 10, 20) for change in changes
    ]
    sessions += [[*SESSION[:9], SESSION[10], SESSION[9], *SESSION[11:]], SESSION[:9] + SESSION[11:]]
    sessions += [[*SESSION[:9], {"content": one}, {"content": two}, *SESSION[9:]] for one, two in ((1, 23), (12, 3))]
    sessions.remove(SESSION)  # the first message is the user's already
    assert len({key_of(session) for session in [SESSION, *sessions]}) == len(sessions) + 1


def test_routing_counts_the_long_texts_of_parts():
    parts = [{"type": "text", "text": "слова " * 3000}, {"type": "text", "text": "a"}]
    raw = dumps({"messages": [{"role": "user", "content": parts}] * 3})
    spared, parsed = CHAT.read(parse_body(raw, spares_text=True)), CHAT.read(parse_body(raw))
    assert type(spared.body["messages"][1]["content"][0]["text"]) is Raw
    assert spared.prompt_tokens == pytest.approx(parsed.prompt_tokens, rel=0.001)
    assert spared.conversation == parsed.conversation


TEXTS = [{"type": "text", "text": text} for text in (LONG, "a", LONG)]
PICTURE = {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}
HISTORIES = {
    "/v1/responses": [
        {"role": "developer", "content": LONG},
        {"role": "user", "content": TEXTS},
        {"type": "reasoning", "content": TEXTS},
        {"type": "mcp_call", "output": LONG},
        *({"type": "function_call", "call_id": name, "name": "f", "arguments": "{}"} for name in "ab"),
        {"type": "function_call_output", "call_id": "a", "output": LONG},
        {"type": "function_call_output", "call_id": "b", "output": TEXTS},
        {"type": "reasoning", "summary": []},
    ],
    "/v1/messages": [
        {"role": "system", "content": f"x-anthropic-billing-header: 1\n{LONG}"},
        {"role": "user", "content": [*TEXTS, PICTURE]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {"text": LONG}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [*TEXTS, PICTURE]}]},
        {"role": "assistant", "content": LONG},
        {"role": "assistant", "content": "The end"},
    ],
}


@pytest.mark.parametrize("path", HISTORIES)
def test_the_other_apis_pass_long_texts_on_undecoded_to_the_same_effect(path):
    raw = json.dumps({"model": "m", "input" if "responses" in path else "messages": HISTORIES[path]}).encode()
    spared, parsed = (APIS[path].dialect().read(parse_body(raw, spares_text)) for spares_text in (True, False))
    assert loads(dumps(spared)) == parsed
    kinds = [type(message["content"]) for message in spared["messages"]]
    assert (Raw in kinds, kinds[-1]) == (True, str)


async def test_a_history_gets_portable_call_ids_where_a_server_needs_them(serve, a):
    async def script(call):
        is_portable = all(len(message.get("tool_call_id", "123456789")) == 9 for message in call.body["messages"])
        await (call.answer() if is_portable else call.error(400, "Tool call id was call-0 but must be a-z, A-Z, 0-9"))

    a.script = script
    assert (await (await serve({"a": a})).ask(messages=SESSION)).text == TEXT
    assert [message["content"] for message in a.calls[1].body["messages"]] == [one["content"] for one in SESSION]


@pytest.mark.parametrize("messages", [MESSAGES, SESSION], ids=["long text", "long history"])
async def test_it_reaches_the_server_whole_is_continued_and_is_cached(serve, a, b, cache, messages):
    a.script = lambda call: call.words(3)
    router = await serve({"a": a, "b": b, "cached": cache})
    assert (await router.ask(stream=True, messages=messages)).text == TEXT
    assert a.calls[0].body["messages"] == b.calls[0].body["messages"][:-1] == messages
    await a.kill()
    await b.kill()
    assert (await router.ask(messages=messages)).rung == "cached"


async def test_an_entry_of_the_first_release_is_found_however_the_client_escapes(serve, a, cache):
    await a.kill()
    router = await serve({"a": a, "cached": cache})
    router.replica.registry.live["chat"].cache.remember(bytes.fromhex(RELEASED_KEY), dumps(STORED), ["a"], [])
    assert (await router.ask(messages=MESSAGES)).text == "Stored."
    async with router.http.post("/v1/chat/completions", data=ESCAPED) as response:
        assert (await response.json())["choices"] == STORED["choices"]


@pytest.mark.parametrize("commit", SESSION_KEYS)
async def test_an_earlier_release_s_entry_for_a_long_history_is_found(serve, a, cache, commit):
    await a.kill()
    router = await serve({"a": a, "cached": cache})
    router.replica.registry.live["chat"].cache.remember(bytes.fromhex(SESSION_KEYS[commit]), dumps(STORED), ["a"], [])
    async with router.http.post("/v1/chat/completions", data=ESCAPED_SESSION) as response:
        assert (await response.json())["choices"] == STORED["choices"]


PARTS = [{"role": "user", "content": [{"type": "text", "text": "é" * 300}]}, {"role": "assistant", "content": "é"}]


@pytest.mark.parametrize(
    ("path", "body", "key"),
    [
        ("chat/completions", ESCAPED, "1a757d498a6d9694d1aaf417cd8b5f6c23156ac5e54091e5295d193f6aa44de6"),
        (
            "chat/completions",
            json.dumps({"model": "chat", "messages": [*SESSION[:9], *PARTS, *SESSION[9:]]}),
            "225ae1282265989dcb6eedbc0b2fe0b664636a9d2d4a52001bbbc9dae92cc2e4",
        ),
        ("responses", json.dumps({"model": "chat", "input": MESSAGES}), RELEASED_KEY),
    ],
    ids=["long text", "parts", "responses"],
)
async def test_other_large_requests_find_what_5fc5a86_stored(serve, a, cache, path, body, key):
    await a.kill()
    router = await serve({"a": a, "cached": cache})
    router.replica.registry.live["chat"].cache.remember(bytes.fromhex(key), dumps(STORED), ["a"], [])
    async with router.http.post(f"/v1/{path}", data=body) as response:
        assert "Stored." in await response.text()
