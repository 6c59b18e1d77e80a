"""What one request does next, from its arrival to its end. The live router and replay both drive this."""

from collections import Counter
from collections.abc import Mapping
from enum import Enum, auto
from itertools import takewhile
from typing import NamedTuple, Protocol

from msgspec import Struct, field
from msgspec.structs import replace

from fallback_ladder.router.core import priority, probes
from fallback_ladder.router.core.endpoint import Endpoint
from fallback_ladder.router.core.health import State
from fallback_ladder.router.core.ladder import LadderState, RungState
from fallback_ladder.router.core.lease import Lease
from fallback_ladder.router.core.need import LASTING, Need, Origin, Reason
from fallback_ladder.router.core.queue import Waiter, WaitQueue
from fallback_ladder.router.core.retries import Failures, resume_obstacle
from fallback_ladder.router.core.selector import (
    Placement,
    Tried,
    closed_to,
    could_take,
    is_too_long,
    place,
    without_the_full,
)
from fallback_ladder.router.core.server import Flight
from fallback_ladder.rungs.transport.failure import Failure, Kind

_OVER_BUDGET = Reason.OVER_BUDGET  # looking up a member of an enum is slow


class Recall(NamedTuple):
    """Look for a stored answer, and tell the walk what was `recalled`."""

    rung: str
    is_in_place: bool  # a model rung below may yet take the request


class End(Enum):
    STATIC = auto()
    REFUSED = auto()
    OVER_LIMIT = auto()  # neither a stored nor a static answer is for a key that is over its limit
    BROKEN = auto()  # the client has part of a stream that cannot go on


class Rest(NamedTuple):
    """What remains to be asked for, when the client has part of a stream."""

    prompt_tokens: int = 0
    max_tokens: int | None = None
    continues: bool = False  # from its text; otherwise it starts again, on any model
    obstacle: str | None = None  # why it cannot go on at all


class Driver(Protocol):
    """Does a walk's I/O. None of these may call the walk back before it returns."""

    def wake(self) -> None:
        """The wait is over, so `next` is due."""

    def interrupt(self, failure: Failure) -> bool:
        """Make the running attempt fail in this way. False if it cannot be stopped just now."""

    def rest_if_stopped(self) -> Rest | None:
        """None if the client has had nothing, so that the request could simply start again."""


