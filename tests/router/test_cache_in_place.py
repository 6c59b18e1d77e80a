"""A cache that stands above a model rung."""

import asyncio

import openai
import pytest

from support.backend import failing
from support.router import until


@pytest.fixture
async def small(backend):
    return await backend(model="small")


@pytest.fixture
async def router(serve, a, small, cache):
    return await serve({"a": a, "cached": cache, "small": small})


async def kill(router, name, backend):
    await backend.kill()
    await router.until_rung(name, state="down")


def never_time_out(monkeypatch):
    monkeypatch.setattr("fallback_ladder.router.request.stored.IN_PLACE_SECONDS", 30)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_better_rungs_stored_answer_comes_before_a_lesser_model(router, a, small, stream, monkeypatch):
    never_time_out(monkeypatch)
    assert list(await router.rungs()) == ["a", "cached", "small"]
    assert [(await router.ask("old", stream)).rung for _ in range(2)] == ["a", "a"]
    await kill(router, "a", a)
    old = await router.ask("old", stream)
    assert (old.rung, old.reason, old.label["degraded"], small.calls) == ("cached", "a=down", True, [])
    await until(lambda: router.replica.view()["chat"]["rungs"][0]["demand"])
    assert router.replica.view()["chat"]["rungs"][2]["demand"] == 0
    new = await router.ask("new", stream)
    assert (new.rung, new.reason) == ("small", "a=down, cached=miss")
    for headers in ({"x-ladder-skip": "cached"}, {"cache-control": "no-cache"}):
        assert (await router.ask("old", stream, headers=headers)).reason == "a=down, cached=skipped"
    assert (await router.ask("old", stream, headers={"x-ladder-skip": "a"})).reason == "a=skipped, cached=miss"


async def test_what_a_lesser_rung_wrote_is_tried_last(router, a, small, monkeypatch):
    never_time_out(monkeypatch)
    await kill(router, "a", a)
    assert [(await router.ask()).rung for _ in range(2)] == ["small", "small"]
    await kill(router, "small", small)
    seen = await router.ask()
    assert (seen.rung, seen.reason, seen.whole.model) == ("cached", "a=down, small=down", "small")
    with pytest.raises(openai.InternalServerError, match="a=down, cached=miss, small=down"):
        await router.ask("new")


async def test_it_is_tried_after_a_failed_attempt(router, a, monkeypatch):
    never_time_out(monkeypatch)
    await router.ask()
    a.script = failing(500)
    seen = await router.ask()
    assert (seen.rung, seen.reason) == ("cached", "a=failed")


async def test_a_slow_store_is_given_up_for_the_model_below(router, a, monkeypatch):
    await router.ask()
    await kill(router, "a", a)
    monkeypatch.setattr(router.replica.registry.live["chat"].cache, "recall", lambda key: asyncio.Event().wait())
    seen = await router.ask()
    assert (seen.rung, seen.reason) == ("small", "a=down, cached=timeout")


async def test_a_stored_answer_is_degraded_even_above_a_good_rung(serve, a, b, cache, monkeypatch):
    never_time_out(monkeypatch)
    router = await serve({"a": a, "cached": cache, "b": b}, {"degraded_below": "b"})
    await router.ask()
    await kill(router, "a", a)
    assert [(await router.ask(prompt)).label["degraded"] for prompt in ("hello", "new")] == [True, False]
