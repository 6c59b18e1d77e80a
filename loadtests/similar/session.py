"""A router with a `similar` rung, a client for it, and a simulated model server that knows each question's intent."""

import asyncio
import random
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp import web

from fallback_ladder.loadtests.bench.client import KEY, BenchError
from fallback_ladder.loadtests.bench.proxies import ladder
from fallback_ladder.loadtests.bench.rig import Launcher, Place, Proxy
from fallback_ladder.loadtests.similar.data import Data
from fallback_ladder.rungs.config import SimilarRung
from fallback_ladder.rungs.protocols.chat import CHAT
from fallback_ladder.rungs.similar.question import context_id, context_key

# Each case is a system prompt, so the rung learns and measures the two apart.
ONE, SEVERAL = "Always use the same words.", "Vary your words."
MAX_WRONG = 0.02
_STALLED_SECONDS = 600


def router(server: str | None, cache: Path, has_similar: bool = True) -> Launcher:
    """With no `server`, it gets the benchmark's own."""

    def rungs(place: Place) -> list[dict[str, Any]]:
        model = {"name": "gpu", "url": server or place.urls[0], "model": "m", "probe_timeout_seconds": 60}
        cached = {"name": "cached", "kind": "cache", "path": str(cache), "max_megabytes": 4000}
        similar = {"name": "similar", "kind": "similar", "max_wrong": MAX_WRONG}
        return [model | ({"engine": "openai"} if server else {"model": None}), cached, *[similar] * has_similar]

    return ladder(lambda place: {"chat": {"rungs": rungs(place)}})


@asynccontextmanager
async def model_server(data: Data, seed: int) -> AsyncIterator[tuple[str, web.AppRunner]]:
    intents, chance = {one.text: one.intent for one in data.training}, random.Random(seed)

    async def complete(request: web.Request) -> web.Response:
        messages = (await request.json())["messages"]
        wordings = data.wordings.get(intents.get(messages[-1]["content"]) or "", ["OK."])
        text = chance.choice(wordings) if messages[0]["content"] == SEVERAL else wordings[0]
        return web.json_response(CHAT.fixed_answer(text, "m", choices=1))

    async def models(request: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": "m"}]})

    app = web.Application()
    app.add_routes([web.post("/v1/chat/completions", complete), web.get("/v1/models", models)])
    await (runner := web.AppRunner(app, access_log=None, shutdown_timeout=0.1)).setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}", runner
    finally:
        await runner.cleanup()


def context_of(case: str) -> bytes:
    """As the rung's records give it."""
    return context_id(context_key("", SimilarRung(name="similar").model, "bench", "chat", _body(case, "")))


def _body(case: str, question: str) -> dict[str, Any]:
    return {"model": "chat", "messages": [{"role": "system", "content": case}, {"role": "user", "content": question}]}


def connect(proxy: Proxy) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(f"http://127.0.0.1:{proxy.port}", headers={"authorization": f"Bearer {KEY}"})


async def ask(client: aiohttp.ClientSession, case: str, question: str) -> tuple[str | None, str]:
    """The rung that answered and its text; or None, and why none did."""
    async with client.post("/v1/chat/completions", json=_body(case, question)) as response:
        answer = await response.json()
        if response.status != 200:
            return None, response.headers.get("x-ladder-reason", "")
        return answer["ladder"]["rung"], answer["choices"][0]["message"]["content"]


async def until_learned(client: aiohttp.ClientSession) -> dict[str, Any]:
    """The rung's evidence, once it is up and has no backlog."""
    earlier, changed_at = None, time.monotonic()
    while time.monotonic() - changed_at < _STALLED_SECONDS:
        await asyncio.sleep(2)
        async with client.get("/ladder/status") as response:
            rung = (await response.json())["ladders"]["chat"]["rungs"][-1]
        evidence: dict[str, Any] = rung["evidence"]
        if rung["state"] == "up" and not evidence["backlog"]:
            return evidence
        if evidence != earlier:
            earlier, changed_at = evidence, time.monotonic()
            print(f"{evidence['backlog']:,} answers still to learn from", end="   \r", file=sys.stderr, flush=True)
    raise BenchError(f"the rung is not learning: {rung['reason']}")
