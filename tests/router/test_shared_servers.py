"""Two ladders over the same servers."""

import asyncio

import pytest

from support.router import FAST, ladder_file, until
from support.stage import save


@pytest.fixture
async def router(serve, tmp_path, a, b):
    document = ladder_file({"h100": {"url": a, "max_concurrency": 2}, "spare": b})
    rungs = [{"name": "big", "same_as": "chat/h100"}, {"name": "spare", "same_as": "chat/spare"}]
    document["ladders"]["agents"] = {"policy": FAST, "rungs": rungs}
    save(tmp_path / "ladder.yaml", document)
    return await serve(path=tmp_path / "ladder.yaml")


async def test_they_have_one_limit(router, a, b):
    a.hold()
    b.hold()
    held = [await router.begin(model=model) for model in ("chat", "agents") * 3]
    assert (a.most_open, b.open) == (2, 4)
    for reading in held:
        reading.cancel()


@pytest.mark.parametrize("by_endpoint", [False, True])
async def test_they_have_one_drain_under_either_name(router, a, by_endpoint):
    async def rungs_after(method, ladder, rung):
        order = {"ladder": ladder, "rung": rung, "endpoint": a.url if by_endpoint else None}
        async with router.http.request(method, "/ladder/drains", json=order) as response:
            assert response.status == 200
            assert method == "DELETE" or (await response.json())["shared_with"] == ["agents/big"]
        return [(await router.ask(model=model)).rung for model in ("chat", "agents")]

    for first, second in [(("chat", "h100"), ("agents", "big")), (("agents", "big"), ("chat", "h100"))]:
        assert await rungs_after("POST", *first) == ["spare", "spare"]
        assert await rungs_after("DELETE", *second) == ["h100", "big"]


async def test_a_busy_ladder_does_not_keep_the_servers_from_the_other(router, a, b):
    async def waiting(count):
        await router.until_status(lambda status: sum(one["waiting"] for one in status["ladders"].values()) == count)

    async def answer_when_let(call):
        await turns.acquire()
        await call.answer()

    await b.kill()
    await router.until_rung("spare", state="down")
    a.script, turns, asked = answer_when_let, asyncio.Semaphore(0), []
    router.clock.hold()
    for number, model in enumerate(("chat", "chat", "agents", "chat")):
        asked.append(asyncio.create_task(router.ask(str(number), model=model)))
        await (waiting(number - 1) if number > 1 else until(lambda: len(a.calls) == len(asked)))
    turns.release()
    await waiting(1)
    assert (await router.status())["ladders"]["chat"]["waiting"] == 1
    for _ in asked:
        turns.release()
    await asyncio.gather(*asked)
