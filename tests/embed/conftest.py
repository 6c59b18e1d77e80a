import pytest

from fallback_ladder.router.live import reload
from support.router import ladder_file
from support.stage import backend, cache, save, serve

from .embedders import Embedder

__all__ = ["backend", "cache", "serve"]


@pytest.fixture
async def embedder():
    """Starts another scripted server."""
    started = []

    async def start(**options):
        started.append(await Embedder(**options).start())
        return started[-1]

    yield start
    for one in started:
        await one.kill()


@pytest.fixture
def ladder(serve, tmp_path, monkeypatch):
    """Starts a router whose one ladder is `vectors`. Its `edit` changes the file and waits for the reload."""
    monkeypatch.setattr(reload, "POLL_SECONDS", 0.02)
    paths = (tmp_path / f"vectors-{number}.yaml" for number in range(100))

    def document(rungs, task="embed", weights="one", policy=None, **top):
        written = ladder_file(rungs, {"max_wait_seconds": 0} | (policy or {}), "vectors", **top)
        written["ladders"]["vectors"]["task"] = task
        for rung in written["ladders"]["vectors"]["rungs"]:
            if weights and rung.get("kind") != "cache":
                rung["weights"] = weights
        return written

    async def start(rungs, hosting=None, key="none", **options):
        save(path := next(paths), document(rungs, **options))
        router = await serve(path=path, hosting=hosting, key=key)

        async def edit(rungs, **options):
            reloads = len(router.lines("reloaded"))
            save(path, document(rungs, **options))
            await router.logged("reloaded", reloads + 1)

        router.ladder, router.edit = "vectors", edit
        return router

    return start
