"""One copy of the router in virtual time: its own view of the ladder, its queue and its probers."""

from collections.abc import Mapping, Sequence

from fallback_ladder.loadtests.replay.prober import Prober
from fallback_ladder.loadtests.replay.world import Clock, VirtualServer
from fallback_ladder.router.clock import TICK_SECONDS
from fallback_ladder.router.core.ladders import Ladders
from fallback_ladder.router.core.pooling import Events, Figures, Pooling
from fallback_ladder.router.core.quota import Other
from fallback_ladder.rungs.config import Settings
from fallback_ladder.rungs.engines.facts import Description
from fallback_ladder.rungs.engines.vllm import Vllm


class Replica:
    def __init__(self, settings: Settings, servers: Mapping[str, Sequence[VirtualServer]], clock: Clock) -> None:
        self.clock, self.ladders = clock, Ladders()
        self.ladders.configure(settings)
        (self.ladder,) = self.ladders.by_name.values()
        self.probers = {}
        self._is_reviewing = False
        self._pooling = Pooling(self.ladders)
        self._latest: Other[Figures] | None = None
        self._unread: list[Events] = []
        for rung in self.ladder.rungs:
            for endpoint, simulated in zip(rung.endpoints, servers[rung.name], strict=True):
                stand_in = simulated.stand_in
                vllm = Description("vllm", stand_in.model, Vllm.traits, stand_in.profile.context_tokens)
                endpoint.description = Description("openai", stand_in.model) if stand_in.is_opaque else vllm
                self.probers[endpoint] = Prober(endpoint, simulated, clock)
                simulated.on_change += self.probers[endpoint].note_condition, self.watch

    def exchange(self, replicas: Sequence["Replica"]) -> None:
        """Report, and take in the others' latest reports, as a live router does through its carrier."""
        figures, events, now = Figures(), Events(), self.clock.now
        self._pooling.report(figures, events, now)
        self._latest = Other(str(replicas.index(self)), figures, offset=0)
        others = [other for other in replicas if other is not self]
        for other in others:
            other._unread.append(events)
        while self._unread:
            self._pooling.hear(self._unread.pop(0))
        self._pooling.follow(self._latest, [other._latest for other in others if other._latest], now)

    def watch(self) -> None:
        """Review the ladder as often as a live replica does, for as long as that could change anything."""
        servers = self.ladders.servers.values()
        is_unsettled = any(one.low or one.waiting_weight or (one.gaps and one.flights) for one in servers)
        if not self._is_reviewing and (self.ladders.queue or is_unsettled):
            self._is_reviewing = True
            self.clock.after(TICK_SECONDS, self._review)

    def _review(self) -> None:
        self._is_reviewing = False
        self.ladders.review(self.clock.now)
        for endpoint, prober in self.probers.items():
            if endpoint.suspect:
                prober.tick()
        self.watch()
