"""The rung as requests meet it, with its worker and the real embedding model. The questions are model-written."""

import asyncio
import sqlite3
from contextlib import closing

import openai
import psutil
import pytest
from page.sites import Site, watching

from fallback_ladder.rungs.similar import client, pace
from support.dialects import RESPONSES
from support.router import ladder_file, until
from support.stage import save

SIMILAR = {"kind": "similar", "max_wrong": 0.2}
KEYS = [{"name": "one", "key": "key-one-0123", "admin": True}, {"name": "two", "key": "key-two-0123"}]
OPENINGS = ["how do i", "how can i", "help me", "i want to", "please tell me how to", "what is the way to", "i need to"]
ANSWERS = {
    "reset my password": "Choose the link on the sign-in page.",
    "water a cactus": "Soak the soil, then let it dry out.",
    "track order 1234": "It leaves the depot today.",
}
NEW, RIGHT = "how should i reset my password?", ANSWERS["reset my password"]


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """The test's own client shares the router's process, and the machine may be slow."""
    monkeypatch.setattr(pace, "_BUSY_CORES", 100)
    monkeypatch.setattr("fallback_ladder.router.request.stored.IN_PLACE_SECONDS", 30)
    monkeypatch.setattr("fallback_ladder.router.request.stored.LAST_SECONDS", 30)


@pytest.fixture
def gpu(a):
    async def script(call):
        question = call.body["messages"][-1]["content"]
        text = next((answer for topic, answer in ANSWERS.items() if topic in question), "I cannot say.")
        if not call.body.get("stream"):
            return await call.whole(content=text, reasoning=f"They asked: {question}")
        await call.choice(role="assistant", content=text)
        return await call.finish("stop")

    a.script = script
    return a


async def settled(router, **wanted):
    async def matches():
        await asyncio.sleep(0.05)
        rung = (await router.rungs())["similar"]
        is_settled = rung["state"] == "up" and (wanted | {"backlog": 0}).items() <= rung["evidence"].items()
        return rung if is_settled else None

    return await until(matches, f"the rung to settle with {wanted}", seconds=300)


async def teach(router):
    for at, opening in enumerate(OPENINGS):
        for topic in ANSWERS:
            await router.ask(f"{opening} {topic}?", stream=at == 0)
    return await settled(router, entries=21)


async def why_not(router, *prompt, **options):
    with pytest.raises(openai.InternalServerError) as refusal:
        await router.ask(*prompt, **options)
    return refusal.value.response.headers["x-ladder-reason"].rpartition("similar=")[2]


def workers():
    children = psutil.Process().children()
    return [child for child in children if "similar.worker" in " ".join(child.as_dict(["cmdline"])["cmdline"] or ())]


async def test_it_learns_from_live_answers_and_answers_a_new_question_in_an_outage(serve, gpu, cache, monkeypatch):
    router = await serve({"gpu": gpu, "cached": cache, "similar": SIMILAR}, keys=KEYS, key=KEYS[0]["key"])
    assert "answers nothing: 0 new questions are too little evidence" in (await settled(router))["notice"]
    await router.ask("How do I reset my password!")
    rung = await teach(router)
    for headers in ({"cache-control": "no-store"}, {"x-ladder-skip": "cached"}, {"x-ladder-skip": "similar"}):
        await router.ask("is this one kept?", headers=headers)
    await router.ask("is one that was cut short kept?", max_tokens=2)
    await router.ask("nor one that was cut short?", max_tokens=2)
    assert (await settled(router))["evidence"] == rung["evidence"]
    assert (rung["evidence"]["trials"], rung["evidence"]["disagreement"]) == (21, 0)
    assert await router.metric("ladder_similar_answerable", rung="similar") == rung["evidence"]["answerable"] > 0.5
    assert (await router.ask(NEW.replace("should", "would"))).rung == "gpu"

    await gpu.kill()
    await router.until_rung("gpu", state="down")
    for stream in (False, True):
        seen = await router.ask(NEW, stream)
        assert (seen.text, seen.rung, seen.reason, seen.finish) == (RIGHT, "similar", "gpu=down, cached=miss", "stop")
        assert 0.8 < seen.label["similarity"] == float(seen.headers["x-ladder-similarity"]) < 1
        assert (seen.label["age"], seen.label["degraded"]) == (int(seen.headers["age"]), True)
        assert "They asked" not in str(seen.whole or seen.chunks)
    assert await router.metric("ladder_requests_total", rung="similar", outcome="cached") == 2
    assert (await router.ask("how should i track order 1234?")).text == ANSWERS["track order 1234"]
    translated = await RESPONSES.ask(router, NEW, stream=True, headers={"authorization": f"Bearer {router.key}"})
    assert (translated.text, translated.headers["x-ladder-rung"]) == (RIGHT, "similar")

    for question in ("how should i track order 1243?", "how do i not reset my password?", "why is the sky blue?"):
        assert await why_not(router, question) == "miss"
    system = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": NEW}]
    for options in ({"key": KEYS[1]["key"]}, {"temperature": 0.5}, {"messages": system}):
        assert await why_not(router, NEW, **options) == "miss"
    assert await why_not(router, NEW, tools=[{"type": "function", "function": {"name": "f"}}]) == "unsupported"
    for name, value, why in [
        ("x-ladder-skip", "cached", "skipped"),
        ("x-ladder-skip", "similar", "skipped"),
        ("x-ladder-floor", "cached", "skipped"),
        ("cache-control", "no-cache", "skipped"),
        ("cache-control", "max-age=0", "miss"),
        ("x-ladder-skip", "gpu", "miss"),
    ]:
        assert await why_not(router, NEW, headers={name: value}) == why

    await until(lambda: len(records(cache)) == 22)
    assert not any(word in record for record in records(cache) for word in (b"password", b"cactus", b"1234"))

    monkeypatch.setattr(client, "_SILENT_SECONDS", 0.01)  # less than the time between its reports
    await router.until_rung("similar", state="down", reason="its process hung, and is being restarted")


