"""Does the I/O that one request's walk calls for. `stream_driver` adds what a stream needs."""

import asyncio
from collections.abc import Mapping
from functools import partial

from msgspec.structs import replace

from fallback_ladder.router.core.lease import Lease
from fallback_ladder.router.core.need import Reason
from fallback_ladder.router.core.queue import Waiter, WaitQueue
from fallback_ladder.router.core.selector import best_rung
from fallback_ladder.router.core.walk import End, Recall, Rest, Walk
from fallback_ladder.router.dialects.messages import Messages
from fallback_ladder.router.http.client import ClientLeft
from fallback_ladder.router.http.errors import ApiError, relayed
from fallback_ladder.router.http.rate_limits import over_limit, rate_headers
from fallback_ladder.router.live.ladder import LiveLadder
from fallback_ladder.router.request import fallbacks, relay, stored
from fallback_ladder.router.request.attempt import Attempt
from fallback_ladder.router.request.outbox import Outbox
from fallback_ladder.router.request.outgoing import Outgoing
from fallback_ladder.router.request.record import AttemptRecord, Outcome, Trace
from fallback_ladder.router.request.source import Source, source_of
from fallback_ladder.router.request.terms import Terms, need_of
from fallback_ladder.rungs.codec import dig
from fallback_ladder.rungs.protocols.base import Json, Request
from fallback_ladder.rungs.protocols.generation import generation_of, standard_finish
from fallback_ladder.rungs.transport.failure import Failure, Kind, NotAsAsked


