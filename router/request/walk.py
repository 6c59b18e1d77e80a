"""One request's way down the ladder."""

import asyncio
from typing import Any

from fallback_ladder.router.core.need import Origin
from fallback_ladder.router.core.selector import best_rung
from fallback_ladder.router.http.client import Client, ClientLeft
from fallback_ladder.router.http.errors import ApiError, listing, relayed
from fallback_ladder.router.live.registry import LiveLadder, Registry
from fallback_ladder.router.request import answer, outgoing, relay, resume
from fallback_ladder.router.request.attempt import Attempt
from fallback_ladder.router.request.blame import blame
from fallback_ladder.router.request.body import Ask
from fallback_ladder.router.request.fallbacks import LastResort
from fallback_ladder.router.request.record import NONE, Outcome, Record
from fallback_ladder.router.request.reply import Reply
from fallback_ladder.router.request.slots import Seeker
from fallback_ladder.router.request.stream import Stream
from fallback_ladder.router.request.terms import Terms
from fallback_ladder.rungs.codec import count, dig
from fallback_ladder.rungs.transport.failure import Failure, Kind

MAX_CONTINUATIONS = 16


class Walk:
    def __init__(
        self,
        registry: Registry,
        lane: LiveLadder,
        ask: Ask,
        terms: Terms,
        tenant: str | None,
        client: Client,
        record: Record,
    ) -> None:
        self.lane = lane
        self._registry, self._ask, self._terms, self._client, self._record = registry, ask, terms, client, record
        self._seeker = Seeker(registry, lane, ask, client, record)
        self._reply = Reply(client, lane.ladder, record, registry.clock)
        self._last_resort = LastResort(lane, ask, terms, tenant, self._reply, record)
        self._trace = outgoing.trace_headers(client.headers)
        self._stream: Stream | None = None
        self._origin: Origin | None = None  # of the stream's first words
        self._seam = ""
        self._blocked_since: float | None = None
        record.traceparent = self._trace.get("traceparent")

    async def run(self) -> None:
        """Answer the client, or raise ApiError."""
        seeker = self._seeker
        try:
            while attempt := seeker.seek() or await self._without_a_slot():
                try:
                    return await self._serve(attempt)
                except Failure as failure:
                    if await self._recover(attempt, failure):
                        return None
                finally:
                    attempt.close()
        finally:
            if seeker.attempt:
                seeker.release(seeker.attempt)

    def tick(self, now: float) -> None:
        self._client.watch()
        if attempt := self._seeker.attempt:
            attempt.tick(now)
            if attempt.has_queued_too_long(now):
                self._seeker.move(attempt, now)
        if not self._client.sending or self._blocked_since is None:
            self._blocked_since = now
        elif now - self._blocked_since >= self.lane.ladder.policy.request_timeout_seconds:
            self._client.dismiss(ClientLeft())

    def abandon(self, url: str) -> None:
        """The server at this URL is hung."""
        if (attempt := self._seeker.attempt) and attempt.endpoint.url == url:
            attempt.interrupt(Failure(Kind.TIMEOUT, "the server is hung"))

    async def _serve(self, attempt: Attempt) -> None:
        self._reply.comes_from(attempt.rung.name, self._seeker.placement.reasons)
        while True:
            try:
                return await (self._serve_stream(attempt) if self._ask.need.stream else self._serve_whole(attempt))
            except Failure as failure:
                if not attempt.try_again(failure):
                    raise

    async def _serve_whole(self, attempt: Attempt) -> None:
        with attempt:
            whole = await relay.fetch_whole(attempt, await attempt.send(self._trace))
        self._finish(attempt, whole.get("usage"), count(dig(whole, "usage", "completion_tokens")) or 0)
        encoded = await self._reply.send_whole(whole)
        self._record.outcome = Outcome.OK
        if self._terms.fills_cache:
            self._last_resort.remember(whole, encoded)

    async def _serve_stream(self, attempt: Attempt) -> None:
        if self._stream is None or self._client.status is None:
            self._stream, self._origin = Stream(self._ask), attempt.endpoint.origin
        stream, asks_for_usage = self._stream, bool(outgoing.engine_of(attempt.endpoint).usage_options)
        stream.begin_leg(attempt.endpoint.model, self._reply.label, asks_for_usage, self._seam)
        try:
            with attempt:
                response, send = await attempt.send(self._trace), self._reply.send_events
                rest = await relay.relay_stream(attempt, response, stream, send, self._registry.open_requests)
        except Failure:
            if not (stream.is_finished and self._client.status):
                raise
            rest = b""  # only the usage was lost
        finally:
            if self._client.status:
                self._record.wrote(attempt.rung.name, stream.tokens)
        self._finish(attempt, stream.usage.whole(), stream.tokens)
        await self._close_stream(stream, rest)

    async def _close_stream(self, stream: Stream, rest: bytes) -> None:
        await self._reply.send_events(rest + stream.closing(), more=False)
        self._record.outcome = Outcome.OK
        if self._terms.fills_cache and self.lane.cache:
            self._last_resort.remember(stream.as_whole())

    def _finish(self, attempt: Attempt, usage: Any, completion_tokens: int) -> None:
        attempt.rung.served(self._registry.clock.now() - attempt.flight.started)
        self._record.prompt_tokens = count(dig(usage, "prompt_tokens")) or 0
        self._record.wrote(attempt.rung.name, completion_tokens)
        self._seeker.release(attempt)

    async def _recover(self, attempt: Attempt, failure: Failure) -> bool:
        """Prepare to go on after a failed attempt. Returns True if the answer turns out to be complete."""
        self._record.failures.append(f"{attempt.rung.name}: {failure.summary}")
        self._seeker.rule_out(attempt, failure, blame(attempt, failure, self._registry.clock.now()))
        self._seeker.release(attempt)
        if self._stream is None or self._client.status is None:
            self._record.rung = NONE
            self._note_complaint(attempt, failure)
        elif attempt.flight.answering and await self._prepare_continuation(attempt, failure, self._stream):
            return True
        self._client.watch()
        await asyncio.sleep(0)  # a client that has left is noticed before the next server is called
        return False

    def _note_complaint(self, attempt: Attempt, failure: Failure) -> None:
        if failure.error and failure.kind is Kind.TOO_LONG:
            self._last_resort.too_long = self._last_resort.too_long or relayed(failure.error, self._registry.scrub)
        elif failure.error and failure.kind is Kind.REJECTED:
            error = relayed(failure.error, self._registry.scrub)
            if attempt.rung is best_rung(self.lane.ladder, self._ask.need):
                self._record.rung, error.headers = attempt.rung.name, self._reply.headers
                raise error
            self._last_resort.rejection = self._last_resort.rejection or error

    async def _prepare_continuation(self, attempt: Attempt, failure: Failure, stream: Stream) -> bool:
        ask, policy, rung = self._ask, self.lane.ladder.policy.resume, attempt.rung.name
        obstacle = resume.obstacle(ask, stream, policy)
        if obstacle or len(self._record.resumed_from) >= MAX_CONTINUATIONS:
            raise _broken(f"{rung}: {failure.summary}", obstacle or "it has broken too often")
        if resume.is_spent(ask, stream):
            await self._close_stream(stream, stream.accept(answer.finish_chunk("length", ask.chat)))
            return True
        self._record.resumed_from.append(rung)
        continuation = resume.continuation(ask, stream, self._origin if policy == "same_model" else None)
        self._seam = continuation.seam
        self._seeker.continue_as(continuation.ask)
        return False

    async def _without_a_slot(self) -> Attempt | None:
        """A slot after all, or None once the client has been answered in some other way."""
        seeker, record = self._seeker, self._record
        if seeker.ask.need.continuing:
            if attempt := await seeker.wait(self.lane.ladder.policy.resume_wait_seconds):
                return attempt
            record.rung = record.resumed_from.pop()
            raise _broken(record.failures[-1], f"no rung can take it over ({listing(seeker.placement.reasons)})")
        if await self._last_resort.answer_from_cache(seeker.placement.reasons):
            return None
        if attempt := await seeker.wait(self._terms.max_wait):
            return attempt
        await self._last_resort.give_up(seeker.placement.reasons)
        return None


def _broken(failure: str, obstacle: str) -> ApiError:
    return ApiError(502, "stream_broken", f"The answer broke off ({failure}) and cannot be continued: {obstacle}.")
