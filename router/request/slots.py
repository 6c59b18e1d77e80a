"""Take, wait for and free one request's slots. `core.search` decides which, and this makes an attempt of each."""

import asyncio

from fallback_ladder.router.core.search import Search
from fallback_ladder.router.core.selector import Placement
from fallback_ladder.router.http.client import Client
from fallback_ladder.router.live.ladder import LiveLadder
from fallback_ladder.router.request.attempt import Attempt
from fallback_ladder.router.request.record import AttemptRecord
from fallback_ladder.router.request.terms import Terms, need_of
from fallback_ladder.rungs.protocols.base import Request
from fallback_ladder.rungs.transport.failure import Failure, Kind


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

    def take(self) -> Attempt | None:
        if self.attempt is None:
            self._begin(self.search.place(self._clock.now()))
        return self.attempt

    async def wait(self) -> Attempt | None:
        """Wait for a rung that is only full, if that is likely to pay."""
        settled = asyncio.Event()

        def settle(placement: Placement) -> None:
            self.search.accept(placement, self._clock.now())
            self._begin(placement)
            settled.set()

        if waiter := self.search.wait(self._terms.max_wait, self._clock.now(), settle):
            started = self._clock.real()
            try:
                await settled.wait()
            finally:
                self._live.queue.leave(waiter)
                self.waited += self._clock.real() - started
        return self.attempt

    def move(self, attempt: Attempt, now: float) -> None:
        """Take the request out of a server's own queue, if another endpoint has room for it."""
        placement = self.search.place_elsewhere(attempt.endpoint, now)
        if placement.endpoint and attempt.interrupt(Failure(Kind.MOVED, "it queued for too long")):
            self.search.accept(placement, now)
            self._begin(placement)

    def free(self, attempt: Attempt, failure: Failure | None = None) -> None:
        self._open.remove(attempt)
        self.closed.append(attempt.close(failure))
        if self.attempt is attempt:
            self.attempt = None
        if self._live.queue:
            self._live.queue.serve(self._clock.now())

    def free_all(self) -> None:
        while self._open:
            self.free(self._open[0])

    def _begin(self, placement: Placement) -> None:
        if placement.rung and placement.endpoint:
            prober = self._live.probers[placement.endpoint]
            self.attempt = Attempt(placement.rung, prober, self.request, self.search.need, self._client)
            self._open.append(self.attempt)
