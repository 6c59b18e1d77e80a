"""The way out to one client. It alone knows what is held, whether the headers are out, and what has been released."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from starlette.types import Message

from fallback_ladder.router.clock import Clock
from fallback_ladder.router.dialects.base import Dialect
from fallback_ladder.router.http.client import Client, ClientLeft
from fallback_ladder.router.http.errors import ApiError, Headers
from fallback_ladder.router.request.source import Source
from fallback_ladder.rungs.codec import dig, dumps
from fallback_ladder.rungs.config.schema import Hold
from fallback_ladder.rungs.protocols.base import Json, Request
from fallback_ladder.rungs.protocols.generation import Output, generation_of
from fallback_ladder.rungs.protocols.held import Held
from fallback_ladder.rungs.protocols.joiner import Event, Joiner, text_event
from fallback_ladder.rungs.protocols.transcript import Transcript
from fallback_ladder.rungs.transport.failure import Failure, Kind

MAX_HELD_BYTES = 8 * 2**20
HEADERS_SECONDS, KEEP_ALIVE_SECONDS = 50.0, 20.0  # load balancers commonly cut a line that is idle for 60 s
_CALL = Output.CALL  # looking up a member of an enum is slow, and this is needed for every token
_ERROR_SECONDS = 1.0  # how long a client gets to take its error
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Outbox:
    """A whole response is sent only when it is complete, so until then any rung may still answer."""

    def __init__(self, client: Client, dialect: Dialect, common_headers: Headers) -> None:
        self.status: int | None = None  # set as the headers go out
        self.client, self.dialect, self._common_headers = client, dialect, common_headers
        self.late_headers: Callable[[], Headers] | None = None  # those whose values are taken as they go out

    async def send_whole(self, answer: Json, source: Source) -> bytes | None:
        """Returns the answer as JSON if that is what the client got, to spare the cache from encoding it again."""
        answer["ladder"] = source.label()
        response = self.dialect.whole(answer)
        if keep := self.dialect.keep:
            response["store"] = await keep(response)
        body = dumps(response)
        await self._respond(200, source.headers(), body)
        return body if response is answer else None

    async def fail(self, error: ApiError) -> None:
        """Report an error in whichever way is still open."""
        with suppress(ClientLeft, TimeoutError):
            async with asyncio.timeout(_ERROR_SECONDS):
                if self.status is None:
                    await self._respond(error.status, error.headers, dumps(self.dialect.error_body(error)))
                elif not self.client.is_served:
                    await self.client.send(None, self.dialect.error_event(error), more=False)

    def start(self, status: int, headers: Headers) -> Message:
        """Commit to a status. The caller sends what this returns before any other task can run."""
        self.status = status
        headers = [*headers, *self._common_headers, *(self.late_headers() if self.late_headers else ())]
        return {"type": "http.response.start", "status": status, "headers": headers}

    def _respond(self, status: int, headers: Headers, body: bytes) -> Awaitable[None]:
        framing = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        return self.client.send(self.start(status, framing + headers), body, more=False)


class StreamOutbox:
    """A stream's events are either held or released. What is released is final; what is held can still be dropped.

    - `hold: calls` holds the first tool call and all that follows it, `all` holds everything, and `none` nothing.
      Held events are released in order when the answer has finished.
    - Past `MAX_HELD_BYTES` they are released at once, and nothing more is held.
    - An attempt's empty events wait for its first output, since they prove nothing.
    - The headers go out with the first released output, so that a refusal can still be a real status. After 50 s they
      go out anyway, and then name no rung.
    - Once the headers are out, 20 s of silence brings a keep-alive.
    """

    def __init__(self, outbox: Outbox, request: Request, hold: Hold, clock: Clock, started: float) -> None:
        protocol = generation_of(request)
        self.transcript = Transcript(protocol)
        self.first_output: tuple[str, float] | None = None  # the rung that gave it, and the real time
        self.outbox, self._client, self._dialect, self._clock = outbox, outbox.client, outbox.dialect, clock
        self._request, self._protocol, self._hold = request, protocol, hold
        self._wants_usage = bool(dig(request.body, "stream_options", "include_usage"))
        self._wants_running_usage = self._wants_usage and dig(request.body, "stream_options", "continuous_usage_stats")
        self._held = Held(protocol)
        self._is_holding = self._has_output = False
        self._unsent: list[Json] = []
        self._has_sent = False  # since the last tick
        self._silent_since = started

    def begin(self, source: Source) -> None:
        """The events that follow are one call's, from this source."""
        self._source = source
        self._is_holding, self._has_output = self._hold == "all", False

    def put(self, event: Event) -> None:
        """Hold or release the event. Raises Failure."""
        if not self._has_output:
            if event.output is Output.NOTHING and not event.finish:
                self._hold_empty(event)
                return
            self._has_output = True
        if event.output is _CALL and self._hold == "calls":
            self._is_holding = True
        if self._is_holding:
            self._held.add(event)
            if self._held.size > MAX_HELD_BYTES:
                self._hold = "none"
                self.release_held()
            return
        if self._held.events:
            self.release_held()
        self._release(event)

    def release_held(self) -> None:
        self._is_holding = False
        for event in self._held.take():
            self._release(event)

    @property
    def holds_call(self) -> bool:
        return any(event.output is Output.CALL for event in self._held.events)

    def drop_held(self) -> bool:
        """Returns whether there was a tool call among what was dropped."""
        return any(event.output is Output.CALL for event in self._held.take())

    async def flush(self) -> None:
        """Send what has been released."""
        if chunks := self._unsent:
            self._unsent = []
            await self._send(self._dialect.events(chunks), more=True)
            while self._dialect.is_behind:
                await self._send(self._dialect.events([]), more=True)

    async def close(self, usage: Json | None, last_chunk: Json) -> None:
        """Send the rest of a finished answer. The usage goes in a copy of the server's `last_chunk`."""
        self.release_held()
        usage_chunk = None
        if usage and self._wants_usage:
            usage_chunk = last_chunk | self.transcript.envelope | {"choices": [], "usage": usage}
            usage_chunk.pop("ladder", None)
        chunks, self._unsent = self._unsent, []
        events = self._dialect.events(chunks) if chunks else b""
        while self._dialect.is_behind:
            await self._send(events, more=True)
            events = self._dialect.events([])
        if self._dialect.keep:
            await self._send(events, more=True)
            events = b""
            await self._dialect.before_closing(usage_chunk)
        await self._send(events + self._dialect.closing(usage_chunk), more=False)

    async def send_whole(self, answer: Json, source: Source) -> None:
        """Stream an answer that already exists."""
        self.begin(source)
        self._hold, self._is_holding = "none", False
        joiner = Joiner(self._request, answer.get("model"))
        for chunk in self._protocol.chunks(answer):
            for event in joiner.accept(chunk):
                self.put(event)
        await self.close(joiner.usage, joiner.last_chunk)

    async def cut_short(self, text: str, source: Source, model: str | None, finish: str = "length") -> None:
        """End every open choice with this text, where no server is going to."""
        self.begin(source)
        for index in range(self._request.choices):
            if (written := self.transcript.choices.get(index)) and written.is_finished:
                continue
            event = text_event(self._protocol, {"model": model}, text, index=index)
            event.finish = event.chunk["choices"][0]["finish_reason"] = finish
            self._release(event)
        await self.close(self.transcript.usage.so_far(self._request.prompt_tokens), {"model": model})

    def tick(self, now: float) -> None:
        """Keep a silent line from being taken for a dead one."""
        if self._has_sent or not self._client.is_idle:
            self._has_sent, self._silent_since = False, now
        elif now - self._silent_since >= (HEADERS_SECONDS if self.outbox.status is None else KEEP_ALIVE_SECONDS):
            self._silent_since = now
            start = None if self.outbox.status else self.outbox.start(200, _STREAM_HEADERS)
            self._client.send_in_background(start, self._dialect.keep_alive())

    def _hold_empty(self, event: Event) -> None:
        if not self.transcript.events:  # otherwise the client has had its opening
            self._held.add(event)
            if self._held.size > MAX_HELD_BYTES:
                raise Failure(Kind.FAILED, "the stream holds only empty events")

    def _release(self, event: Event) -> None:
        chunk = event.chunk
        self.transcript.add(event)
        usage = chunk.pop("usage", None)
        if self._wants_running_usage and usage and isinstance(usage, dict):
            chunk["usage"] = self.transcript.usage.total(usage)
        if event.finish:
            chunk["ladder"] = self._source.label()
        self._unsent.append(chunk)

    def _send(self, events: bytes, more: bool) -> Awaitable[None]:
        self._has_sent, start = True, None
        if self.first_output is None:
            self.first_output = (self._source.rung, self._clock.real())
            if self.outbox.status is None:
                start = self.outbox.start(200, _STREAM_HEADERS + self._source.headers())
        return self._client.send(start, events, more)
