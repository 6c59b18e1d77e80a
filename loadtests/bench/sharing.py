"""What sharing costs one router of a large fleet, and the store. The routers run in this process, in virtual time.

Each has the real routing core and makes real reports to a real Valkey. Only the first decodes what it reads, which is
what is measured; the others are handed the same figures directly.
"""

import asyncio
import gc
import time
from collections import Counter, deque
from dataclasses import dataclass
from random import Random
from typing import cast
from unittest.mock import patch

import psutil

from fallback_ladder.loadtests.drill.store import Store
from fallback_ladder.loadtests.findings import Finding
from fallback_ladder.router.clock import Clock
from fallback_ladder.router.core.ladders import Ladders
from fallback_ladder.router.core.lease import Lease
from fallback_ladder.router.core.need import Need
from fallback_ladder.router.core.pooling import Events, interval
from fallback_ladder.router.core.quota import Other
from fallback_ladder.router.core.walk import Driver, Walk
from fallback_ladder.router.fleet import peers
from fallback_ladder.router.fleet.carrier import Mark, Reply, Writes
from fallback_ladder.router.fleet.member import SLOTS
from fallback_ladder.router.fleet.messages import Phase, Report, Tables
from fallback_ladder.router.fleet.sharing import Local, Sharing
from fallback_ladder.router.fleet.valkey import ValkeyCarrier
from fallback_ladder.router.observe.counters import Counters
from fallback_ladder.router.observe.journal import Journal
from fallback_ladder.router.observe.view import Json
from fallback_ladder.router.request.record import AttemptRecord, Outcome, Record
from fallback_ladder.rungs.cache.connection import RedisConnection
from fallback_ladder.rungs.config import Key, Settings
from fallback_ladder.rungs.engines.facts import Description, Traits

ROUTERS, LADDERS, SERVERS, KEYS = 50, 25, 500, 1000
RATE = 40  # requests a second on each router. They last 1 to 6 s, and one in five has a long prompt
_INTERVAL = interval(ROUTERS)
_WARM_EXCHANGES, _MEASURED_EXCHANGES = 5, 6
_LIMITS = {"max_concurrency": 100, "requests_per_minute": 1000, "tokens_per_minute": 10**7, "max_spend_per_month": 999}


@dataclass
class _Fleet:
    settings: Settings
    journal: Journal
    latest: dict[str, Other[Tables]]
    now: float = 0.0


class _Clock(Clock):
    def __init__(self, fleet: _Fleet) -> None:
        super().__init__(lambda: fleet.now)

    def now(self) -> float:
        return self.real()


class _Unread(ValkeyCarrier):
    async def exchange(self, writes: Writes, mark: Mark) -> Reply:
        return (await super().exchange(writes, mark))._replace(entries=[])


class _Router(Sharing):
    """It also stands in for its own registry."""

    has_started = True

    def __init__(self, fleet: _Fleet, url: str, number: int) -> None:
        self.fleet, self.settings, self.chance = fleet, fleet.settings, Random(number)
        self.clock, self.ladders, self.counters = _Clock(fleet), Ladders(), Counters()
        self.carrier = _Unread(url) if number else ValkeyCarrier(url)
        self.open: list[tuple[float, Key, Walk]] = []
        self.view: Json = {}
        (quotas := self.ladders.quotas).routers = ROUTERS
        self.ladders.configure(fleet.settings)
        for *_, endpoint in self.ladders.endpoints():
            endpoint.description = Description("vllm", "model", Traits())
            endpoint.health.start_up()
        super().__init__(cast(Local, _Local(self)), self.carrier, "", self.counters.counts, fleet.journal)
        self._pooling.report(Tables(), Events(), 0)
        quotas._turns, quotas._new = deque(quotas._new), set()  # its equal parts have been agreed already
        if number:
            self.member.peers.others = self._others  # type: ignore[method-assign]

    def report(self) -> Report:
        report = super().report()
        self.fleet.latest[self.member.id] = Other(self.member.id, report.tables, 0)
        return report

    def use_drains(self, drains: object) -> None:
        pass

    def charge_earlier_minute(self) -> None:
        for ladder in self.ladders.by_name.values():
            ladder.rungs[0].budget.whole.take(0.06 * RATE / LADDERS, self.fleet.now)

    def charge_earlier_second(self) -> None:
        for key in self.chance.choices(self.settings.keys, k=RATE):
            tenant = self.ladders.tenants.by_name[key.name]
            for quota, amount in ((tenant.requests, 1), (tenant.tokens, 1200), (tenant.spend, 0.001)):
                quota.take(amount, self.fleet.now)
            self._count(key)

    def serve_interval(self) -> None:
        now, chance = self.fleet.now, self.chance
        for _, key, walk in (each for each in self.open if each[0] <= now):
            assert walk.lease
            walk.lease.prompt_tokens, walk.lease.answer_tokens = 1000, 200
            walk.answered(now)
            walk.close(now)
            self._count(key)
        self.open = [each for each in self.open if each[0] > now]
        for key in chance.choices(self.settings.keys, k=round(RATE * _INTERVAL)):
            session = chance.randrange(10_000)
            prefixes = ((1, 500), (session, 2000), (-session, 4000)) if chance.random() < 0.2 else ()
            need = Need(1000, 200, claim=self.ladders.tenants.claim_for(key), prefixes=prefixes)
            walk = Walk(self.ladders.by_name[_ladder_of(key)], self.ladders.queue, need, 0, cast(Driver, self))
            if isinstance(lease := walk.next(now), Lease):
                lease.output(now)
                self.open.append((now + chance.uniform(1, 6), key, walk))
            else:
                walk.close(now)
        self.view = self._view()

    def _view(self) -> Json:
        held, view = Counter(key.name for _, key, _ in self.open), {}
        for name, ladder in self.ladders.by_name.items():
            (rung,) = ladder.rungs
            endpoints = [{"url": each.url, "in_flight": each.in_flight} for each in rung.endpoints]
            own = {"name": rung.name, "in_flight": rung.in_flight, "demand": ladder.demand(rung, self.fleet.now)}
            view[name] = {"waiting": 0, "rungs": [own | {"endpoints": endpoints}], "tenants": list[Json]()}
        for key in self.settings.keys:
            tenant = {"name": key.name, "in_flight": held[key.name], "waiting": 0, "longest_wait_seconds": 0}
            cast(list[Json], view[_ladder_of(key)]["tenants"]).append(tenant)
        return view

    def _count(self, key: Key) -> None:
        attempts = [AttemptRecord("gpu", 1000, 200, False, cost=0.001)]
        self.counters.count(
            Record("", _ladder_of(key), key.name, Outcome.OK, 200, None, 3, rung="gpu", attempts=attempts)
        )

    def _others(self) -> list[Other[Tables]]:
        return [other for name, other in self.fleet.latest.items() if name != self.member.id]


