"""One request's search for a slot, across all of its attempts. Live traffic and replay both drive this."""

from collections.abc import Callable

from msgspec.structs import replace

from fallback_ladder.router.core.endpoint import Endpoint
from fallback_ladder.router.core.ladder import LadderState, RungState
from fallback_ladder.router.core.need import LASTING, Need, Origin, Reason
from fallback_ladder.router.core.queue import Waiter, WaitQueue
from fallback_ladder.router.core.retries import MAX_RESUMPTIONS, reason_for
from fallback_ladder.router.core.selector import Placement, Tried, place, without_the_full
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

    def place(self, now: float) -> Placement:
        """The caller must take the slot at once, if there is one."""
        placement = self._place(self._tried, now)
        if not placement.endpoint and not self.need.doubts_length and Reason.TOO_LONG in placement.reasons.values():
            self.need = replace(self.need, doubts_length=True)
            placement = self._place(self._tried, now)
        if placement.endpoint and self._queue and self._queue.serve(now):  # those who wait come first
            placement = self._place(self._tried, now)
        self.accept(placement, now)
        return placement

    def place_elsewhere(self, endpoint: Endpoint, now: float) -> Placement:
        """Where the request could go instead of waiting in this server's own queue. `accept` it to go there."""
        return self._place({**self._tried, endpoint: (Reason.FULL, endpoint.health.falls)}, now)

    def accept(self, placement: Placement, now: float) -> None:
        """Follow a placement. The request counts once toward the demand on each rung down to that one."""
        self.placement = placement
        for rung in self._ladder.rungs:
            if rung.name not in self._reached and placement.reasons.get(rung.name) not in LASTING:
                self._reached.add(rung.name)
                rung.reached(now)
            if rung is placement.rung:
                break

    def wait(self, max_wait: float, now: float, settle: Callable[[Placement], None]) -> Waiter | None:
        """Join the queue, if that is likely to pay. `settle` is called as the wait ends, or at once if there is none.

        `max_wait` covers all of a new request's waits. A broken stream gets `resume_wait_seconds` after each break.
        """
        budget = self._ladder.policy.resume_wait_seconds if self.need.is_resumed else max_wait
        since = self._waiting_since = now if self._waiting_since is None else self._waiting_since
        if now - since < budget:
            self._tried = without_the_full(self._tried)
        placement = self.place(now)
        if placement.endpoint or not self._queue.is_worth_joining(self.need, placement, now - since, budget, now):
            settle(placement)
            return None
        self._queue.join(waiter := Waiter(self.need, self._tried, since, since + budget, settle))
        return waiter

    def rule_out(self, rung: RungState, endpoint: Endpoint, kind: Kind, has_advanced: bool) -> None:
        """An attempt failed. `has_advanced` says that the client got new output from it."""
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
        self._waiting_since = None
        self.need = replace(
            self.need,
            prompt_tokens=prompt_tokens,
            max_tokens=max_tokens,
            continuing=continues,
            restarting=not continues,
            same_as=self._origin if self._ladder.policy.resume == "same_model" else None,
        )

    def _place(self, tried: Tried, now: float) -> Placement:
        waited = 0.0 if self._waiting_since is None else now - self._waiting_since
        return place(self._ladder, self.need, tried, now, waited)
