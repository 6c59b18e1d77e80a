"""Streams that break."""

import asyncio

import pytest

from support.backend import TEXT, WORDS, Call
from support.router import until

TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}]
BREAKS = {
    "reset": Call.reset,
    "silence": Call.hang,
    "broken JSON": lambda call: call.raw(b'data: {"choices": [{"del\n\n'),
    "error event": lambda call: call.event({"error": {"message": "engine died"}}),
    "abort": lambda call: call.finish("abort"),
    "clean close": lambda call: asyncio.sleep(0),
    "bare DONE": lambda call: call.raw(b"data: [DONE]\n\n"),
}
every_break = pytest.mark.parametrize("how", BREAKS)


def break_after(backend, words, how="error event"):
    """The break comes once the event that this returns is set."""
    gate = asyncio.Event()

    async def script(call):
        await call.role()
        await call.words(words)
        await gate.wait()
        await BREAKS[how](call)

    backend.script = script
    return gate


async def ask_and_break(router, gate, **options):
    reading = await router.begin(**options)
    gate.set()
    return await reading


@every_break
async def test_the_next_rung_carries_on(serve, a, b, how):
    router = await serve({"a": {"url": a, "stall_timeout_seconds": 0.3}, "b": b})
    seen = await ask_and_break(router, break_after(a, 10, how), stream_options={"include_usage": True})
    assert (seen.text, seen.finish, seen.roles, seen.error) == (TEXT, "stop", ["assistant"], None)
    assert len({chunk.id for chunk in seen.chunks}) == 1
    assert (seen.rung, seen.label["rung"], seen.label["resumed_from"], seen.label["degraded"]) == ("a", "b", "a", True)
    assert [chunk.usage for chunk in seen.chunks if chunk.usage] == [seen.chunks[-1].usage]
    assert (seen.chunks[-1].usage.prompt_tokens, seen.chunks[-1].usage.completion_tokens) == (7, 20)


@every_break
async def test_with_nowhere_to_go_it_ends_in_an_error_and_is_not_cached(serve, a, cache, how):
    router = await serve({"a": {"url": a, "stall_timeout_seconds": 0.3}, "cached": cache})
    seen = await ask_and_break(router, break_after(a, 10, how))
    assert (seen.error.code, seen.finish) == ("stream_broken", None)
    await a.kill()
    async with router.post() as response:
        assert response.headers["x-ladder-reason"].endswith("cached=miss")
    assert await router.metric("ladder_requests_total", rung="a", outcome="broken") == 1


async def test_a_fresh_start_is_noticed_even_if_the_token_limit_cuts_it_short(serve, a, b, c):
    async def start_again(call):
        for word in WORDS[:2]:
            await call.choice(content=word)
        await call.finish("length")

    b.script = start_again
    router = await serve({"a": a, "b": b, "c": c})
    seen = await ask_and_break(router, break_after(a, 10), max_tokens=12)
    assert (seen.text, seen.finish, seen.label["rung"]) == ("".join(WORDS[:12]), "length", "c")


@pytest.mark.parametrize("chat", [True, False], ids=["chat", "text"])
async def test_it_can_happen_twice_within_the_token_budget(serve, a, b, c, chat):
    break_after(b, 4).set()
    router = await serve({"a": a, "b": b, "c": c})
    seen = await ask_and_break(router, break_after(a, 3), chat=chat, max_tokens=12)
    assert (seen.text, seen.finish, seen.label["resumed_from"]) == ("".join(WORDS[:12]), "length", "a,b")
    assert [one.calls[0].body["max_tokens"] for one in (a, b, c)] == [12, 9, 5]
    spent = [await router.metric("ladder_tokens_total", rung=rung, kind="completion") for rung in "abc"]
    assert spent == [3, 4, 5]


async def test_a_rung_that_fails_before_adding_a_word_is_passed(serve, a, b, c):
    break_after(b, 0).set()
    seen = await ask_and_break(await serve({"a": a, "b": b, "c": c}), break_after(a, 3))
    assert (seen.text, seen.label["rung"], seen.label["resumed_from"]) == (TEXT, "c", "a")


async def test_a_spent_budget_ends_with_length(serve, a, b):
    seen = await ask_and_break(await serve({"a": a, "b": b}), break_after(a, 5), max_tokens=5)
    assert (seen.text, seen.finish, b.calls) == ("".join(WORDS[:5]), "length", [])


async def test_white_space_at_the_seam_is_not_repeated(serve, a, b):
    async def ends_on_a_space(call):
        await call.words(3)
        await call.choice(content=" ")

    a.script = ends_on_a_space
    assert (await (await serve({"a": a, "b": b})).ask(stream=True)).text == TEXT
    assert b.calls[0].body["messages"][-1] == {"role": "assistant", "content": "".join(WORDS[:3])}


