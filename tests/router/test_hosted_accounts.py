"""A hosted API whose key or account does not work, though nothing in its list of models says so."""

import asyncio

import pytest
from aiohttp import web

from support.backend import TEXT, Call, failing
from support.router import ladder_file, until
from support.stage import save


@pytest.fixture
async def hosted(backend):
    return await backend(owner="system")


def rung(hosted, **fields):
    return {"url": hosted, "model": "m", "balanced": True, **fields}


async def no_quota(call):
    error = {"message": "You exceeded your current quota.", "type": "insufficient_quota"}
    call.response = web.json_response({"error": error}, status=429)


@pytest.mark.parametrize(
    ("refusal", "cause"),
    [(no_quota, "no credit or quota left"), (failing(402, "Payment required"), "no credit or quota left")],
    ids=["429", "402"],
)
async def test_an_account_that_stops_working_is_down_with_the_cause(serve, hosted, b, refusal, cause):
    router = await serve({"hosted": rung(hosted), "b": b})
    hosted.script = hosted.canary = refusal
    answers = await asyncio.gather(*(router.ask(stream=bool(n % 2)) for n in range(10)))
    assert {(seen.rung, seen.text) for seen in answers} == {("b", TEXT)}
    assert cause in (await router.until_rung("hosted", state="down"))["reason"]
    hosted.script = hosted.canary = Call.answer
    await router.until_rung("hosted", state="up")


@pytest.mark.parametrize("balanced", [True, False])
async def test_a_dead_key_is_found_at_the_start(serve, hosted, b, balanced):
    hosted.script = hosted.canary = failing(401)
    status = (await (await serve({"hosted": rung(hosted, balanced=balanced), "b": b})).rungs())["hosted"]
    assert (status["state"], "`api_key`" in status["reason"]) == ("down", True)


async def test_a_dead_key_is_found_when_the_file_brings_it(serve, hosted, b):
    hosted.canary = lambda call: call.error(401) if "dead" in call.request.headers["authorization"] else call.answer()
    router = await serve({"hosted": rung(hosted, api_key="a-live-key"), "b": b})
    save(router.path, ladder_file({"hosted": rung(hosted, api_key="a-dead-key"), "b": b}))
    await router.until_rung("hosted", state="down")
    assert not hosted.calls


@pytest.mark.parametrize("balanced", [True, False])
@pytest.mark.parametrize("status", [401, 403])
async def test_a_key_that_may_generate_but_not_list_models_works(serve, hosted, b, status, balanced):
    async def refuse(request):
        return web.json_response({"error": {"message": "Missing scopes: api.model.read"}}, status=status)

    hosted.probe = refuse
    router = await serve({"hosted": rung(hosted, balanced=balanced), "b": b})
    await until(lambda: b.probes > 10)
    assert ((await router.ask()).rung, hosted.canaries) == ("hosted", 1)
    await hosted.kill()
    await router.ask()
    await hosted.start()
    await router.until_rung("hosted", state="up")
