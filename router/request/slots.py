"""Find one request its next slot, and remember where it has already failed."""

from fallback_ladder.router.core.need import Reason
from fallback_ladder.router.core.selector import Placement, Tried, place, without_the_full
from fallback_ladder.router.http.client import Client
from fallback_ladder.router.live.registry import LiveLadder, Registry
from fallback_ladder.router.request.attempt import Attempt
from fallback_ladder.router.request.body import Ask
from fallback_ladder.router.request.fallbacks import LASTING
from fallback_ladder.router.request.queue import wait_in_line
from fallback_ladder.router.request.record import Record
from fallback_ladder.rungs.transport.failure import Failure, Kind

MAX_FAILURES_PER_RUNG = 3  # so that a request which crashes servers cannot visit a whole fleet


class Seeker:
    def __init__(self, registry: Registry, lane: LiveLadder, ask: Ask, client: Client, record: Record) -> None:
        self.ask = ask  # as the next server is to get it
        self.attempt: Attempt | None = None  # holds a slot
        self.placement = Placement()
        self._registry, self._lane, self._client, self._record = registry, lane, client, record
        self._clock = registry.clock
        self._tried: Tried = {}
        self._failures: dict[str, int] = {}
        self._reached: set[str] = set()
        self._waiting_since: float | None = None

    def seek(self) -> Attempt | None:
        if self.attempt is None:
            now = self._clock.now()
            if self._lane.line:
                self._lane.line.serve(now)  # those who wait come first
            self._take(self._place(self._tried, now))
        return self.attempt

    async def wait(self, budget: float) -> Attempt | None:
        """Wait for a rung that is only full, if that is likely to pay. `budget` covers all of the request's waits."""
        now, line = self._clock.now(), self._lane.line
        since = self._waiting_since = now if self._waiting_since is None else self._waiting_since
        if now - since < budget:
            self._tried = without_the_full(self._tried)
        if not self.seek() and line.is_worth_joining(self.ask.need, self.placement, now - since, budget, now):
            try:
                await wait_in_line(line, self._client, self.ask.need, self._tried, since, since + budget, self._take)
            finally:
                self._record.waited += self._clock.now() - now
        return self.attempt

    def release(self, attempt: Attempt) -> None:
        attempt.close()
        if self.attempt is attempt:
            self.attempt = None
        if self._lane.line:
            self._lane.line.serve(self._clock.now())

    def rule_out(self, attempt: Attempt, failure: Failure, reason: Reason) -> None:
        endpoint, rung = attempt.endpoint, attempt.rung
        if attempt.flight.answering and self.ask.need.stream:
            self._failures.clear()
            if endpoint.is_balanced:
                return  # the next connection may reach another server
        self._tried[endpoint] = (reason, endpoint.health.falls)
        if reason in (Reason.FAILED, Reason.TIMEOUT) and failure.kind is not Kind.REFUSED:
            self._failures[rung.name] = self._failures.get(rung.name, 0) + 1
        if reason is Reason.REJECTED or self._failures.get(rung.name, 0) >= MAX_FAILURES_PER_RUNG:
            self._tried.update({other: (reason, other.health.falls) for other in rung.endpoints})

    def continue_as(self, ask: Ask) -> None:
        self.ask, self._waiting_since = ask, None

    def move(self, attempt: Attempt, now: float) -> None:
        """Take the request out of a server's queue, if another has room for it."""
        endpoint = attempt.endpoint
        placement = self._place({**self._tried, endpoint: (Reason.FULL, endpoint.health.falls)}, now)
        if placement.endpoint and attempt.interrupt(Failure(Kind.MOVED, "it queued for too long")):
            self._take(placement)

    def _place(self, tried: Tried, now: float) -> Placement:
        waited = 0.0 if self._waiting_since is None else now - self._waiting_since
        return place(self._lane.ladder, self.ask.need, tried, now, waited)

    def _take(self, placement: Placement) -> None:
        self.placement, self._record.reasons = placement, placement.reasons
        if placement.rung and placement.endpoint:
            self.attempt = Attempt(placement.rung, self._registry.probers[placement.endpoint], self.ask, self._client)
        self._count_demand(placement)

    def _count_demand(self, placement: Placement) -> None:
        now = self._clock.now()
        for rung in self._lane.ladder.rungs:
            if rung.name not in self._reached and placement.reasons.get(rung.name) not in LASTING:
                self._reached.add(rung.name)
                rung.reached(now)
            if rung is placement.rung:
                break
