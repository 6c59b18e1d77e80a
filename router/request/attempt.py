"""One request's stay on one endpoint."""

import asyncio
import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from types import TracebackType
from typing import Any

from fallback_ladder.router.core import retries
from fallback_ladder.router.core.endpoint import Endpoint
from fallback_ladder.router.core.lease import Lease
from fallback_ladder.router.http.client import Client
from fallback_ladder.router.live.ladder import LiveLadder
from fallback_ladder.router.request.outgoing import Outgoing
from fallback_ladder.router.request.record import AttemptRecord
from fallback_ladder.rungs.codec import count, dumps
from fallback_ladder.rungs.config.values import shown_url
from fallback_ladder.rungs.opaque import Opaque
from fallback_ladder.rungs.protocols.base import Json
from fallback_ladder.rungs.protocols.usage import stated_tokens, tokens_of_answer
from fallback_ladder.rungs.transport.connection import Address, Connection, header_lines
from fallback_ladder.rungs.transport.failure import Failure, Kind, from_response
from fallback_ladder.rungs.transport.upstream import Page

_MAX_ERROR_BYTES, _MAX_VETTING_BYTES = 2**20, 64 * 2**20
_NAME = re.compile(r"[!-~]{1,200}")
_OUR_DOING = (Kind.MOVED, Kind.YIELDED, Kind.OURS)