def records(cache):
    with closing(sqlite3.connect(cache["path"])) as db:
        return [
            key + rest for key, rest in db.execute("SELECT key, answer FROM answers") if key.startswith(b"similar:1:")
        ]


async def test_above_a_small_model_it_comes_first_and_outlives_its_worker(serve, gpu, backend, cache):
    rungs = {"gpu": gpu, "cached": cache, "similar": SIMILAR, "small": await backend(model="small")}
    router = await serve(rungs)
    await teach(router)
    await gpu.kill()
    await router.until_rung("gpu", state="down")
    assert (await router.ask(NEW)).text == RIGHT
    other = await router.ask("why is the sky blue?")
    assert (other.rung, other.reason) == ("small", "gpu=down, cached=miss, similar=miss")
    assert (await settled(router))["evidence"]["entries"] == 21, "a degraded answer is not learned"
    async with watching(Site(router.url, router.path, backend)) as operator:
        text = await operator.sees("chat", "degraded", "gpu is down", r"it could answer \d+% of the last 21 new")
        assert "serving from small" in text and "similar is" not in text
        await operator.photograph("similar", "chat")

    await until(lambda: len(records(cache)) == 21)
    (worker,) = workers()
    worker.kill()
    await router.until_rung("similar", state="down")
    assert (await router.ask(NEW)).reason == "gpu=down, cached=miss, similar=down"
    await settled(router, entries=21)
    assert (await router.ask(NEW)).text == RIGHT

    save(router.path, ladder_file(rungs | {"similar": SIMILAR | {"max_wrong": 0.01}}))
    await settled(router, max_wrong=0.01, answerable=0)
    assert (await router.ask(NEW)).rung == "small"
    save(router.path, ladder_file(rungs | {"cached": cache | {"ttl_seconds": 0.5}}))
    await settled(router, entries=0)
    save(router.path, ladder_file(rungs | {"similar": SIMILAR | {"enabled": False}}))
    await until(lambda: not workers())


async def test_routers_that_share_valkey_share_what_they_learn(serve, gpu, valkey):
    rungs = {
        "gpu": gpu,
        "cached": {"kind": "cache", "url": valkey.url},
        "similar": SIMILAR | {"hash_key": "s3cret-value"},
    }
    one, other = await serve(rungs), await serve(rungs)
    assert (await teach(one))["evidence"] == (await settled(other, entries=21))["evidence"]
    await gpu.kill()
    assert (await other.ask(NEW)).text == RIGHT
    valkey.stop()
    await other.until_rung("similar", state="down")
    assert await why_not(other, NEW) == "down"


async def test_without_its_model_it_is_down_and_drops_work_while_requests_go_on(
    serve, gpu, cache, tmp_path, monkeypatch
):
    monkeypatch.setattr(client, "MAX_BACKLOG_BYTES", 1)
    (tmp_path / "empty").mkdir()
    router = await serve({"gpu": gpu, "cached": cache, "similar": SIMILAR | {"model": "empty"}})

    async def has_failed():
        return "empty" in (await router.rungs())["similar"]["reason"]

    await until(has_failed, seconds=120)
    assert [(await router.ask(f"question {n}")).rung for n in range(3)] == ["gpu"] * 3
    await router.until_status(lambda status: status["ladders"]["chat"]["rungs"][2]["evidence"]["dropped"] == 2)
    assert await router.metric("ladder_similar_dropped_total") == 2
