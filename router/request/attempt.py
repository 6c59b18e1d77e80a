"""One request's stay on one endpoint."""

import re
from collections.abc import Mapping
from types import TracebackType
from typing import Any

from fallback_ladder.router.core import limits, retries
from fallback_ladder.router.core.ladder import RungState
from fallback_ladder.router.core.need import Need
from fallback_ladder.router.http.client import Client, ClientLeft
from fallback_ladder.router.live.prober import Prober
from fallback_ladder.router.request import outgoing
from fallback_ladder.router.request.record import AttemptRecord
from fallback_ladder.rungs.codec import count
from fallback_ladder.rungs.protocols.base import Request
from fallback_ladder.rungs.transport.connection import Connection, header_lines
from fallback_ladder.rungs.transport.failure import Failure, Kind, from_response

_MAX_ERROR_BYTES = 2**20
_USAGE_SECONDS = 2.0  # how long to wait for the usage, after the finish
_PROMPT_ALONE = re.compile(r"even without any output|exceed_context_size")  # vLLM and llama.cpp: no limit would fit


class Attempt:
    """It holds its slot from construction until `close`, and makes one call, or more if `try_again` says so.

    - A call runs inside `with attempt:`, and every way of failing comes out of that as a Failure.
    - It has no timer of its own. The router calls `tick` ten times a second, which may interrupt the call.
    - However it ends, `close` gives the tokens that the server read and wrote.
    """

    def __init__(
        self, rung: RungState, prober: Prober, request: Request, need: Need, client: Client, now: float
    ) -> None:
        self.rung, self.prober, self.endpoint, self.request = rung, prober, prober.endpoint, request
        self.is_finished = False  # the answer is complete, and only its usage may follow
        self._need, self._client, self._clock = need, client, prober.clock
        self._last_output = now
        self.deadlines = self.endpoint.deadlines(need)
        self.flight = self.endpoint.begin(need, now, self.deadlines)
        self._limit = need.max_tokens and limits.first_limit(need, self.endpoint)
        self._asks_for_usage = request.stream and self.endpoint.takes_usage_option is not False
        self._connection: Connection | None = None
        self._is_calling = self._is_repeat = self._has_responded = self._was_read = self._is_estimate = False
        self._interruption: Failure | None = None
        self._prompt_tokens = self._completion_tokens = 0

    def __enter__(self) -> None:
        self._is_calling, self._has_responded, self._was_read = True, False, False

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._is_calling = False
        if connection := self._connection:
            self._connection, self._has_responded = None, bool(connection.status)
            was_taken = connection.status == 200 or not isinstance(error, Failure)
            self._was_read = was_taken and not (self._interruption and self._left_the_queue(self._interruption.kind))
            if error is None or connection.is_complete:
                self.prober.pools.completions.keep(connection)
            else:
                connection.close()
        if self._interruption and self._client.task.uncancel() == 0:
            raise self._interruption from None

    async def send(self, tenant: str | None, trace: Mapping[str, str]) -> Connection:
        """The connection to read the answer from, once its status says that all is well."""
        server, pool, protocol = self.prober.server, self.prober.pools.completions, self.request.protocol
        head = server.head(protocol.route) + header_lines(trace) if trace else server.head(protocol.route)
        idle = None if self._is_repeat else pool.reuse(server.address, tenant)
        self._connection = connection = idle or await pool.open(server.address, tenant)
        body = outgoing.body_for(self.request, self.endpoint, self._limit, self._asks_for_usage)
        status = await connection.send(head, server.encode(body))
        if status >= 300:
            failure = from_response(status, await connection.read_up_to(_MAX_ERROR_BYTES), connection.retry_after)
            if protocol.is_unserved(failure):
                raise Failure(Kind.UNSUPPORTED, f"HTTP {status}: the server does not serve {protocol.route}")
            raise failure
        if self.request.stream and self.endpoint.takes_usage_option is None:
            self.endpoint.takes_usage_option = self._asks_for_usage
        return connection

    def note_output(self) -> float:
        """The server is producing, whether or not the client gets to see it yet. Returns the silence that this ends."""
        now, earlier = self._clock.now(), self._last_output
        self._last_output = now
        self.endpoint.capacity.output(self.flight, now)
        return now - earlier

    def count(self, usage: Any, estimated_answer: int) -> None:
        """Add the tokens of the call that has just ended. `usage` is what the server reported, if anything."""
        usage = usage if type(usage) is dict else {}
        prompt, completion = count(usage.get("prompt_tokens")), count(usage.get("completion_tokens"))
        if prompt and (visit := self.flight.visit):
            visit.warmth.calibrate(self._need.prompt_tokens, prompt)
        if prompt or self._was_read:
            self._prompt_tokens += prompt or self._need.tokens_to_read
            self._completion_tokens += completion or estimated_answer
            self._is_estimate |= not prompt or (not completion and estimated_answer > 0)

    def try_again(self, failure: Failure) -> bool:
        """Prepare another call to the same server, if that may fare better. The client must have had nothing of it."""
        if self._interruption:
            return False
        self.is_finished = False
        if amended := self.request.protocol.amend(self.request, failure):
            self.request = amended
            return True
        if failure.kind is Kind.TOO_LONG:
            error = failure.error
            has_room = error and error.status != 413 and not _PROMPT_ALONE.search(f"{error.type} {error.message}")
            self._limit = limits.smaller_limit(self._need, self.endpoint, self._limit) if has_room else None
            return self._limit is not None
        if failure.kind is Kind.REJECTED and self._may_have_refused_usage():
            self._asks_for_usage = False
            return True
        if self._is_repeat:
            return False
        self._is_repeat, seconds = True, self._clock.now() - self.flight.started
        return retries.is_worth_repeating(self.endpoint, failure.kind, self._has_responded, seconds)

    def tick(self, now: float) -> None:
        flight, deadlines = self.flight, self.deadlines
        flight.paused = self._client.sending
        if now - flight.started >= deadlines.total:
            if flight.paused:
                self._client.dismiss(ClientLeft())
            self.interrupt(Failure(Kind.TIMEOUT, f"no complete answer in {deadlines.total:g} s"))
        elif flight.paused:
            self._last_output = now  # the server is silent only because the client is not reading
        elif now - self._last_output >= (patience := self._patience()):
            what = "the stream was silent for" if flight.answering else "no first token in"
            self.interrupt(Failure(Kind.TIMEOUT, f"{what} {patience:.3g} s"))

    def has_queued_too_long(self, now: float) -> bool:
        flight = self.flight
        return now - flight.started >= self.deadlines.move and self.endpoint.capacity.is_queued(flight)

    @property
    def is_interruptible(self) -> bool:
        """Not in the middle of a write, which could lose text."""
        return self._is_calling and not self._interruption and not self._client.sending

    def interrupt(self, failure: Failure) -> bool:
        """Fail the call from outside its task, if that is possible."""
        if not self.is_interruptible:
            return False
        self._interruption = failure
        self._client.task.cancel()
        return True

    def close(self, failure: Failure | None, now: float) -> AttemptRecord:
        """Free the slot. Call it once."""
        self.endpoint.end(self.flight, now)
        summary = failure.summary if failure else None
        read, written = self._prompt_tokens, self._completion_tokens
        return AttemptRecord(self.rung.name, read, written, self._is_estimate, summary, self.rung.charge(read, written))

    def _left_the_queue(self, why: Kind) -> bool:
        return why is Kind.MOVED or (why is Kind.YIELDED and self.endpoint.capacity.is_queued(self.flight))

    def _may_have_refused_usage(self) -> bool:
        """An API of an unknown kind may reject the `stream_options` that the router added."""
        is_unknown = self.endpoint.takes_usage_option is None and self.endpoint.engine == "openai"
        return is_unknown and self._asks_for_usage and not self.request.body.get("stream_options")

    def _patience(self) -> float:
        if self.is_finished:
            return _USAGE_SECONDS
        return self.deadlines.stall if self.flight.answering else self.deadlines.first_token