class Attempt(Opaque):
    """The calls that one lease is used for: one, or more if `try_again` says so.

    - A call runs inside `with attempt:`, and every way of failing comes out of that as a Failure.
    - It has no timer of its own. The walk interrupts it, which fails its connection.
    - However it ends, the lease gets the tokens that the server read and wrote.
    """

    lease: Lease
    endpoint: Endpoint
    outgoing: Outgoing
    _live: LiveLadder
    _client: Client
    _started: float  # in real time
    _shown: tuple[str, str | None] | None  # as in `LiveLadder.servers`, when it began
    answer: Any = None  # the current call's, if it came whole, whether or not it can be used
    connected_at: float = -math.inf  # when the newest of its connections was opened
    finish_reasons: Sequence[str] = ()
    _connection: Connection | None = None
    _connecting: asyncio.Timeout | None = None
    _interruption: Failure | None = None
    _is_calling: bool = False
    _is_repeat: bool = False
    _has_responded: bool = False
    _was_read: bool = False
    _is_estimate: bool = False
    _upstream_id: Any = None
    _upstream_model: Any = None
    _first_output: float | None = None

    def __enter__(self) -> None:
        self._is_calling, self._has_responded, self._was_read, self.answer = True, False, False, None

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._is_calling = False
        if connection := self._connection:
            self._connection, self._has_responded = None, bool(connection.status)
            was_taken = connection.status == 200 or not isinstance(error, Failure)
            self._was_read = was_taken and not (self._interruption and self._left_the_queue(self._interruption.kind))
            if error is None or connection.is_complete:
                self._live.pools.completions.keep(connection)
            else:
                connection.close()
        if self._interruption and (error is None or isinstance(error, Failure)):
            raise self._interruption from None

    async def send(
        self, tenant: str | None, trace: Mapping[str, str], question: tuple[bytes, bytes] | None = None
    ) -> Connection:
        """The connection to read the answer from, once its status says that all is well.

        A batch that goes in parts calls this again, once it has read the last part's answer. `question` is the head
        and the body of a call to make in place of the request's own.
        """
        if self.outgoing.engine.needs_vetting and not question:
            await self.outgoing.vet(tenant, partial(self._ask, tenant))
        address, pool = self.endpoint.upstream.address, self._live.pools.completions
        if self._connection:
            pool.keep(self._connection)
            self._connection = None
        head, body = question or self.outgoing.next_call(tenant)
        idle = None if self._is_repeat else pool.reuse(address, tenant)
        self._connection = connection = idle or await self._connect(address, tenant)
        if connection.opened_at > self.connected_at:
            self.connected_at = connection.opened_at
        if self._interruption:
            raise self._interruption
        sending = connection.send(head + header_lines(trace) if trace else head, body)
        del body  # or it would be kept for as long as the server takes
        if (status := await sending) >= 300:
            error = await connection.read_up_to(_MAX_ERROR_BYTES)
            failure = from_response(status, error, connection.retry_after)
            raise failure if question else self.outgoing.refusal(failure)
        return connection

    async def _ask(self, tenant: str | None, path: str, body: Json) -> Any:
        """A question about the request, under the attempt's own deadlines."""
        server = self.endpoint.upstream
        connection = await self.send(tenant, {}, (server.head_for("POST", server.root(path)), dumps(body)))
        if len(answer := await connection.read_up_to(_MAX_VETTING_BYTES)) > _MAX_VETTING_BYTES:
            raise Failure(Kind.FAILED, f"the answer from {path} is too large")
        return Page(answer, {}).json()

    def note_output(self) -> float:
        """The server is producing, whether or not the client gets to see it yet. Returns the silence that this ends."""
        self._first_output = self._first_output or self._live.clock.real()
        return self.lease.output(self._live.clock.now())

    def note_origin(self, answer: Json) -> None:
        """From a whole answer or a stream's first chunks, before the router has changed them."""
        self._upstream_id, self._upstream_model = answer.get("id"), answer.get("model")

    def count_whole(self, answer: Any) -> None:
        usage = answer.get("usage") if type(answer) is dict else None
        self.count(usage, stated := stated_tokens(usage) or 0, stated or tokens_of_answer(answer))

    def count(self, usage: Any, stated: int, written: int) -> None:
        """Add the tokens of one answer. Its usage has `stated` how many were `written`, or that is an estimate."""
        prompt = count(usage.get("prompt_tokens")) if type(usage) is dict else None
        if prompt and (visit := self.lease.flight.visit):
            visit.warmth.calibrate(self.lease.need.prompt_tokens, prompt)
        if prompt or self._was_read:
            self.lease.prompt_tokens += prompt or self.lease.need.tokens_to_read
            self.lease.answer_tokens += written
            self._is_estimate |= not prompt or written != stated

    def try_again(self, failure: Failure) -> bool:
        """Prepare another call to the same server, if that may fare better. The client must have had nothing of it."""
        if self._interruption:
            return False
        self.lease.is_finished = False
        if self.outgoing.amend(failure):
            return True
        if self._is_repeat:
            return False
        self._is_repeat, seconds = True, self._live.clock.now() - self.lease.flight.started
        return retries.is_worth_repeating(self.endpoint, failure.kind, self._has_responded, seconds)

    @property
    def is_interruptible(self) -> bool:
        """Not in the middle of a write, which could lose text."""
        return self._is_calling and not self._interruption and not self._client.sending

    def interrupt(self, failure: Failure) -> bool:
        """Fail the call from outside its task, if that is possible."""
        if not self.is_interruptible:
            return False
        self._interruption = failure
        if self._connection:
            self._connection.interrupt(failure)
        elif self._connecting:
            self._connecting.reschedule(0)
        return True

    def record(self, failure: Failure | None) -> AttemptRecord:
        """Once the lease has been released."""
        lease, summary = self.lease, failure.summary if failure else None
        server, pod = self._shown or (shown_url(self.endpoint.url), None)
        return AttemptRecord(
            lease.rung.name,
            lease.prompt_tokens,
            lease.answer_tokens,
            self._is_estimate,
            summary,
            lease.cost,
            server,
            pod,
            self.endpoint.engine,
            model := lease.origin.model,
            self._as_name(self._upstream_id),
            model if self._upstream_model == model else self._as_name(self._upstream_model),
            self.finish_reasons,
            failure.kind.name.lower() if failure and failure.kind not in _OUR_DOING else None,
            lease.need.is_resumed,
            self._started,
            self._first_output,
            self._live.clock.real(),
        )

    def _as_name(self, value: Any) -> str | None:
        """A server may put anything in these fields, and they are logged."""
        return self._live.scrub(value) if type(value) is str and _NAME.fullmatch(value) else None

    async def _connect(self, address: Address, tenant: str | None) -> Connection:
        try:
            async with asyncio.timeout(None) as self._connecting:
                return await self._live.pools.completions.open(address, tenant)
        except TimeoutError:
            assert self._interruption
            raise self._interruption from None
        finally:
            self._connecting = None

    def _left_the_queue(self, why: Kind) -> bool:
        return why is Kind.MOVED or (why is Kind.YIELDED and self.lease.server.is_queued(self.lease.flight))
