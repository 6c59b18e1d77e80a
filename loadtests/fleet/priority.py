"""The shipped `priority` drill, with the chats on one router and the batch work on another."""

import secrets
from dataclasses import replace
from pathlib import Path

import aiohttp
from yarl import URL

from fallback_ladder.loadtests.drill.host import LadderHost
from fallback_ladder.loadtests.drill.live import LiveRun
from fallback_ladder.loadtests.drill.run import MOST_OPEN
from fallback_ladder.loadtests.drill.servers import SimServers
from fallback_ladder.loadtests.drill.store import Store
from fallback_ladder.loadtests.findings import Finding
from fallback_ladder.loadtests.fleet.routers import Routers
from fallback_ladder.loadtests.results.judge import judge
from fallback_ladder.loadtests.scenario.rehearsal import EXAMPLE, Subject, plan_scenario
from fallback_ladder.loadtests.scenario.schema import Expectation, shipped_text
from fallback_ladder.rungs.config import parse_document

# Of the rung's peak. A slot stands idle while it passes from one router to the other, which costs about 8 points.
_LEAST_WRITTEN = 0.8


async def priority(folder: Path, store: Store, ray: bool) -> list[Finding]:
    plan = plan_scenario(parse_document(shipped_text("priority"), "priority"), Subject(EXAMPLE))
    plan = replace(plan, expectations=tuple(map(_apart, plan.expectations)))
    host, key = LadderHost(ray), secrets.token_hex(16)

    async def to_own_router(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
        if request.headers["authorization"] == plan.fleet.secret_of("batch", f"Bearer {key}"):
            request.url = request.url.with_port(URL(routers.urls[1]).port)
        return await send(request)

    async with SimServers(plan.fleet, host.chunk_seconds) as servers:
        settings = plan.fleet.ladder_file(servers.urls, folder / "answers.db", servers.key, key)
        async with (
            Routers(folder, settings | {"store": store.url}, key, ray) as routers,
            aiohttp.ClientSession(
                routers.urls[0],
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
                headers={"authorization": f"Bearer {key}"},
                timeout=aiohttp.ClientTimeout(),
                middlewares=[to_own_router],
            ) as session,
        ):
            live = LiveRun(plan, servers, host, routers.processes[0], session, routers.urls[0])
            await live.play([], MOST_OPEN, lambda snapshot: None)
    findings = [Finding("`priority`, apart", "a valid run", problem, False) for problem in live.invalid[:1]]
    for verdict in judge(plan, live.recorder, live.recorder):
        findings.append(
            Finding(f"`priority`, apart: {verdict.subject}", verdict.expected, verdict.observed, verdict.passed)
        )
    return findings


def _apart(expected: Expectation) -> Expectation:
    is_throughput = expected.measure == "tokens_written"
    return expected.model_copy(update={"at_least": _LEAST_WRITTEN}) if is_throughput else expected