class _Local:
    def __init__(self, router: _Router) -> None:
        self.registry, self.settings, self.phase, self.open_requests = router, router.settings, Phase.SERVING, 0

    def look(self) -> Json:
        return self.registry.view

    def take_events(self) -> list[Json]:
        return []

    def view_config(self) -> Json:
        return {"refused": None, "keys_off": []}


def _ladder_of(key: Key) -> str:
    return next(iter(key.ladders or ()))


def _settings() -> Settings:
    keys = [{"name": f"team-{n}", "key": f"key-{n}", "ladders": [f"l{n % LADDERS}"], **_LIMITS} for n in range(KEYS)]
    rung = {"name": "gpu", "max_concurrency": 128, "price": {"per_million_answer_tokens": 5}, "max_spend_per_hour": 999}
    ladders = {
        f"l{n}": {"rungs": [rung | {"url": [f"http://gpu-{at}.invalid" for at in range(n, SERVERS, LADDERS)]}]}
        for n in range(LADDERS)
    }
    return Settings.model_validate({"version": 1, "keys": keys, "ladders": ladders})


async def sharing(store: Store) -> list[Finding]:
    fleet, url = _Fleet(_settings(), Journal(lambda lines: None), {}), f"redis://127.0.0.1:{store.port}"
    gc.disable()  # a collection would walk all fifty routers
    routers = [_Router(fleet, url, number) for number in range(ROUTERS)]
    for step, charge in ((60, _Router.charge_earlier_minute), (1, _Router.charge_earlier_second)):
        for _ in range(60):
            fleet.now += step
            for router in routers:
                charge(router)
    asking, valkey, cpu, before = RedisConnection(url), psutil.Process(store.process.pid), 0.0, (0.0, 0.0, 0.0)

    async def load() -> tuple[float, float, float]:
        lines = (await asking.call("INFO")).decode().split()
        info = {name: value for name, _, value in (line.partition(":") for line in lines)}
        return sum(valkey.cpu_times()[:2]), int(info["total_net_output_bytes"]), int(info["used_memory"])

    with patch.object(peers, "SILENCE_SECONDS", 600):  # a virtual second takes longer than a real one
        for turn in range(_WARM_EXCHANGES + _MEASURED_EXCHANGES):
            fleet.now += _INTERVAL
            if turn == _WARM_EXCHANGES:
                cpu, before = 0, await load()
            for number, router in reversed([*enumerate(routers)]):
                router.serve_interval()
                started = time.thread_time()
                await router.member.exchange_now()
                cpu += 0 if number else time.thread_time() - started
                if not turn:  # so that their whole reports are spread, as they are for routers that start apart
                    router.member.slot = number * SLOTS // ROUTERS
    after = await load()
    await asyncio.gather(asking.close(), *(router.carrier.close() for router in routers))
    fleet.journal.close()
    gc.enable()
    assert len(routers[0].member.peers.live) == ROUTERS - 1
    seconds = _MEASURED_EXCHANGES * _INTERVAL
    own, stores, sent = (amount / seconds for amount in (cpu, after[0] - before[0], after[1] - before[1]))
    case = f"{ROUTERS} routers, {SERVERS} servers, {KEYS:,} keys, {ROUTERS * RATE:,} requests a second"
    measured = f"{own:.1%}; the store: {stores:.0%} of a core, {sent / 1e6:.0f} MB/s out, {after[2] / 1e6:.0f} MB"
    return [Finding(case, "sharing costs a router under 5% of a core", measured, own < 0.05)]
