"""One copy of the router in virtual time: its own view of the ladder, its queue and its probers."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from fallback_ladder.loadtests.replay.prober import Prober
from fallback_ladder.loadtests.replay.world import Clock, VirtualServer
from fallback_ladder.router.core import pooling, priority
from fallback_ladder.router.core.capacity import Flight
from fallback_ladder.router.core.endpoint import Endpoint
from fallback_ladder.router.core.ladder import Ladders
from fallback_ladder.router.core.queue import WaitQueue
from fallback_ladder.rungs.config import Settings
from fallback_ladder.rungs.transport.failure import Kind

RECHECK_SECONDS = 0.25  # for a request that could move or is in the queue
_REVIEW_SECONDS = 0.1


class OpenAttempt(Protocol):
    flight: Flight

    def give_up(self, kind: Kind) -> None: ...


class Replica:
    def __init__(self, settings: Settings, servers: Mapping[str, Sequence[VirtualServer]], clock: Clock) -> None:
        self.clock, self.ladders = clock, Ladders()
        self.ladders.configure(settings)
        (self.ladder,) = self.ladders.by_name.values()
        self.queue = WaitQueue(self.ladder)
        self.attempts: dict[Endpoint, dict[OpenAttempt, None]] = {one: {} for *_, one in self.ladders.endpoints()}
        self._is_queue_watched = self._is_reviewing = False
        self._held: dict[str, int] = {}  # this and the next are its latest report
        self._tenant_counts = pooling.TenantCounts()
        self.probers = {
            endpoint: Prober(endpoint, server, clock, self._judged)
            for rung in self.ladder.rungs
            for endpoint, server in zip(rung.endpoints, servers[rung.name], strict=True)
        }

    def exchange(self, replicas: Sequence["Replica"]) -> None:
        """Report, and take in the others' latest reports, as a live replica does through the board."""
        ladders, now = self.ladders, self.clock.now
        self._held = {url: len(capacity.flights) for url, capacity in ladders.capacities.items()}
        self._tenant_counts = pooling.counts_of(ladders, now)
        others = [other for other in replicas if other is not self]
        ladders.share.rank, ladders.share.replicas = replicas.index(self), len(replicas)
        for url, capacity in ladders.capacities.items():
            capacity.elsewhere = sum(other._held.get(url, 0) for other in others)
        pooling.use_counts(ladders, [other._tenant_counts for other in others], now)

    def serve_queue(self) -> None:
        self.queue.serve(self.clock.now)

    def watch_queue(self) -> None:
        """Look at the queue now and then for as long as anyone waits, as the live router's tick does."""
        if self.queue and not self._is_queue_watched:
            self._is_queue_watched = True
            self.clock.after(RECHECK_SECONDS, self._recheck_queue)

    def watch_servers(self) -> None:
        """Likewise for as long as any request might have to give way."""
        capacities = self.ladders.capacities.values()
        if not self._is_reviewing and any(capacity.low or capacity.waiting_weight for capacity in capacities):
            self._is_reviewing = True
            self.clock.after(_REVIEW_SECONDS, self._review)

    def _recheck_queue(self) -> None:
        self._is_queue_watched = False
        self.serve_queue()
        self.watch_queue()

    def _review(self) -> None:
        self._is_reviewing = False
        priority.review(self.ladders, self.clock.now)
        self.watch_servers()

    def _judged(self, prober: Prober, hung: bool) -> None:
        attempts = self.attempts[prober.endpoint]
        if hung:
            for attempt in list(attempts):
                attempt.give_up(Kind.TIMEOUT)
        elif prober.server.engine.speed and any(attempt.flight.answering for attempt in attempts):
            prober.endpoint.capacity.alive(self.clock.now)  # its streams' tokens are not replayed one by one
