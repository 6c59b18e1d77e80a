"""Take, wait for and free one request's slots. `core.search` decides which, and this makes an attempt of each."""

import asyncio
from collections.abc import Callable

from fallback_ladder.router.core.queue import Waiter
from fallback_ladder.router.core.search import Search
from fallback_ladder.router.core.selector import Placement
from fallback_ladder.router.http.client import Client
from fallback_ladder.router.http.errors import over_limit
from fallback_ladder.router.live.ladder import LiveLadder
from fallback_ladder.router.request.attempt import Attempt
from fallback_ladder.router.request.record import YIELDED, AttemptRecord
from fallback_ladder.router.request.terms import Terms, need_of
from fallback_ladder.rungs.protocols.base import Request
from fallback_ladder.rungs.transport.failure import Failure, Kind

Join = Callable[[float, float, Callable[[Placement], None]], Waiter | None]
_QUEUED_TOO_LONG = "it queued for too long"


class Slots:
    """A slot is taken in the same step as it is found, so no other request can get it, and is freed exactly once."""

    def __init__(self, live: LiveLadder, request: Request, terms: Terms, client: Client) -> None:
        self.request = request  # as the next server is to get it
        self.search = Search(live.ladder, live.queue, need_of(request, terms))
        self.attempt: Attempt | None = None  # the latest, while it holds its slot
        self.closed: list[AttemptRecord] = []
        self.waited = 0.0  # real seconds
        self._live, self._terms, self._client, self._clock = live, terms, client, live.clock
        self._open: list[Attempt] = []  # two, just after a move
        self.can_go_on: Callable[[Attempt], bool] | None = None  # if a stream were stopped. A whole answer always can

    def take(self) -> Attempt | None:
        if self.attempt is None:
            self._begin(self.search.place(now := self._clock.now()), now)
        return self.attempt or self._no_slot()

    async def wait_for_turn(self) -> None:
        """For a request with a claim, before `take`."""
        while self.attempt is None and await self._wait(self.search.wait_for_turn):
            pass  # others may have taken the key's last place as this wait ended

    async def wait(self) -> Attempt | None:
        """Wait for a rung that is only full, if that is likely to pay."""
        await self._wait(self.search.wait)
        return self.attempt or self._no_slot()

    def move(self, attempt: Attempt, now: float) -> None:
        """Take the request out of a server's own queue, if another endpoint has room for it."""
        placement = self.search.place_elsewhere(attempt.endpoint, now)
        if placement.endpoint and attempt.interrupt(Failure(Kind.MOVED, _QUEUED_TOO_LONG)):
            self.search.accept(placement, now)
            self._begin(placement, now)

    def free(self, attempt: Attempt, failure: Failure | None = None, has_answered: bool = False) -> None:
        self._open.remove(attempt)
        now, queue = self._clock.now(), self._live.queue
        self.closed.append(record := attempt.close(failure, now))
        if has_answered:
            attempt.rung.served(now - attempt.flight.started)
        if self._terms.claim:
            self.search.vacate(attempt.flight, record.prompt_tokens + record.completion_tokens, now)
        if self.attempt is attempt:
            self.attempt = None
        if queue.neighbours or queue:
            queue.serve(now)

    def free_all(self) -> None:
        while self._open:
            self.free(self._open[0])
        if self._terms.claim:
            self.search.close(self._clock.now())
            self.can_go_on = None  # it refers to the walk, which would then be left to the garbage collector

    async def _wait(self, join: Join) -> bool:
        """Returns whether it waited."""
        settled = asyncio.Event()

        def settle(placement: Placement) -> None:
            self.search.accept(placement, now := self._clock.now())
            self._begin(placement, now)
            settled.set()

        if waiter := join(self._terms.max_wait, self._clock.now(), settle):
            started = self._clock.real()
            try:
                await settled.wait()
            finally:
                self._live.queue.leave(waiter)
                self.waited += self._clock.real() - started
        return waiter is not None

    def _no_slot(self) -> Attempt | None:
        """A request that is over its key's limit is refused here, since neither cache nor static answer is for it."""
        if self.search.placement.is_over_limit and self._terms.claim:
            raise over_limit(self._terms.claim.tenant.max_concurrency, has_waited=self.waited > 0)
        return None

    def _begin(self, placement: Placement, now: float) -> None:
        if placement.rung and placement.endpoint:
            prober = self._live.probers[placement.endpoint]
            self.attempt = Attempt(placement.rung, prober, self.request, self.search.need, self._client, now)
            self._open.append(self.attempt)
            if self._terms.claim:
                self._occupy(self.attempt)

    def _occupy(self, attempt: Attempt) -> None:
        def can_yield() -> bool:
            is_open = attempt.is_interruptible and not attempt.is_finished
            return is_open and (self.can_go_on is None or self.can_go_on(attempt))

        def give_way(kind: Kind) -> None:
            attempt.interrupt(Failure(kind, YIELDED if kind is Kind.YIELDED else _QUEUED_TOO_LONG))

        self.search.occupy(attempt.flight, can_yield, give_way)
