"""Everything that the ladder file brings to life in one replica: probers, discovery, caches and lines."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from fallback_ladder.router.core.endpoint import Endpoint
from fallback_ladder.router.core.health import State
from fallback_ladder.router.core.ladder import Ladders, LadderState
from fallback_ladder.router.core.queue import WaitQueue
from fallback_ladder.router.http.auth import Keyring
from fallback_ladder.router.http.client import Client
from fallback_ladder.router.live.drains import Drain, apply_drains
from fallback_ladder.router.live.local_models import LocalServers, spec_of
from fallback_ladder.router.live.prober import Prober, ProberContext
from fallback_ladder.router.request.record import Record
from fallback_ladder.router.request.terms import Catalogue
from fallback_ladder.rungs.cache.cache import Cache
from fallback_ladder.rungs.config import LocalRung, ServerRung, Settings
from fallback_ladder.rungs.config.discover import Discover
from fallback_ladder.rungs.discovery import Found, Member, follow
from fallback_ladder.rungs.transport.upstream import Upstream


@dataclass(eq=False)
class LiveLadder:
    """One ladder, live."""

    ladder: LadderState
    line: WaitQueue
    cache: Cache | None = None
    cache_task: asyncio.Task[None] | None = None


class Registry:
    def __init__(self, context: ProberContext, is_vetted: bool) -> None:
        self.clock, self.scrub = context.clock, context.scrub
        self.ladders = Ladders()
        self.lanes: dict[str, LiveLadder] = {}
        self.probers: dict[Endpoint, Prober] = {}
        self.open_requests: dict[Client, Record] = {}
        self.has_started = False
        self._context, self._is_vetted = context, is_vetted
        self._local: LocalServers = {}
        self._drains: Sequence[Drain] = ()
        self._found: dict[str, Found] = {}
        self._followers: dict[str, asyncio.Task[None]] = {}
        self._all_found = asyncio.Event()
        self._ending: set[asyncio.Task[None]] = set()

    async def start(self, settings: Settings, local: LocalServers) -> None:
        """Returns after the first round of probes."""
        self._local = local
        self.configure(settings)
        if self._followers:
            await self._all_found.wait()
        for prober in list(self.probers.values()):
            await prober.probed.wait()
        self.has_started = True
        self._context.on_change()

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        self.scrub.learn(settings.secrets())
        self.keyring, self.catalogue = Keyring(settings, self._is_vetted), Catalogue(settings)
        self._follow([rung.discover for rung in settings.all_rungs() if isinstance(rung, ServerRung) and rung.discover])
        self._rebuild()

    def use_local(self, servers: LocalServers) -> None:
        if servers != self._local:
            self._local = servers
            self._rebuild()

    def use_drains(self, drains: Sequence[Drain]) -> None:
        if drains != self._drains:
            self._drains = drains
            self._rebuild()

    def found(self, rung: ServerRung | LocalRung) -> Found:
        """The rung's servers, however they are known."""
        if isinstance(rung, LocalRung):
            local = self._local.get(spec_of(rung))
            return Found((Member(local.url),), explanation=local.problem) if local else Found()
        if rung.discover:
            return self._found.get(_key(rung.discover), Found())
        return Found(tuple(Member(url) for url in rung.url))

    async def close(self) -> None:
        self._follow([])
        for prober in self.probers.values():
            self._end(*prober.stop())
        for lane in self.lanes.values():
            self._close_cache(lane)
        await asyncio.gather(*self._ending, return_exceptions=True)

    def _rebuild(self) -> None:
        self.ladders.configure(self.settings, lambda rung: [member.url for member in self.found(rung).members])
        for ladder in self.ladders.by_name.values():
            apply_drains(ladder, self._drains, self.found)
        self._rebuild_probers()
        self._rebuild_lanes()
        self._context.on_change()

    def _rebuild_probers(self) -> None:
        earlier, self.probers = self.probers, {}
        neighbours: dict[str, list[Prober]] = {}
        for _, rung, endpoint in self.ladders.endpoints():
            server = self._server(rung.config, endpoint.url)
            if endpoint in earlier:
                prober = earlier.pop(endpoint)
                prober.use(server)
            else:
                prober = Prober(endpoint, server, self._context, is_first_round=not self.has_started)
            prober.neighbours = neighbours.setdefault(endpoint.url, [])
            prober.neighbours.append(prober)
            self.probers[endpoint] = prober
        for prober in earlier.values():
            self._end(*prober.stop())

    def _server(self, rung: ServerRung | LocalRung, url: str) -> Upstream:
        if isinstance(rung, ServerRung):
            return Upstream.of(rung, url)
        key = self._local[spec_of(rung)].api_key
        self.scrub.learn([key])
        return Upstream(url, {"authorization": f"Bearer {key}"}, engine="llamacpp")

    def _rebuild_lanes(self) -> None:
        earlier, self.lanes = self.lanes, {}
        for name, ladder in self.ladders.by_name.items():
            lane = self.lanes[name] = earlier.pop(name) if name in earlier else LiveLadder(ladder, WaitQueue(ladder))
            if lane.cache and ladder.cache and lane.cache.is_same_store(ladder.cache):
                lane.cache.config = ladder.cache
                continue
            self._close_cache(lane)
            if ladder.cache:
                lane.cache = Cache(ladder.cache, name)
                lane.cache_task = asyncio.create_task(lane.cache.run())
        for lane in earlier.values():
            self._close_cache(lane)

    def _close_cache(self, lane: LiveLadder) -> None:
        if lane.cache and lane.cache_task:
            lane.cache_task.cancel()
            self._end(lane.cache_task, asyncio.create_task(lane.cache.close()))
        lane.cache = lane.cache_task = None

    def _follow(self, configs: list[Discover]) -> None:
        wanted = {_key(config): config for config in configs}
        for key in self._followers.keys() - wanted.keys():
            self._followers[key].cancel()
            self._end(self._followers.pop(key))
            self._found.pop(key, None)
        for key in wanted.keys() - self._followers.keys():
            self._followers[key] = asyncio.create_task(follow(wanted[key], partial(self._publish, key)))

    def _publish(self, key: str, found: Found) -> None:
        serving = [rung for lane in self.lanes.values() for rung in lane.ladder.rungs if rung.state is State.UP]
        self._found[key] = found
        self._rebuild()
        for rung in serving:
            if rung.state is not State.UP:  # pods that leave fail no probe, but it is a fall all the same
                rung.damper.fell(self.clock.now())
        if len(self._found) == len(self._followers):
            self._all_found.set()

    def _end(self, *tasks: asyncio.Task[None]) -> None:
        for task in tasks:
            self._ending.add(task)
            task.add_done_callback(self._ending.discard)


def _key(config: Discover) -> str:
    return config.model_dump_json()