class Driver:
    def __init__(self, live: LiveLadder, queue: WaitQueue, request: Request, terms: Terms, outbox: Outbox) -> None:
        self.live, self.request, self.terms = live, request, terms
        self.walk = Walk(live.ladder, queue, need_of(request, terms), terms.max_wait, self)
        self.source: Source | None = None  # the rung that is answering, or that answered
        self.attempts: list[AttemptRecord] = []
        self.waited = 0.0  # real seconds
        self.waits: list[tuple[float, float]] = []
        self.waiting_since: float | None = None  # in real time
        self.trace: Trace | None = None
        self._trace_headers: Mapping[str, str] = terms.trace
        self._outbox, self._client, self._clock = outbox, outbox.client, live.clock
        self._next_request = request  # as the next server is to get it
        self._last_writer: Source | None = None  # of the latest output that the client got, if a stream broke
        self._attempt: Attempt | None = None
        self._woken: asyncio.Event | None = None
        self._barred: ApiError | None = None
        self._complaints = fallbacks.Complaints()
        if (tenant := terms.claim.tenant).rates:
            outbox.late_headers = partial(rate_headers, tenant, type(outbox.dialect) is Messages, live.clock.now)

    @property
    def first_token(self) -> tuple[str, float] | None:
        """The model rung that began a stream, and the real time at which the client got that."""
        return None

    async def run(self) -> Outcome:
        """Answer the client, or raise ApiError."""
        try:
            while not self._barred:
                step, outcome = self.walk.next(self._clock.now()), None
                if isinstance(step, Lease):
                    outcome = await self._try(step)
                elif isinstance(step, Waiter):
                    await self._wait()
                elif isinstance(step, Recall):
                    outcome = await self._recall(step)
                else:
                    outcome = await self._end(step)
                if outcome:
                    return outcome
            raise self._barred
        finally:
            self.walk.close(self._clock.now())
            self._note_end(None)

    def tick(self, now: float) -> None:
        if lease := self.walk.lease:
            lease.flight.paused = self._client.sending
            if lease.flight.paused:
                lease.last_output = now  # the server is silent only because the client is not reading
                if now >= lease.due:
                    self._client.dismiss(ClientLeft())
            self.walk.tick(now)

    def reload(self, live: LiveLadder, terms: Terms) -> None:
        """Whatever it does after its present attempt follows a new file."""
        self.live, self.terms = live, terms
        need = replace(
            self.walk.need, allowed=terms.allowed, claim=terms.claim, waits_for_outages=terms.waits_for_outages
        )
        self.walk.reload(live.ladder, need, terms.max_wait, self._clock.now())

    def bar(self, error: ApiError) -> None:
        """A new file refuses the request. It may finish its present attempt, but gets no other."""
        self._barred = error
        self.walk.withdraw(self._clock.now())

    def wake(self) -> None:
        if self._woken:
            self._woken.set()

    def interrupt(self, failure: Failure) -> bool:
        return self._attempt is not None and self._attempt.interrupt(failure)

    def rest_if_stopped(self) -> Rest | None:
        can_stop = self._attempt and self._attempt.is_interruptible and not self._barred
        return None if can_stop else Rest(obstacle="it cannot be stopped now")

    async def _wait(self) -> None:
        self._woken, started = asyncio.Event(), self._clock.real()
        self.waiting_since = started
        try:
            await self._woken.wait()
        finally:
            self.waits.append((started, ended := self._clock.real()))
            self.waited, self.waiting_since = self.waited + ended - started, None

    async def _try(self, lease: Lease) -> Outcome | None:
        live, endpoint = self.live, lease.endpoint
        outgoing = Outgoing(self._next_request, endpoint, lease.need, lease.flight.started)
        started, shown = self._clock.real(), live.servers.get(endpoint.url)
        attempt = self._attempt = Attempt(lease, endpoint, outgoing, live, self._client, started, shown)
        if self.trace:
            self._trace_headers = self.trace.headers_for_attempt()
        rung, reasons = lease.rung.name, self.walk.reasons
        source = self.source = source_of(live.ladder, rung, reasons, self._last_writer, outgoing.changes)
        try:
            await self._serve(attempt, source)
            return Outcome.OK
        except Failure as failure:
            failure.drop_frames()
            if outcome := await self._recover(attempt, failure):
                return outcome
        self._client.watch()
        await asyncio.sleep(0)  # a client that has left is noticed before the next server is called
        return None

    async def _serve(self, attempt: Attempt, source: Source) -> None:
        """Give the client this endpoint's answer. Raises Failure."""
        while True:
            try:
                with attempt:
                    answer = await relay.fetch_whole(attempt, self.terms.tenant, self._trace_headers)
                relay.check_whole(attempt, answer)
                break
            except Failure as failure:
                failure.drop_frames()
                if not attempt.try_again(failure):
                    raise
            finally:
                attempt.count_whole(attempt.answer)
        if attempt.endpoint.sample:
            await self._check_vectors(attempt, answer)
        if self.trace:
            reasons = (dig(choice, "finish_reason") for choice in answer.get("choices") or ())
            attempt.finish_reasons = [standard_finish(reason) for reason in reasons if reason]
        self._answered()
        encoded = await self._outbox.send_whole(answer, source)
        if self._may_remember(attempt) and self.live.ladder.trusts(attempt.endpoint):
            stored.remember(self.live, self.request, self.terms, [source.rung], answer, encoded)

    async def _check_vectors(self, attempt: Attempt, answer: Json) -> None:
        """Raises Failure unless they come from the ladder's model."""
        endpoint, prober = attempt.endpoint, self.live.probers.get(attempt.endpoint.server)
        is_checked = prober is None or await prober.has_checked(endpoint, attempt.connected_at, answer.get("model"))
        if not self.live.ladder.trusts(endpoint):
            raise Failure(Kind.FAILED, "its vectors no longer agree with the ladder's reference")
        if not is_checked:
            raise Failure(Kind.FAILED, "its process or model may have changed, and no canary has passed since")

    async def _recover(self, attempt: Attempt, failure: Failure) -> Outcome | None:
        """Prepare to go on after a failed attempt. Returns an outcome if the request ends here after all."""
        source, self.source = self.source, None
        self._failed(attempt, failure, None)
        if failure.error and failure.kind is Kind.FINAL:
            self.source = source
            raise fallbacks.final(failure.error, source, self.live.scrub)
        if isinstance(failure, NotAsAsked):
            self._complaints.not_as_asked = f"{attempt.lease.rung.name}: {failure.summary}"
        elif failure.error and failure.kind is Kind.TOO_LONG:
            self._complaints.too_long = self._complaints.too_long or relayed(failure.error, self.live.scrub)
        elif failure.error and failure.kind is Kind.REJECTED:
            error, endpoint = relayed(failure.error, self.live.scrub), attempt.endpoint
            if prober := self.live.probers.get(endpoint.server):
                prober.note_rejection(endpoint)
            is_best = attempt.lease.rung is best_rung(self.live.ladder, self.walk.need)
            if not (source and is_best and attempt.outgoing.is_clients_mistake(failure)):
                self._complaints.rejections.append((prober, endpoint, error))
            elif not (prober and await prober.rejects_everything(endpoint)):
                self.source, error.headers = source, source.headers()
                raise error
        elif failure.kind is Kind.OURS:
            self._complaints.shortage = failure.summary
        return None

    def _answered(self) -> None:
        self.walk.answered(self._clock.now())
        self._note_end(None)

    def _failed(self, attempt: Attempt, failure: Failure, rest: Rest | None) -> None:
        self.walk.failed(failure, rest, self._clock.now())
        self._note_end(failure)
        if prober := self.live.probers.get(attempt.endpoint.server):
            prober.note_change()

    def _note_end(self, failure: Failure | None) -> None:
        if attempt := self._attempt:
            self._attempt = None
            self.attempts.append(attempt.record(failure))

    def _may_remember(self, attempt: Attempt) -> bool:
        """Not an answer that began under another file, whose rung of that name may have had another model."""
        return self.terms.fills_cache and attempt.lease.rung in self.live.ladder.rungs

    async def _recall(self, step: Recall) -> Outcome | None:
        found = await stored.recall(self.live, self.request, self.terms, self.walk.need, *step)
        self.walk.recalled(step, found if isinstance(found, Reason) else None, self._clock.now())
        if isinstance(found, Reason):
            return None
        source = source_of(self.live.ladder, step.rung, self.walk.reasons)
        await self._send_prepared(found.answer, replace(source, age=found.age, similarity=found.similarity))
        return Outcome.CACHED

    async def _end(self, end: End) -> Outcome:
        ladder, walk, has_waited = self.live.ladder, self.walk, self.waited > 0
        if end is End.OVER_LIMIT:
            raise over_limit(self.terms.claim.tenant, has_waited, self._clock.now())
        if end is End.STATIC and (static := ladder.static):
            answer = generation_of(self.request).fixed_answer(static.text, static.name, self.request.choices)
            await self._send_prepared(answer, source_of(ladder, static.name, walk.reasons))
            return Outcome.STATIC
        raise await fallbacks.refusal(self.request, walk.placement.reasons, walk.reasons, self._complaints, has_waited)

    async def _send_prepared(self, answer: Json, source: Source) -> None:
        self.source = source
        await self._outbox.send_whole(answer, source)
