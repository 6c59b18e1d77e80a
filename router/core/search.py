"""One request's search for a slot, across all of its attempts. Live traffic and replay both drive this."""

from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from fallback_ladder.router.core import priority
from fallback_ladder.router.core.capacity import Flight
from fallback_ladder.router.core.endpoint import Endpoint
from fallback_ladder.router.core.health import State
from fallback_ladder.router.core.ladder import LadderState, RungState
from fallback_ladder.router.core.need import LASTING, Need, Origin, Reason
from fallback_ladder.router.core.occupancy import Occupant
from fallback_ladder.router.core.queue import Waiter, WaitQueue
from fallback_ladder.router.core.retries import MAX_RESUMPTIONS, reason_for, resume_obstacle
from fallback_ladder.router.core.selector import Placement, Tried, could_take, place, without_the_full
from fallback_ladder.rungs.transport.failure import Kind

MAX_FAILURES_PER_RUNG = 3
MAX_ATTEMPTS_PER_RUNG = 64
_COUNTED = (Reason.FAILED, Reason.TIMEOUT, Reason.UNSUPPORTED)


class Search:
    """The rules that bound a request's attempts:

    - An endpoint where it failed is not tried again, unless that has since fallen and come back. One that was only
      full may be waited for.
    - A rung is given up after a 400, after three failures with no new output in between (so that a request which
      crashes servers cannot visit a whole fleet), or after 64 attempts of any kind.
    - A `balanced` endpoint may carry on a stream that it broke, but only half as often as a stream may be resumed, so
      that lower rungs get their turn.
    - An estimated length only steers. Before a request is refused as too long, the servers judge it for themselves.
    - An attempt that yielded is no failure, and counts toward none of these.

    If the request has a claim, its driver also calls `wait_for_turn` before each `place`, `occupy` and `vacate` around
    each attempt, and `close` at the end.
    """

    def __init__(self, ladder: LadderState, queue: WaitQueue, need: Need) -> None:
        self.need = need
        self.placement = Placement()  # the latest
        self.resumptions = 0
        self._ladder, self._queue = ladder, queue
        self._tried: Tried = {}
        self._failures: dict[str, int] = {}
        self._attempts: dict[str, int] = {}
        self._reached: set[str] = set()
        self._origin: Origin | None = None  # of the answer's first words
        self._waiting_since: float | None = None
        self._turns, self._has_fallen_short = 0, False
        self._occupied: dict[Flight, tuple[RungState, Endpoint, Occupant]] = {}

    def place(self, now: float) -> Placement:
        """The caller must take the slot at once, if there is one."""
        placement = self._look(now)
        self.accept(placement, now)
        return placement

    def stored_first(self, now: float, held: Placement | None = None) -> list[tuple[str, Placement]]:
        """The cache and `similar` rungs to try in their place, because the request is about to go below them.

        Each comes with what to `accept` if it answers. `held` is the placement of a slot that the request already has.
        """
        placement, ladder = held or self._look(now), self._ladder
        if self.need.is_resumed or placement.is_over_limit:
            return []
        stops = []
        for stored in ladder.stored_above_a_model:
            above = ladder.above(stored.name)
            if not (placement.rung and placement.rung.name in above):
                below = {rung.name: Reason.SKIPPED for rung in ladder.rungs if rung.name not in above}
                full = [(rung, endpoint) for rung, endpoint in placement.full if rung.name in above]
                stops.append((stored.name, Placement(reasons=placement.reasons | below, full=full)))
        return stops

    def place_elsewhere(self, endpoint: Endpoint, now: float) -> Placement:
        """Where the request could go instead of waiting in this server's own queue. `accept` it to go there."""
        return self._place({**self._tried, endpoint: (Reason.FULL, endpoint.health.falls)}, now)

    def accept(self, placement: Placement, now: float) -> None:
        """Follow a placement. The request counts once toward the demand on each rung down to that one."""
        self.placement, is_spilled = placement, False
        for rung in self._ladder.rungs:
            reason = placement.reasons.get(rung.name)
            if rung.name not in self._reached and reason not in LASTING:
                self._reached.add(rung.name)
                rung.reached(now, is_spilled)
            if rung is placement.rung:
                break
            is_spilled = is_spilled or reason is Reason.FULL
        if claim := self.need.claim:
            passed = [(rung, endpoint) for rung, endpoint in placement.full if rung is not placement.rung]
            priority.note_wanted(claim, passed, now)
            if passed and not self._has_fallen_short:
                self._has_fallen_short = True
                priority.note_shortfall(claim, passed, now)

    def wait_for_turn(self, max_wait: float, now: float, settle: Callable[[Placement], None]) -> Waiter | None:
        """Join the queue before trying anything lower, or return None. There are two reasons to:

        - Its key is at its `max_concurrency`.
        - A rung is full of requests that it goes before. It then waits for the next slot there, for no longer than it
          might have waited in the server's own queue. If every rung is still full, it waits as long again for any.
        """
        placement, since = self._look(now), now if self._waiting_since is None else self._waiting_since
        need, seconds = self.need, max_wait - (now - since)
        if not placement.is_over_limit:
            if self._turns >= (1 if placement.endpoint else 2) or not (rung := self._worth_a_turn(placement, now)):
                return None
            self._turns += 1
            seconds = min(seconds, rung.endpoints[0].timings.max_queue_seconds)
            names = self._ladder.names[: self._ladder.names.index(rung.name) + 1]
            allowed = frozenset(filter(need.allows, names)) if self._turns == 1 else need.allowed
            need = replace(need, allowed=allowed, waits_for_outages=False, yields=0)
            placement = place(self._ladder, need, self._tried, now)
        if not self._queue.is_worth_joining(need, placement, 0, seconds, now):
            return None if placement.is_over_limit else self.wait_for_turn(max_wait, now, settle)
        self._waiting_since = since
        self._queue.join(waiter := Waiter(need, self._tried, since, now + seconds, settle))
        return waiter

    def wait(self, max_wait: float, now: float, settle: Callable[[Placement], None]) -> Waiter | None:
        """Join the queue, if that is likely to pay. `settle` is called as the wait ends, or at once if there is none.

        `max_wait` covers all of a new request's waits. A broken stream gets `resume_wait_seconds` after each break.
        A request that yielded waits for as long as a rung that could take it is only full.
        """
        policy, budget = self._ladder.policy, max_wait
        if self.need.is_resumed:
            budget = max(policy.resume_wait_seconds, max_wait if self.need.waits_for_outages else 0)
        since = self._waiting_since = now if self._waiting_since is None else self._waiting_since
        if now - since < budget or self.need.yields:
            self._tried = without_the_full(self._tried)
        if self.need.waits_for_outages:  # so that those which are down may be tried again when they return
            self._tried = {one: why for one, why in self._tried.items() if one.health.state is not State.DOWN}
        placement = self.place(now)
        if placement.endpoint or not self._queue.is_worth_joining(self.need, placement, now - since, budget, now):
            settle(placement)
            return None
        verdict_due = now + policy.probe_interval_seconds + policy.probe_timeout_seconds
        self._queue.join(waiter := Waiter(self.need, self._tried, since, since + budget, settle, verdict_due))
        return waiter

    def occupy(self, flight: Flight, can_yield: Callable[[], bool], give_way: Callable[[Kind], None]) -> None:
        """An attempt has begun on the latest placement. This may make `low` requests there yield."""
        claim, rung, endpoint = self.need.claim, self.placement.rung, self.placement.endpoint
        assert claim and rung and endpoint
        if not self.need.is_admitted:
            claim.tenant.admitted += 1
            self.need = replace(self.need, is_admitted=True)
        account, tokens = claim.account(rung.name), priority.expected_tokens(self.need)
        account.charge(tokens, rung.service_seconds, flight.started)
        occupant = Occupant(account, tokens, self.need.yields, can_yield, give_way)
        self._occupied[flight] = (rung, endpoint, occupant)
        priority.enter(endpoint, flight, occupant, self.placement.displaces, flight.started)

    def vacate(self, flight: Flight, tokens: int, now: float) -> None:
        """The attempt has ended, after the server read and wrote this many tokens."""
        rung, endpoint, occupant = self._occupied.pop(flight)
        occupant.account.charge(tokens - occupant.tokens, rung.service_seconds, now)
        priority.leave(endpoint.capacity, flight)

    def close(self, now: float) -> None:
        """The request has ended."""
        if self.need.claim and self.need.is_admitted:
            self.need.claim.tenant.admitted -= 1
            self._queue.serve(now)

    def could_resume(self, endpoint: Endpoint, prompt_tokens: int, continues: bool, now: float) -> bool:
        """Whether the stream could go on somewhere, if it were stopped on this endpoint now."""
        if resume_obstacle(self._ladder.policy, self.resumptions):
            return False
        origin = self._origin or (endpoint.origin if continues else None)
        need = self._resumed(origin, prompt_tokens, self.need.max_tokens, continues)
        return could_take(self._ladder, need, self._tried, now)

    def rule_out(self, rung: RungState, endpoint: Endpoint, kind: Kind, has_advanced: bool) -> None:
        """An attempt failed. `has_advanced` says that the client got new output from it."""
        if kind is Kind.YIELDED:
            self.need, self._waiting_since = replace(self.need, yields=self.need.yields + 1), None
            return
        reason, name = reason_for(kind), rung.name
        attempts = self._attempts[name] = self._attempts.get(name, 0) + 1
        if has_advanced:
            self._failures.clear()
            if endpoint.is_balanced and attempts <= MAX_RESUMPTIONS // 2 and reason is not Reason.UNSUPPORTED:
                return
        if attempts >= MAX_ATTEMPTS_PER_RUNG:
            reason = Reason.FAILED
        self._tried[endpoint] = (reason, endpoint.health.falls)
        if reason in _COUNTED and kind is not Kind.REFUSED:
            self._failures[name] = self._failures.get(name, 0) + 1
        is_spent = self._failures.get(name, 0) >= MAX_FAILURES_PER_RUNG or attempts >= MAX_ATTEMPTS_PER_RUNG
        if reason is Reason.REJECTED or is_spent:
            self._tried.update({other: (reason, other.health.falls) for other in rung.endpoints})

    def resume(self, endpoint: Endpoint, prompt_tokens: int, max_tokens: int | None, continues: bool) -> None:
        """The stream broke on this endpoint. It `continues` from its text, or else starts again on any model."""
        if continues:
            self._origin = self._origin or endpoint.origin
        self.resumptions += 1
        self._waiting_since, self._turns = None, 0
        self.need = self._resumed(self._origin, prompt_tokens, max_tokens, continues)

    def _resumed(self, origin: Origin | None, prompt_tokens: int, max_tokens: int | None, continues: bool) -> Need:
        return replace(
            self.need,
            prompt_tokens=prompt_tokens,
            max_tokens=max_tokens,
            continuing=continues,
            restarting=not continues,
            same_as=origin if self._ladder.policy.resume == "same_model" else None,
        )

    def _worth_a_turn(self, placement: Placement, now: float) -> RungState | None:
        """The best full rung that holds more requests that this one goes before than its tenant has waiting."""
        claim = self.need.claim
        assert claim
        outranked, waiting = Counter[RungState](), self._queue.waiting(claim)
        for rung, endpoint in placement.full:
            if rung is not placement.rung and not endpoint.is_closed(now):
                outranked[rung] += priority.outranked(endpoint, self.need, claim.account(rung.name), now)
        return next((rung for rung, count in outranked.items() if count > waiting), None)

    def _look(self, now: float) -> Placement:
        placement = self._place(self._tried, now)
        if not placement.endpoint and not self.need.doubts_length and Reason.TOO_LONG in placement.reasons.values():
            self.need = replace(self.need, doubts_length=True)
            placement = self._place(self._tried, now)
        if placement.endpoint and self._queue and self._queue.serve(now):  # those who wait come first
            placement = self._place(self._tried, now)
        return placement

    def _place(self, tried: Tried, now: float) -> Placement:
        waited = 0.0 if self._waiting_since is None else now - self._waiting_since
        return place(self._ladder, self.need, tried, now, waited)
