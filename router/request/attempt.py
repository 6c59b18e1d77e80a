"""One call to one server, with one classified outcome.

An attempt holds its slot from construction until `close`. Inside `with attempt:`, every way of failing comes out
as Failure. It has no timer of its own: the router calls `tend` ten times a second.
"""

from types import TracebackType

from fallback_ladder.router.core.ladder import RungState
from fallback_ladder.router.http.client import Client, ClientLeft
from fallback_ladder.router.live.prober import Prober
from fallback_ladder.router.request import outgoing
from fallback_ladder.router.request.body import Ask
from fallback_ladder.rungs.transport.connection import Connection, header_lines
from fallback_ladder.rungs.transport.failure import Failure, Kind, from_response

_MAX_ERROR_BYTES = 2**20
_STALE_SOCKET_SECONDS = 1.0  # a connection lost this soon was most likely closed while it lay idle
_USAGE_SECONDS = 2.0  # after the finish
_WORTH_REPEATING = (Kind.REFUSED, Kind.BROKEN, Kind.FAILED)


class Attempt:
    def __init__(self, rung: RungState, prober: Prober, ask: Ask, client: Client) -> None:
        self.rung, self.prober, self.endpoint, self.ask = rung, prober, prober.endpoint, ask
        self.is_finished = False  # the answer is complete, and only its usage may follow
        self._client, self._clock = client, prober.clock
        self._heard = self._clock.now()
        self.flight = self.endpoint.begin(ask.need, self._heard)
        self.deadlines = self.endpoint.deadlines(ask.need)
        self._limit = outgoing.answer_limit(ask.need, self.endpoint)
        self._connection: Connection | None = None
        self._is_repeat = False
        self._responded = False
        self._calling = False
        self._interruption: Failure | None = None
        self._closed = False

    def __enter__(self) -> None:
        self._calling = True

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._calling = False
        if connection := self._connection:
            self._connection, self._responded = None, bool(connection.status)
            if error is None or connection.is_complete:
                self.prober.pools.completions.keep(connection)
            else:
                connection.close()
        if self._interruption and self._client.task.uncancel() == 0:
            raise self._interruption from None

    async def send(self, trace: dict[str, str]) -> Connection:
        """The connection to read the answer from, once its status says that all is well."""
        server, pool = self.prober.server, self.prober.pools.completions
        head = server.head("/chat/completions" if self.ask.chat else "/completions") + header_lines(trace)
        idle = None if self._is_repeat else pool.reuse(server.address)
        self._connection = connection = idle or await pool.open(server.address)
        status = await connection.send(head, server.encode(outgoing.body_for(self.ask, self.endpoint, self._limit)))
        if status >= 300:
            raise from_response(status, await connection.read_up_to(_MAX_ERROR_BYTES), connection.retry_after)
        return connection

    def heard(self) -> float:
        """Real output arrived. Returns the seconds of silence that it ended."""
        now, earlier = self._clock.now(), self._heard
        self._heard = now
        self.endpoint.capacity.output(self.flight, now)
        return now - earlier

    def try_again(self, failure: Failure) -> bool:
        """Prepare a second call to the same server, if this failure may say nothing about it."""
        if self.flight.answering or self._interruption:
            return False
        if failure.kind is Kind.TOO_LONG:
            sent, self._limit = self._limit, outgoing.squeezed_limit(self.ask.need, self.endpoint)
            return self._limit != sent
        if self._is_repeat:
            return False
        self._is_repeat = True  # so it gets a fresh connection
        if self.endpoint.is_balanced:
            return failure.kind in _WORTH_REPEATING
        is_early = self._clock.now() - self.flight.started < _STALE_SOCKET_SECONDS
        return failure.kind is Kind.BROKEN and not self._responded and is_early

    def tick(self, now: float) -> None:
        flight, deadlines = self.flight, self.deadlines
        flight.paused = self._client.sending
        if now - flight.started >= deadlines.total:
            if flight.paused:
                self._client.dismiss(ClientLeft())
            self.interrupt(Failure(Kind.TIMEOUT, f"no complete answer in {deadlines.total:g} s"))
        elif flight.paused:
            self._heard = now  # the silence is the client's doing
        elif now - self._heard >= (patience := self._patience()):
            what = "the stream was silent for" if flight.answering else "no first token in"
            self.interrupt(Failure(Kind.TIMEOUT, f"{what} {patience:.3g} s"))

    def has_queued_too_long(self, now: float) -> bool:
        flight = self.flight
        return now - flight.started >= self.deadlines.move and self.endpoint.capacity.is_queued(flight)

    def interrupt(self, failure: Failure) -> bool:
        """Fail the call from outside its task; never in the middle of a write, which could lose text."""
        if not self._calling or self._interruption or self._client.sending:
            return False
        self._interruption = failure
        self._client.task.cancel()
        return True

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.endpoint.end(self.flight, self._clock.now())

    def _patience(self) -> float:
        if self.is_finished:
            return _USAGE_SECONDS
        return self.deadlines.stall if self.flight.answering else self.deadlines.first_token