async def test_a_break_after_the_finish_loses_only_the_usage(serve, a, b):
    async def no_goodbye(call):
        await call.words()
        await call.choice("stop")
        await call.event({"error": "late"})

    a.script = no_goodbye
    seen = await (await serve({"a": a, "b": b})).ask(stream=True)
    assert (seen.text, seen.finish, seen.error, b.calls) == (TEXT, "stop", None, [])


async def test_a_balanced_url_continues_its_own_stream(serve, a):
    a.script = lambda call: call.answer() if call.first else call.words(4)
    seen = await (await serve({"a": {"url": a, "balanced": True}})).ask(stream=True)
    assert (seen.text, seen.label["resumed_from"]) == (TEXT, "a")


@pytest.mark.parametrize(
    ("resume", "weights", "rung"),
    [("same_model", None, "c"), ("same_model", "w", "b"), ("any", None, "b"), ("never", None, None)],
)
async def test_it_obeys_resume(serve, backend, a, c, resume, weights, rung):
    other = await backend(model="other")
    rungs = {"a": {"url": a, "weights": weights}, "b": {"url": other, "weights": weights}, "c": c}
    seen = await ask_and_break(await serve(rungs, {"resume": resume}), break_after(a, 3))
    assert (seen.label["rung"], seen.text) == (rung, TEXT) if rung else "resume: never" in seen.error.message


async def test_it_obeys_skips_and_floors_and_avoids_servers_that_would_start_again(serve, backend, a, b, c):
    hosted = await backend(owner="system")
    router = await serve({"a": a, "hosted": hosted, "b": b, "c": c})
    seen = await ask_and_break(router, break_after(a, 3), headers={"x-ladder-skip": "b", "x-ladder-floor": "b"})
    assert "hosted=unsupported, b=skipped, c=skipped" in seen.error.message
    assert not (hosted.calls or b.calls or c.calls)


async def test_a_broken_stream_goes_to_the_front_of_the_queue(serve, a, b):
    breaking, holding = break_after(a, 3), b.hold()
    router = await serve({"a": {"url": a, "max_concurrency": 1}, "b": {"url": b, "max_concurrency": 1}})
    broken, holder = await router.begin(), await router.begin()
    newcomer = asyncio.create_task(router.ask("newcomer", headers={"x-ladder-skip": "a"}))
    await router.until_waiting(1)
    breaking.set()
    await router.until_waiting(2)
    holding.set()
    assert [(await one).text for one in (broken, holder, newcomer)] == [TEXT] * 3
    assert [call.first for call in b.calls] == [0, 3, 0]


async def test_a_broken_stream_waits_no_longer_than_resume_wait_seconds(serve, a, b):
    b.hold()
    router = await serve({"a": a, "b": {"url": b, "max_concurrency": 1}}, {"resume_wait_seconds": 0.3})
    holder = await router.begin(headers={"x-ladder-skip": "a"})
    assert "b=full" in (await ask_and_break(router, break_after(a, 3))).error.message
    holder.cancel()


async def test_with_nothing_held_part_of_a_call_is_never_spliced(serve, a, b):
    half = {"index": 0, "id": "call_1", "type": "function", "function": {"name": "look_up", "arguments": '{"q'}}
    a.script = lambda call: call.choice(tool_calls=[half])
    seen = await (await serve({"a": a, "b": b}, {"hold": "none"})).ask(stream=True, tools=TOOLS)
    assert (seen.error.code, seen.finish, b.calls) == ("stream_broken", None, [])


@pytest.mark.parametrize(
    "options",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": {}}}},
        {"n": 2},
        {"extra_body": {"guided_regex": "a+"}},
    ],
    ids=["schema", "n", "regex"],
)
async def test_structured_output_and_several_choices_are_never_spliced(serve, a, b, options):
    seen = await ask_and_break(await serve({"a": a, "b": b}), break_after(a, 3), **options)
    assert (seen.error.code, seen.finish, b.calls) == ("stream_broken", None, [])


async def test_a_minute_of_silence_inside_a_tool_call_is_allowed(serve, a, b):
    gate = asyncio.Event()

    async def slow_call(call):
        await call.choice(tool_calls=[{"index": 0, "id": "c", "type": "function", "function": {"name": "look_up"}}])
        await gate.wait()
        await call.choice(tool_calls=[{"index": 0, "function": {"arguments": "{}"}}])
        await call.finish("tool_calls")

    a.script = slow_call
    router = await serve({"a": a, "b": b})
    reading = await router.begin(tools=TOOLS, headers={"x-ladder-hold": "none"})
    router.clock.advance(60)
    await until(lambda: a.canaries)
    gate.set()
    assert ((await reading).finish, b.calls) == ("tool_calls", [])
