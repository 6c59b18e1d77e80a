"""Failures before any output."""

import asyncio

import openai
import pytest
from aiohttp import web

from support.backend import TEXT, Call, failing
from support.router import until

both_forms = pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
TOO_LONG = failing(400, "This model's maximum context length is 100 tokens.")
NO_PROBES = {"probe_interval_seconds": 3600}


@both_forms
@pytest.mark.parametrize("chat", [True, False], ids=["chat", "text"])
async def test_the_top_rung_answers(serve, a, b, stream, chat):
    seen = await (await serve({"a": a, "b": b})).ask(stream=stream, chat=chat)
    assert (seen.text, seen.finish, seen.rung, seen.reason) == (TEXT, "stop", "a", None)
    assert seen.headers["x-ladder-degraded"] == "false"
    assert seen.label == {"rung": "a", "degraded": False, "reason": ""}
    assert (seen.whole or seen.chunks[0]).model == a.calls[0].body["model"] == "m"
    assert not b.calls


@both_forms
async def test_the_very_next_request_after_a_kill_is_answered_from_below(serve, a, b, stream):
    router = await serve({"a": a, "b": b}, NO_PROBES)
    await router.ask()
    await a.kill()
    seen = await router.ask(stream=stream)
    assert (seen.text, seen.label) == (TEXT, {"rung": "b", "degraded": True, "reason": "a=failed"})
    assert (await router.ask()).reason == "a=down"


async def test_a_rung_climbs_only_after_a_canary_and_its_streak(serve, a, b):
    await a.kill()
    router = await serve({"a": a, "b": b}, {"promotion_hysteresis": 30})
    await a.start()
    rung = await router.until_rung("a", state="recovering")
    assert (rung["promotion"]["needed"], a.canaries) == (30, 1)
    assert (await router.ask()).reason == "a=recovering"
    await router.until_rung("a", state="up")
    assert (await router.ask()).rung == "a"


async def test_another_endpoint_of_the_rung_comes_before_a_lower_rung(serve, a, b, c):
    a.script = failing(500)
    router = await serve({"top": [a, b], "low": c})
    assert {(await router.ask(f"topic {n}")).rung for n in range(20)} == {"top"}
    assert a.calls and not c.calls


async def test_an_error_after_only_a_role_is_invisible(serve, a, b):
    async def role_then_error(call):
        await call.role()
        await call.event({"error": {"message": "engine died"}})

    a.script = role_then_error
    router = await serve({"a": a, "b": b})
    seen = await router.ask(stream=True)
    assert (seen.rung, seen.text, seen.roles) == ("b", TEXT, ["assistant"])
    b.script = role_then_error
    with pytest.raises(openai.InternalServerError) as refusal:
        await router.ask(stream=True)
    assert (refusal.value.status_code, refusal.value.code) == (503, "ladder_exhausted")


async def test_empty_events_do_not_hold_off_the_first_token_deadline(serve, a, b):
    async def chatter(call):
        while True:
            await call.raw(b": ping\n\n")
            await call.choice(content="")
            await asyncio.sleep(0.02)

    a.script = chatter
    seen = await (await serve({"a": {"url": a, "first_token_timeout_seconds": 0.3}, "b": b})).ask(stream=True)
    assert (seen.text, seen.reason) == (TEXT, "a=timeout")
    await until(lambda: not a.open)


@both_forms
async def test_a_hung_engine_is_found_by_a_canary(serve, a, b, stream):
    a.script = a.canary = Call.hang
    a.metrics = "vllm:generation_tokens_total 5\n"
    router = await serve({"a": {"url": a, "probe_timeout_seconds": 0.4}, "b": b})
    assert (await router.ask(stream=stream)).reason == "a=timeout"
    probes = a.probes
    await until(lambda: a.probes > probes + 10)
    assert (await router.ask(stream=stream)).reason == "a=down"
    a.script = a.canary = Call.answer
    await router.until_rung("a", state="up")


@pytest.mark.parametrize("canary", [Call.answer, Call.hang], ids=["spare slot", "canary queues"])
async def test_a_slow_whole_answer_is_delivered(serve, a, b, canary):
    gate, a.canary = a.hold(), canary
    router = await serve({"a": a, "b": b})
    asking = asyncio.create_task(router.ask())
    await until(lambda: a.open)
    for canaries in (1, 2):
        await until(lambda: router.clock.advance(0.5) or a.canaries >= canaries)  # noqa: B023
    router.clock.advance(60)
    gate.set()
    assert (await asking).rung == "a"
    assert (await router.states())["a"] == "up"


@pytest.mark.parametrize(("retry_after", "seconds"), [("20", 20), ("999999999", 30), ("junk", 1), ("nan", 1)])
async def test_a_429_means_full_for_a_clamped_time(serve, a, b, retry_after, seconds):
    a.script = failing(429, **{"retry-after": retry_after})
    router = await serve({"a": a, "b": b}, NO_PROBES)
    assert (await router.ask()).reason == "a=full"
    a.script = Call.answer
    if seconds > 1:
        router.clock.advance(seconds - 10)
        assert ((await router.ask()).reason, len(a.calls)) == ("a=full", 1)
    router.clock.advance(min(seconds, 10))
    assert (await router.ask()).rung == "a"


