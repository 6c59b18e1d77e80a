"""One running copy of the router: its parts, their background work, and its orderly end."""

import asyncio
import logging
import math
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field

from fallback_ladder.router.clock import TICK_SECONDS, Clock
from fallback_ladder.router.fleet.carrier import Carrier
from fallback_ladder.router.fleet.fleet import Fleet
from fallback_ladder.router.fleet.messages import Phase
from fallback_ladder.router.http.errors import Scrubber
from fallback_ladder.router.live import reload
from fallback_ladder.router.live.local_models import LocalModels, LocalServers
from fallback_ladder.router.live.prober import ProberContext
from fallback_ladder.router.live.registry import Registry
from fallback_ladder.router.live.reload import Reloader
from fallback_ladder.router.observe.changes import Changes
from fallback_ladder.router.observe.counters import Counters
from fallback_ladder.router.observe.journal import Journal, well_formed
from fallback_ladder.router.observe.tracing import tracer_from_environment
from fallback_ladder.router.observe.view import Json, view_ladders
from fallback_ladder.router.request.handler import Handler
from fallback_ladder.router.request.history import Histories
from fallback_ladder.router.request.record import Record
from fallback_ladder.rungs.config import Settings, Source
from fallback_ladder.rungs.transport.pools import Pools

_QUIET_SECONDS = 1.0  # a client's next request often follows its answer at once
_LOOK_SECONDS_EACH = 0.0002  # for each endpoint: about ten times what it takes to look at one

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Orders:
    """From `ladder serve` to its replicas on Ray."""

    local: LocalServers = field(default_factory=dict)
    source: Source | None = None  # for replicas that cannot read the file
    refused: str | None = None  # why `source` is not the file's current text
    phase: Phase = Phase.SERVING


@dataclass
class Hosting:
    """What a host gives a replica. The defaults suit one process inside someone else's ASGI server."""

    journal: Journal = field(default_factory=Journal)
    reloader: Reloader | None = None
    carrier: Carrier | None = None  # between its replicas, if the file names no store
    group: str = ""  # names those replicas, which have one /metrics
    task: Callable[["Replica"], Coroutine[None, None, None]] | None = None  # the host's own, once it has started
    orders: Orders | None = None  # if another process gives them, and owns the CPU models
    is_vetted: bool = False  # the host has checked that only loopback can reach a router with no keys
    sets_request_id: bool = False
    clock: Clock = field(default_factory=Clock)


