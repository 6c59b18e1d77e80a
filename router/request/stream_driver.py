"""A streamed request's way down the ladder, which may break after the client has seen part of the answer."""

from msgspec.structs import replace

from fallback_ladder.router.core.queue import WaitQueue
from fallback_ladder.router.core.selector import closed_to
from fallback_ladder.router.core.walk import End, Rest
from fallback_ladder.router.http.errors import listing
from fallback_ladder.router.live.ladder import LiveLadder
from fallback_ladder.router.request import fallbacks, outgoing, stored, template
from fallback_ladder.router.request.attempt import Attempt
from fallback_ladder.router.request.driver import Driver
from fallback_ladder.router.request.outbox import StreamOutbox
from fallback_ladder.router.request.pacing import Pacer
from fallback_ladder.router.request.record import Outcome
from fallback_ladder.router.request.relay import Relay
from fallback_ladder.router.request.source import Source, source_of
from fallback_ladder.router.request.terms import Terms
from fallback_ladder.rungs.protocols import resume
from fallback_ladder.rungs.protocols.base import Json, Request, estimate_tokens
from fallback_ladder.rungs.transport.failure import Failure, Kind, NotAsAsked


class StreamDriver(Driver):
    """While the outbox has released nothing, a failure is invisible and the walk is like any other.

    After that, held output is dropped and only a model rung can go on, as `rungs.protocols.resume` says. If none can,
    the stream ends with the static rung's `after_break` text or with an error event, and never with a pretended finish.
    """

    def __init__(
        self, live: LiveLadder, queue: WaitQueue, request: Request, terms: Terms, stream: StreamOutbox, pacer: Pacer
    ) -> None:
        super().__init__(live, queue, request, terms, stream.outbox)
        self._stream, self._transcript, self._pacer = stream, stream.transcript, pacer
        self._limit = request.max_tokens  # on the whole answer
        self._events_before = 0  # in the transcript, as the latest call began
        self._reported: Json | None = None  # the latest call's usage
        self._dropped_call = self._is_prepared = False

    @property
    def first_token(self) -> tuple[str, float] | None:
        return None if self._is_prepared else self._stream.first_output

    def tick(self, now: float) -> None:
        super().tick(now)
        self._stream.tick(now)

    def rest_if_stopped(self) -> Rest | None:
        if (busy := super().rest_if_stopped()) or not self._transcript.events:
            return busy
        text, obstacle = resume.text_of(self._transcript).strip(), resume.obstacle(self.request, self._transcript)
        if text and self._stream.holds_call:
            obstacle = "a continuation might not make the same call again"
        return Rest(self.request.prompt_tokens + estimate_tokens(text), self.walk.need.max_tokens, bool(text), obstacle)

    @property
    def _has_advanced(self) -> bool:
        return self._transcript.events > self._events_before

    async def _serve(self, attempt: Attempt, source: Source) -> None:
        if self._last_writer and resume.may_be_thought(self.request, self._transcript):
            await self._ask_about_thinking(attempt)
        relay = await self._relay(attempt, source)
        self._answered()
        usage = self._transcript.usage.total(relay.joiner.usage)
        await self._stream.close(usage, relay.joiner.last_chunk)
        if self._may_remember(attempt) and self.live.cache and (answer := self._transcript.as_whole(usage)):
            stored.remember(self.live, self.request, self.terms, [source.rung, *source.resumed_from], answer)

    async def _relay(self, attempt: Attempt, source: Source) -> Relay:
        while True:
            self._stream.begin(source)
            self._events_before = self._transcript.events
            seam = resume.seam_for(
                attempt.outgoing.request, self._transcript, self._dropped_call, attempt.endpoint.upstream.may_echo
            )
            relay = Relay(attempt, seam, self._stream)
            try:
                with attempt:
                    await relay.run(await attempt.send(self.terms.tenant, self._trace_headers), self._pacer)
                return relay
            except Failure as failure:
                failure.drop_frames()
                if relay.is_finished:
                    return relay  # only the usage was lost
                # A call that followed text must come again. After a clean start, the next model may do as it likes.
                self._dropped_call |= self._stream.drop_held() and bool(resume.text_of(self._transcript).strip())
                if self._has_advanced or not attempt.try_again(failure):
                    raise
            finally:
                self._reported = relay.joiner.usage
                relay.charge()
                if seam and (relay.is_finished or self._has_advanced):
                    self._transcript.usage.earlier_tokens -= seam.repeated_tokens

    async def _ask_about_thinking(self, attempt: Attempt) -> None:
        """Raises Failure if the text turns out to be a thought that is not over."""
        self._events_before = self._transcript.events
        if await template.opens_think_block(attempt.endpoint, self.live.pools, self.request.body):
            self._transcript.opens_in_thought = True
            if obstacle := resume.obstacle(self.request, self._transcript):
                raise Failure(Kind.UNSUPPORTED, obstacle)
            attempt.outgoing.request = self._next_request = resume.plan(self.request, self._transcript, self._limit)

    async def _recover(self, attempt: Attempt, failure: Failure) -> Outcome | None:
        if not self._transcript.events:
            return await super()._recover(attempt, failure)
        rest, finish = None, None
        if self._has_advanced:
            self._last_writer = self.source
            self._settle_usage(attempt)
            rest = Rest(obstacle=resume.obstacle(self.request, self._transcript))
            if not (rest.obstacle or (finish := resume.finish_reached(self.request, self._transcript, self._limit))):
                left = self._next_request = resume.plan(self.request, self._transcript, self._limit)
                rest = Rest(left.prompt_tokens, left.max_tokens, bool(resume.text_of(self._transcript).strip()))
        self._failed(attempt, failure, rest)
        if failure.error and failure.kind is Kind.FINAL:
            raise fallbacks.final(failure.error, None, self.live.scrub)
        self.source = self._last_writer
        if rest is None:
            obstacle = resume.obstacle(self.request, self._transcript)
            return await self._give_up(obstacle) if obstacle else None
        if isinstance(failure, NotAsAsked) and resume.text_of(self._transcript).strip():
            why = f"{attempt.lease.rung.name}: {failure.summary}"
            raise fallbacks.broken(why, "the client has part of it", self.terms.hold == "all")
        if finish and self.source and not self.walk.obstacle:
            await self._stream.cut_short("", self.source, attempt.endpoint.model, finish)
            return Outcome.OK
        return None

    def _settle_usage(self, attempt: Attempt) -> None:
        """Work out how much of the token limit the client's part of the answer has used."""
        engine, body, usage = outgoing.engine_of(attempt.endpoint), self.request.body, self._transcript.usage
        usage.settle(self._reported, is_continued=bool(resume.text_of(self._transcript).strip()))
        default = engine.default_limits.get(self.request.protocol.route)
        if default and not self.walk.need.is_resumed and "max_tokens" not in body and usage.earlier_tokens <= default:
            self._limit = self._limit or default

    async def _end(self, end: End) -> Outcome:
        if end is not End.BROKEN:
            return await super()._end(end)
        return await self._give_up(self.walk.obstacle or f"no rung can take it over ({listing(self.walk.reasons)})")

    async def _give_up(self, obstacle: str) -> Outcome:
        ladder, need, writer = self.live.ladder, self.walk.need, self._last_writer
        static, is_text = ladder.static, self._transcript.is_plain and "json" not in need.features
        if writer and static and static.after_break and is_text and not closed_to(need, static, ladder):
            reasons = {writer.rung: "failed"} | dict(self.walk.reasons)
            in_order = {name: reasons[name] for name in ladder.names if name in reasons}
            source = source_of(ladder, static.name, in_order, writer)
            self.source = replace(source, cut_short=True)
            await self._stream.cut_short(static.after_break, self.source, static.name)
            return Outcome.STATIC
        last = self.attempts[-1]
        raise fallbacks.broken(f"{last.rung}: {last.failure}", obstacle, self.terms.hold == "all")

    async def _send_prepared(self, answer: Json, source: Source) -> None:
        self.source, self._is_prepared = source, True
        await self._stream.send_whole(answer, source)