@both_forms
async def test_a_stale_socket_gets_one_retry(serve, a, b, stream):
    router = await serve({"a": a, "b": b})
    await router.ask()
    used = a.calls[0].request.transport
    a.script = lambda call: call.reset() if call.request.transport is used else call.answer()
    seen = await router.ask(stream=stream)
    assert (seen.rung, seen.reason, len(a.calls), a.canaries) == ("a", None, 3, 0)


async def test_invalid_requests_get_their_400_and_harm_nobody(serve, a, b):
    a.script = failing(400, "temperature must be at most 2")
    router = await serve({"a": a, "b": b})
    for n in range(50):
        with pytest.raises(openai.BadRequestError, match="temperature must be"):
            await router.ask(stream=bool(n % 2))
    a.script = Call.answer
    assert (await router.ask()).rung == "a"
    assert not b.calls


async def test_a_lower_rungs_400_is_returned_only_if_nothing_answers(serve, a, b, c):
    await a.kill()
    b.script = failing(400, "no logprobs here")
    router = await serve({"a": a, "b": b, "c": c})
    assert (await router.ask()).reason == "a=down, b=rejected"
    await c.kill()
    with pytest.raises(openai.BadRequestError, match="no logprobs here"):
        await router.ask()


async def test_a_poison_request_fails_alone(serve, a, b):
    a.script = b.script = lambda call: call.error(500) if "poison" in str(call.body) else call.answer()
    router = await serve({"a": a, "b": b})
    with pytest.raises(openai.InternalServerError, match="a=failed, b=failed"):
        await router.ask("poison")
    await until(lambda: a.canaries and b.canaries)
    assert (await router.ask()).rung == "a"
    assert await router.metric("ladder_transitions_total") == 0


async def test_a_poison_request_visits_only_a_few_endpoints_of_a_rung(serve, backend, b):
    fleet = [await backend() for _ in range(6)]
    for one in fleet:
        one.script = failing(500)
    assert (await (await serve({"a": fleet, "b": b})).ask()).rung == "b"
    assert sum(len(one.calls) for one in fleet) == 3


async def test_a_prompt_that_is_too_long_moves_on(serve, a, b, c):
    await a.kill()
    b.script = TOO_LONG
    router = await serve({"a": a, "b": b, "c": c})
    assert (await router.ask()).reason == "a=down, b=too_long"
    assert (await router.states())["b"] == "up"
    c.script = TOO_LONG
    with pytest.raises(openai.InternalServerError) as refusal:
        await router.ask()
    assert "x-should-retry" not in refusal.value.response.headers
    a.script = TOO_LONG
    await a.start()
    await router.until_rung("a", state="up")
    with pytest.raises(openai.BadRequestError, match="maximum context length") as rejection:
        await router.ask()
    assert rejection.value.code == "context_length_exceeded"


async def test_a_known_context_saves_the_call(serve, backend, b):
    small = await backend(context=100)
    assert (await (await serve({"a": small, "b": b})).ask("word " * 1000)).reason == "a=too_long"
    assert not small.calls


async def test_a_generous_token_limit_is_cut_to_fit_a_small_context(serve, backend):
    small = await backend(context=1000)
    assert (await (await serve({"a": small})).ask(max_tokens=8000)).text == TEXT
    assert 900 < small.calls[0].body["max_tokens"] < 1000


async def test_a_recovering_rung_answers_when_nothing_else_can(serve, a, b, c):
    await a.kill()
    router = await serve({"a": a, "b": b, "c": c}, {"promotion_hysteresis": 10_000})
    await a.start()
    await router.until_rung("a", state="recovering")
    await b.kill()
    await c.kill()
    assert (await router.ask()).rung == "a"


@pytest.mark.parametrize(("status", "hint"), [(401, "`api_key`"), (404, "`model`")])
async def test_the_routers_own_misconfiguration_is_named_and_never_the_clients(serve, a, b, status, hint):
    a.script = a.canary = failing(status)
    router = await serve({"a": a, "b": b})
    assert (await router.ask()).rung == "b"
    assert hint in (await router.until_rung("a", state="down"))["reason"]
    assert hint in (await router.logged("endpoint"))[0]["reason"]
    b.script = failing(status)
    with pytest.raises(openai.InternalServerError):
        await router.ask()


async def test_rungs_that_share_a_url_do_not_share_a_401(serve, a):
    a.script = a.canary = lambda call: (
        call.answer() if "right" in call.request.headers["authorization"] else call.error(401)
    )
    router = await serve({"a": {"url": a, "api_key": "wrong-key"}, "b": {"url": a, "api_key": "right-key"}})
    assert (await router.ask()).rung == "b"
    await router.until_rung("a", state="down")
    assert (await router.ask()).rung == "b"


@both_forms
@pytest.mark.parametrize("body", ["", "<html>hi</html>", "{}", '{"choices": []}', '{"error": "x"}', "data: [DONE]\n\n"])
async def test_a_200_with_no_answer_in_it_is_a_failure(serve, a, b, stream, body):
    async def hollow(call):
        call.response = web.Response(text=body)

    a.script = hollow
    seen = await (await serve({"a": a, "b": b})).ask(stream=stream)
    assert (seen.text, seen.reason) == (TEXT, "a=failed")


async def test_a_redirect_is_not_followed(serve, a, b, c):
    a.script = failing(307, location=f"{c.url}/v1/chat/completions")
    assert (await (await serve({"a": a, "b": b})).ask()).rung == "b"
    assert not c.calls