class Walk(Struct, eq=False):
    """Call `next`, do what it says and report how that went, until the client is answered. Then call `close`.

    - A `Lease` is the best slot that there is: make an attempt there, which is `answered` or `failed`.
    - With no slot to be had it gives a `Recall` of the cache and of `similar`, then a `Waiter`, then an `End`. A stored
      rung that stands above a model rung is also tried in its place, on the way down.
    - A slot is taken in the same step as it is found, so no other request can get it.
    - An estimated length only steers. Before a request is refused as too long, the servers judge it for themselves.
    """

    ladder: LadderState
    _queue: WaitQueue
    need: Need
    max_wait: float
    _driver: Driver | None
    placement: Placement = field(default_factory=Placement)  # the latest
    lease: Lease | None = None  # of the attempt that is running
    waiter: Waiter | None = None
    obstacle: str | None = None  # to going on with a broken stream
    _point: float | None = None  # in a rollout
    _next_lease: Lease | None = None
    _failures: Failures = field(default_factory=Failures)
    _resumptions: int = 0
    _origin: Origin | None = None  # of the answer's first words
    _reached: set[str] = field(default_factory=set)
    _passed: dict[str, Reason] = field(default_factory=dict)  # why stored and static rungs were passed
    _answered_in_place: str | None = None  # by this rung, so the rungs below it were not passed
    _last_resorts: list[str] | None = None  # once no slot is to be had: the stored rungs still to try
    _waiting_since: float | None = None
    _turns: int = 0
    _has_waited: bool = False
    _has_fallen_short: bool = False

    @property
    def reasons(self) -> Mapping[str, Reason]:
        """Why each rung above the one that answers was passed."""
        placement = self.placement
        if not (self._passed or self._answered_in_place):
            return placement.reasons
        reasons, answering = placement.reasons | self._passed, placement.rung and placement.rung.name
        above = takewhile(lambda name: name != (answering or self._answered_in_place), self.ladder.names)
        return {name: reasons[name] for name in above if name in reasons}

    def next(self, now: float) -> Lease | Waiter | Recall | End:
        if self.obstacle:
            return End.BROKEN
        if self._last_resorts is None and (step := self._seek(now)):
            return step
        if not (self._next_lease or self.placement.is_over_limit):
            if self._last_resorts:
                return Recall(self._last_resorts.pop(0), is_in_place=False)
            if not self._has_waited and (waiter := self._wait(now)):
                return waiter
        if lease := self._next_lease:
            self.lease, self._next_lease, self._last_resorts, self._has_waited = lease, None, None, False
            return lease
        return self._end(now)

    def recalled(self, step: Recall, why_not: Reason | None, now: float) -> None:
        if why_not:
            self._passed[step.rung] = why_not
            return
        self._passed.pop(step.rung, None)
        self._count_without_a_slot(now)
        self._go_without(now)
        if step.is_in_place and step.rung in self.ladder.names:
            above, found = self.ladder.above(step.rung), self.placement if self._next_lease else self._look(now)
            below = {rung.name: Reason.SKIPPED for rung in self.ladder.rungs if rung.name not in above}
            full = [(rung, endpoint) for rung, endpoint in found.full if rung.name in above]
            self._give_back(now)
            self._follow(Placement(reasons=found.reasons | below, full=full), now)
            self._answered_in_place = step.rung

    def answered(self, now: float) -> None:
        assert self.lease
        self.lease.answered(now)
        self._release(now)

    def failed(self, failure: Failure, rest: Rest | None, now: float) -> None:
        """`rest` is given if the client got new output from the attempt."""
        lease = self.lease
        assert lease
        probes.blame(lease.endpoint, failure, lease.flight.started, now)
        if failure.kind is Kind.YIELDED:  # which is no failure, and counts toward no limit on attempts
            self.need, self._waiting_since = replace(self.need, yields=self.need.yields + 1), None
        else:
            self._failures.add(lease.rung, lease.endpoint, failure.kind, has_advanced=rest is not None)
        if rest:
            self.obstacle = resume_obstacle(self.ladder.policy, self._resumptions) or rest.obstacle
            self.need = self._resumed(lease, rest)
            self._origin = self._origin or (lease.origin if rest.continues else None)
            self._resumptions, self._waiting_since, self._turns = self._resumptions + 1, None, 0
            self._give_back(now)  # a slot that it was moving to was chosen for a request with no text
        self._release(now)

    def tick(self, now: float) -> None:
        """Stop an attempt that is overdue, or take it out of a server's own queue if another endpoint has room."""
        if (lease := self.lease) is None:
            return
        if now >= lease.due:
            self.stop(lease.flight, Failure(Kind.TIMEOUT, lease.lateness(now)))
        elif lease.has_queued_too_long(now):
            health = lease.endpoint.health
            placement = self._place({**self._failures.tried, health: (Reason.FULL, health.falls)}, now)
            if placement.endpoint and self.stop(lease.flight, Failure(Kind.MOVED, priority.QUEUED_TOO_LONG)):
                self._follow(placement, now)

    def reload(self, ladder: LadderState, need: Need, max_wait: float, now: float) -> None:
        """From now on it follows a new file. It keeps its place in line, and a running attempt is left as it is."""
        if waiter := self.waiter:
            self._queue.leave(waiter)
        if self._driver is None:
            return
        if self.need.is_admitted:
            self.need.claim.tenant.open.end()
            need.claim.tenant.open.begin()
        need = self._as_offered(ladder, need) if ladder.rollout.percents else need
        earlier, self.need, self.max_wait = self.need, need, max_wait
        renamed = ladder.now_called if ladder is not self.ladder else frozenset
        self.ladder, self._reached = ladder, set(renamed(frozenset(self._reached)))
        self._give_back(now)
        if waiter:
            if waiter.need is not earlier:  # it waits its turn, for some of the rungs
                allowed = frozenset(filter(need.allows, renamed(waiter.need.allowed or frozenset()) or ladder.names))
                need = replace(need, allowed=allowed, waits_for_outages=False, yields=0)
            waiter.ladder, waiter.need = ladder, need
            self._queue.join(waiter)
        else:
            self._last_resorts, self._has_waited = None, False

    def withdraw(self, now: float) -> None:
        """Give up its place in line, and any slot that it has yet to use."""
        self._give_back(now)
        if self.waiter and self._driver:
            self._queue.leave(self.waiter)
            self.waiter = None
            self._driver.wake()

    def close(self, now: float) -> None:
        """The request has ended, in whatever way."""
        if self._next_lease or self.waiter:
            self.withdraw(now)
        if self.need.is_admitted:
            self.need.claim.tenant.open.end()
        self._driver = None  # it refers to the walk, and both would be left to the garbage collector
        if self.lease:
            self._release(now)
        else:
            self._queue.serve(now)

    def can_yield(self, flight: Flight, now: float) -> bool:
        return self._could_go_on(flight, None, now)

    def move(self, flight: Flight, failure: Failure, now: float) -> None:
        if lease := self.lease:
            own = {one.health: (Reason.TIMEOUT, one.health.falls) for one in (lease.endpoint, *lease.server.endpoints)}
            if self._could_go_on(flight, self._failures.tried | own, now):
                self.stop(flight, failure)

    def stop(self, flight: Flight, failure: Failure) -> bool:
        return bool(self.lease and self.lease.flight is flight and self._driver and self._driver.interrupt(failure))

    def _could_go_on(self, flight: Flight, elsewhere: Tried | None, now: float) -> bool:
        """If its attempt were stopped now. `elsewhere` rules out its present server, to which it could else return."""
        lease = self.lease
        if not (lease and lease.flight is flight and self._driver) or lease.is_finished:
            return False
        if (rest := self._driver.rest_if_stopped()) is None:
            return elsewhere is None or could_take(self.ladder, self.need, elsewhere, now)
        if rest.obstacle or resume_obstacle(self.ladder.policy, self._resumptions):
            return False
        return could_take(self.ladder, self._resumed(lease, rest), elsewhere or self._failures.tried, now)

    def _as_offered(self, ladder: LadderState, need: Need) -> Need:
        if self._point is None:
            self._point = ladder.rollout.point_of(need)
        return ladder.rollout.narrow(need, self._point)

    def _seek(self, now: float) -> Waiter | Recall | None:
        """Take the best slot, unless something comes before that."""
        if self._point is None and self.ladder.rollout.percents:
            self.need = self._as_offered(self.ladder, self.need)
        placement = self.placement if self._next_lease else self._look(now)
        is_blocked = not self._next_lease and (placement.full or placement.is_over_limit)
        if is_blocked and (waiter := self._wait_for_turn(placement, now)):
            return waiter
        if self.ladder.stored_above_a_model and not (self.need.is_resumed or placement.is_over_limit):
            for stored in self.ladder.stored_above_a_model:
                is_above = placement.rung and placement.rung.name in self.ladder.above(stored.name)
                if not is_above and stored.name not in self._passed:
                    return Recall(stored.name, is_in_place=True)
        if not self._next_lease:
            self._follow(placement, now)
        if not self._next_lease:
            self._last_resorts = [] if self.need.is_resumed else [stored.name for stored in self.ladder.stored]
        return None

    def _wait_for_turn(self, placement: Placement, now: float) -> Waiter | None:
        """Join the queue before trying anything lower. There are two reasons to:

        - Its key is at its limit.
        - A rung is full of requests that it goes before. It then waits for the next slot there, for no longer than it
          might have waited in the server's own queue. If every rung is still full, it waits as long again for any.
        """
        since = now if self._waiting_since is None else self._waiting_since
        need, left, names = self.need, self.max_wait - (now - since), self.ladder.names
        if placement.is_over_limit:
            return self._join(need, placement, since, 0, left, now)
        while self._turns < (1 if placement.endpoint else 2) and (rung := self._worth_a_turn(placement, now)):
            self._turns += 1
            down_to = frozenset(filter(need.allows, names[: names.index(rung.name) + 1]))
            own = replace(
                need, allowed=down_to if self._turns == 1 else need.allowed, waits_for_outages=False, yields=0
            )
            seconds = min(left, rung.endpoints[0].timings.max_queue_seconds)
            if waiter := self._join(own, place(self.ladder, own, self._failures.tried, now), since, 0, seconds, now):
                return waiter
        return None

    def _worth_a_turn(self, placement: Placement, now: float) -> RungState | None:
        """The best full rung that holds more requests that this one goes before than its tenant has waiting."""
        outranked, waiting = Counter[RungState](), self._queue.waiting_of(self.ladder, self.need.claim)
        for rung, endpoint in placement.full:
            if rung is not placement.rung and not endpoint.server.is_closed(now):
                outranked[rung] += priority.outranked(endpoint, self.need, now)
        return next((rung for rung, count in outranked.items() if count > waiting), None)

    def _wait(self, now: float) -> Waiter | None:
        """Wait for a rung that is only full, if that is likely to pay.

        `max_wait` covers all of a new request's waits. A broken stream gets `resume_wait_seconds` after each break.
        A request that yielded waits for as long as a rung that could take it is only full.
        """
        need, budget, failures, self._has_waited = self.need, self.max_wait, self._failures, True
        if need.is_resumed:
            budget = max(self.ladder.policy.resume_wait_seconds, budget if need.waits_for_outages else 0)
        since = self._waiting_since = now if self._waiting_since is None else self._waiting_since
        if now - since < budget or need.yields:
            failures.tried = without_the_full(failures.tried)
        if need.waits_for_outages:  # so that those which are down may be tried again when they return
            failures.tried = {health: why for health, why in failures.tried.items() if health.state is not State.DOWN}
        self._follow(placement := self._look(now), now)
        if placement.endpoint or not (waiter := self._join(self.need, placement, since, now - since, budget, now)):
            return None
        waiter.verdict_due = now + self.ladder.policy.probe_interval_seconds + self.ladder.policy.probe_timeout_seconds
        return waiter

    def _join(
        self, need: Need, placement: Placement, since: float, waited: float, budget: float, now: float
    ) -> Waiter | None:
        if self._queue.is_worth_joining(self.ladder, need, placement, waited, budget, now):
            until, self._waiting_since = now + budget - waited, since
            self.waiter = Waiter(self.ladder, need, self._failures.tried, since, until, self._end_wait)
            self._queue.join(self.waiter)
            self._note_full([endpoint for _, endpoint in placement.full], now)
        return self.waiter

    def _end_wait(self, placement: Placement, now: float) -> None:
        assert self._driver
        self.waiter = None
        self._follow(placement, now)
        self._driver.wake()

    def _follow(self, placement: Placement, now: float) -> None:
        """Take its slot, if it has one. The request counts once toward the demand on each rung down to that one."""
        self.placement, need, is_spilled = placement, self.need, False
        for rung in self.ladder.rungs:
            reason = placement.reasons.get(rung.name)
            if rung.name not in self._reached and reason not in LASTING:
                self._reached.add(rung.name)
                rung.reached(now, is_spilled)
                if reason is _OVER_BUDGET:
                    rung.turn_away(need, now)
            if rung is placement.rung:
                break
            is_spilled = is_spilled or reason is Reason.FULL
        if placement.full and (passed := [one for rung, one in placement.full if rung is not placement.rung]):
            self._note_full(passed, now)
        if placement.rung and placement.endpoint:
            if placement.full:
                self._go_without(now)
            if not need.is_admitted:
                need.claim.tenant.open.begin()
                need.claim.tenant.count_request(now)
                self.need = replace(need, is_admitted=True)
            self._next_lease = Lease(placement.rung, placement.endpoint, self.need, self, placement.displaces, now)

    def _note_full(self, endpoints: list[Endpoint], now: float) -> None:
        priority.note_wanted(self.need.claim, endpoints, now)
        if endpoints and not self._has_fallen_short:
            self._has_fallen_short = True
            priority.note_shortfall(self.need.claim, endpoints, now)

    def _end(self, now: float) -> End:
        tenant = self.need.claim.tenant
        self._go_without(now)
        if self.placement.is_over_limit:
            tenant.turn_away(sum(tenant.estimate.of(self.need)), now)
            return End.OVER_LIMIT
        if self.need.is_resumed:
            return End.BROKEN
        if (static := self.ladder.static) and not is_too_long(self.placement.reasons):
            starts_again = Reason.UNSUPPORTED if self.need.prefilled else None
            if not (excluded := closed_to(self.need, static, self.ladder) or starts_again):
                self._count_without_a_slot(now)
                return End.STATIC
            self._passed[static.name] = excluded
        return End.REFUSED

    def _go_without(self, now: float) -> None:
        passed = [one for rung, one in self.placement.full if rung is not self.placement.rung]
        priority.note_passed(self.need.claim, passed, now)

    def _count_without_a_slot(self, now: float) -> None:
        if not self.need.is_admitted:
            self.need.claim.tenant.count_request(now)

    def _resumed(self, lease: Lease, rest: Rest) -> Need:
        origin = self._origin or (lease.origin if rest.continues else None)
        return replace(
            self.need,
            prompt_tokens=rest.prompt_tokens,
            max_tokens=rest.max_tokens,
            continuing=rest.continues,
            restarting=not rest.continues,
            same_as=origin if self.ladder.policy.resume == "same_model" else None,
        )

    def _release(self, now: float) -> None:
        lease, self.lease = self.lease, None
        assert lease
        lease.release(now)
        self._queue.serve(now)

    def _give_back(self, now: float) -> None:
        if unused := self._next_lease:
            self._next_lease = None
            unused.release(now)

    def _look(self, now: float) -> Placement:
        placement = self._place(self._failures.tried, now)
        if not placement.endpoint and not self.need.doubts_length and Reason.TOO_LONG in placement.reasons.values():
            self.need = replace(self.need, doubts_length=True)
            placement = self._place(self._failures.tried, now)
        if placement.endpoint and self._queue.serve(now):  # those who wait come first
            placement = self._place(self._failures.tried, now)
        return placement

    def _place(self, tried: Tried, now: float) -> Placement:
        waited = 0.0 if self._waiting_since is None else now - self._waiting_since
        return place(self.ladder, self.need, tried, now, waited)