class Replica:
    """Made inside the loop that it will run on."""

    def __init__(self, settings: Settings, hosting: Hosting) -> None:
        self.settings, self._hosting, self._journal = settings, hosting, hosting.journal
        self.phase = Phase.SERVING
        self._pools, self._counters, self._changes = Pools(), Counters(), Changes(hosting.journal)
        self._clock, self.scrub = hosting.clock, Scrubber()
        context = ProberContext(hosting.clock, self._pools, self.scrub, self._expect_changes)
        self.registry = Registry(context)
        histories = Histories(
            settings, lambda why: self._journal.note("responses_store", problem=why and self.scrub(why))
        )
        self.handler = Handler(self.registry, histories, self._record, hosting.sets_request_id)
        self.handler.tracer = tracer_from_environment()
        self.handler.configure(settings, hosting.is_vetted)
        self._next_look: asyncio.TimerHandle | None = None
        source = hosting.reloader.live if hosting.reloader else None
        self.fleet = Fleet(self, source, hosting.carrier, hosting.group, self._counters.counts, hosting.journal)
        self._models = LocalModels()
        self.orders = hosting.orders
        self._cut_at: float | None = None
        self._last_ended = -math.inf  # in real time
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """Returns once every rung has been probed."""
        self._tasks += map(asyncio.create_task, (self._sweep_forever(), self.handler.histories.run()))
        local = self.orders.local if self.orders else await asyncio.to_thread(self._models.warm_up, self.settings)
        self._counters.seed(self.settings)
        self.registry.ladders.configure(self.settings)
        await self.fleet.join()
        await self.registry.start(self.settings, local)
        await self.fleet.take_part()
        self._tasks.append(asyncio.create_task(self._reload_forever()))
        if self._hosting.task:
            self._tasks.append(asyncio.create_task(self._hosting.task(self)))

    @property
    def open_requests(self) -> int:
        return len(self.handler.open)

    def view(self) -> Json:
        """The ladders as this replica sees them."""
        return view_ladders(self.registry, self.settings.keys, self.handler.open)

    def note_unserved(self, route: str, method: str, path: str, status: int) -> None:
        self._counters.count_unserved(route)
        self._journal.note("unserved", route=route, method=method, path=path, status=status)

    def enter(self, phase: Phase) -> None:
        now, self.phase = self._clock.now(), max(self.phase, phase)
        if phase is not Phase.SERVING and not self.handler.is_draining:
            self.handler.is_draining, self._cut_at = True, now + self.settings.drain_seconds
            self._journal.note("draining", open=len(self.handler.open), seconds=self.settings.drain_seconds)
            self.fleet.sharing.meter.log()  # Ray may end the process without calling `close`
        if phase is Phase.CUTTING:
            self._cut_at = now

    async def drain(self) -> None:
        self.enter(Phase.DRAINING)
        while not self.has_drained():  # noqa: ASYNC110 (an event would cost every request)
            await asyncio.sleep(TICK_SECONDS / 2)

    def has_drained(self) -> bool:
        """It is stopping, and no request is open or likely to follow on a kept connection."""
        if self._cut_at is None or self.handler.open:
            return False
        return self._clock.real() >= self._last_ended + _QUIET_SECONDS or self._clock.now() >= self._cut_at

    async def close(self) -> None:
        if self.registry.has_started:
            self.enter(Phase.CUTTING)
            await self.drain()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self.phase = Phase.LEFT
        await self.fleet.leave()
        await self.registry.close()
        if self._next_look:
            self._next_look.cancel()
        await self._pools.close()
        await asyncio.to_thread(self._models.stop)
        if self.handler.tracer:
            await asyncio.to_thread(self.handler.tracer.close)
        self._journal.close()

    async def _sweep_forever(self) -> None:
        """Every deadline is checked here, so that no request needs a timer of its own."""
        while True:
            now = self._clock.tick()
            probers = self.registry.probers.values()
            for check in (self.handler.tick, self.registry.ladders.review, *(prober.tick for prober in probers)):
                try:
                    check(now)
                except Exception:
                    log.exception("A deadline check failed")
            if self._cut_at is not None and now >= self._cut_at:
                self.handler.cut()
            await asyncio.sleep(TICK_SECONDS)

    async def _reload_forever(self) -> None:
        while True:
            await asyncio.sleep(reload.POLL_SECONDS)
            try:
                if self._hosting.reloader:
                    await self._reload(self._hosting.reloader)
                if self.orders is None:
                    self.registry.use_local(await asyncio.to_thread(self._models.provide, self.settings))
            except Exception:
                log.exception("The ladder file could not be reloaded")

    async def _reload(self, reloader: Reloader) -> None:
        refused = reloader.refused
        if await asyncio.to_thread(reloader.check):
            self.settings = reloader.settings
            self._counters.seed(self.settings)
            self.registry.configure(self.settings)
            self.handler.configure(self.settings, self._hosting.is_vetted)
            self._journal.note("reloaded", version=reloader.live.version)
        if reloader.refused and reloader.refused != refused:
            self._journal.note("file_refused", reason=self.scrub(reloader.refused))

    def _record(self, record: Record) -> None:
        self._last_ended = record.arrived + record.seconds
        self._counters.count(record)
        self._journal.add(record)

    def _expect_changes(self) -> None:
        """Finding what changed means looking at every endpoint, so changes that come together share one look."""
        if self.registry.has_started and self._next_look is None:
            delay = _LOOK_SECONDS_EACH * len(self.registry.probers)
            self._next_look = asyncio.get_running_loop().call_later(delay, self.look)

    def look(self) -> Json:
        """Bring the alert timers up to date, and log what has changed. Returns the view that it compared."""
        if self._next_look:
            self._next_look.cancel()
            self._next_look = None
        for ladder in self.registry.ladders.by_name.values():
            ladder.check_alert(self._clock.now())
        self._changes.compare(ladders := self.view())
        return ladders

    def take_events(self) -> list[Json]:
        return self._changes.take_events()

    def view_config(self) -> Json:
        reloader = self._hosting.reloader
        if reloader is None:
            return {"file": None, "version": None, "refused": None, "keys_off": []}
        refused = (self.orders and self.orders.refused) or reloader.refused
        return {
            "file": well_formed(reloader.live.name),
            "version": reloader.live.version,
            "refused": refused and well_formed(self.scrub(refused)),
            "keys_off": [*map(well_formed, reloader.keys_off)],
        }

    def obey(self, orders: Orders) -> None:
        self.orders = orders
        self.registry.use_local(orders.local)
        if orders.source and self._hosting.reloader:
            self._hosting.reloader.offer(orders.source)
        self.enter(orders.phase)
