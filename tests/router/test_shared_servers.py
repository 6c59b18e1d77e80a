"""Two ladders over the same servers."""

import pytest

from support.router import FAST, ladder_file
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
        return [(await router.ask(model=model)).rung for model in ("chat", "agents")]

    for first, second in [(("chat", "h100"), ("agents", "big")), (("agents", "big"), ("chat", "h100"))]:
        assert await rungs_after("POST", *first) == ["spare", "spare"]
        assert await rungs_after("DELETE", *second) == ["h100", "big"]
