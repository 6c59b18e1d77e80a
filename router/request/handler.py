"""Each request that goes down a ladder, from its first byte to its log line."""

import asyncio
import logging
import math
import random
import re
from collections.abc import Callable

from msgspec.structs import replace
from starlette.types import Receive, Scope, Send

from fallback_ladder.router.dialects.responses import Responses
from fallback_ladder.router.http.auth import Keyring, position_of
from fallback_ladder.router.http.body import UPLOAD_SECONDS, BodyBudget
from fallback_ladder.router.http.client import Client, ClientLeft
from fallback_ladder.router.http.errors import ApiError, internal_error, invalid, shutting_down, upload_timeout
from fallback_ladder.router.live.registry import Registry
from fallback_ladder.router.request.apis import Api, wrong_task
from fallback_ladder.router.request.driver import Driver
from fallback_ladder.router.request.history import Histories
from fallback_ladder.router.request.outbox import Outbox, StreamOutbox
from fallback_ladder.router.request.pacing import Pacer
from fallback_ladder.router.request.record import ANONYMOUS, NONE, Outcome, Record, Trace, Tracer
from fallback_ladder.router.request.source import Source
from fallback_ladder.router.request.stream_driver import StreamDriver
from fallback_ladder.router.request.terms import Catalogue, read_terms, reread_terms
from fallback_ladder.rungs.config import Settings
from fallback_ladder.rungs.opaque import Opaque
from fallback_ladder.rungs.protocols.base import InvalidRequest
from fallback_ladder.rungs.protocols.chat import CHAT

_REQUEST_ID = re.compile(rb"[\w.:-]{1,128}")
_NO_SOURCE = Source(NONE, False, "")
_ENDING = ClientLeft()

log = logging.getLogger(__name__)


class OpenRequest(Opaque):
    """What the handler knows of one request so far."""

    id: str
    scope: Scope
    client: Client
    outbox: Outbox
    started: float  # by the deadline clock
    arrived: float  # in real time
    blocked_since: float | None = None  # while the client does not keep up with its answer
    ladder: str = NONE
    tenant: str = NONE
    driver: Driver | None = None
    outcome: Outcome = Outcome.CANCELLED
    error: str | None = None
    key_position: int | None = None
    trace: Trace | None = None

    def tick(self, now: float) -> None:
        if (driver := self.driver) is None:
            if now - self.started >= UPLOAD_SECONDS:
                self.client.dismiss(upload_timeout())
            return
        self.client.watch()
        driver.tick(now)
        if not self.client.sending:
            self.blocked_since = None
        elif self.blocked_since is None:
            self.blocked_since = now
        elif now - self.blocked_since >= driver.live.ladder.policy.request_timeout_seconds:
            self.client.dismiss(ClientLeft())

    def record(self, ended: float) -> Record:
        trace_id, seconds = self.trace.id if self.trace else None, ended - self.arrived
        known = (self.id, self.ladder, self.tenant, self.outcome, self.outbox.status, self.error, seconds)
        if (driver := self.driver) is None:
            return Record(*known, self.arrived, self.key_position, trace_id)
        source, first_token, terms = driver.source or _NO_SOURCE, driver.first_token, driver.terms
        return Record(  # by position, since matching so many names would be most of the cost
            *known,
            self.arrived,
            self.key_position,
            trace_id,
            source.rung,
            source.degraded,
            source.resumed_from,
            driver.request.stream,
            first_token and (first_token[0], first_token[1] - self.arrived),
            driver.waited,
            driver.walk.reasons,
            driver.attempts,
            terms.trace.get("traceparent"),
            terms.claim.priority.label if terms.claim.tenant.name or terms.claim.is_low else None,
            driver.waits,
        )


class Handler:
    def __init__(
        self, registry: Registry, histories: Histories, on_end: Callable[[Record], None], host_sets_request_id: bool
    ) -> None:
        self.open: dict[OpenRequest, None] = {}  # oldest first
        self.is_draining = False  # it still serves what comes, but is no longer ready
        self.is_cut = False
        self.tracer: Tracer | None = None
        self._registry, self._clock, self._on_end = registry, registry.clock, on_end
        self._host_sets_request_id = host_sets_request_id
        self.budget, self.histories = BodyBudget(), histories
        self._pacer = Pacer(self.open)
        self._random = random.Random()  # an id is no secret, and need not cost a system call

    def configure(self, settings: Settings, is_vetted: bool) -> None:
        self.keyring, self.catalogue = Keyring(settings, is_vetted), Catalogue(settings)
        self.budget.configure(settings.keys)
        self.histories.configure(settings)
        for opened in sorted(self.open, key=_place_in_line):
            if opened.driver:
                try:
                    self._resolve_again(opened, opened.driver)
                except ApiError as error:
                    opened.driver.bar(error)

    async def serve(self, scope: Scope, receive: Receive, send: Send, api: Api) -> None:
        client = Client(scope, receive, send, self.budget)
        given = (header := client.headers.get(b"x-request-id")) and _REQUEST_ID.fullmatch(header)
        request_id = given[0].decode() if given else self._random.getrandbits(96).to_bytes(12).hex()
        headers = [] if self._host_sets_request_id else [(b"x-request-id", request_id.encode())]
        outbox = Outbox(client, api.dialect(), headers)
        opened = OpenRequest(request_id, scope, client, outbox, self._clock.now(), self._clock.real())
        if self.tracer:
            opened.trace = self.tracer.begin(client.headers, api.protocol.route)
        self.open[opened] = None
        try:
            opened.driver = await self._admit(scope, opened, api)
            opened.driver.trace = opened.trace
            opened.outcome = await opened.driver.run()
        except asyncio.CancelledError:
            if client.dismissal is None or client.task.uncancel():
                raise  # the host cancelled it, as Ray Serve does when a client leaves
            await self._fail(opened, client.dismissal)
        except Exception as error:
            await self._fail(opened, error)
        finally:
            client.close()
            del self.open[opened]
            self._on_end(record := opened.record(self._clock.real()))
            if opened.trace:
                opened.trace.end(record)

    def tick(self, now: float) -> None:
        """Check every open request's deadlines. One whose check raises is ended, and the others are still checked."""
        for opened in self.open:
            try:
                opened.tick(now)
            except Exception as error:
                opened.client.dismiss(error)

    def cut(self) -> None:
        self.is_cut = True
        for opened in self.open:
            opened.client.dismiss(shutting_down())

    async def _admit(self, scope: Scope, opened: OpenRequest, api: Api) -> Driver:
        """Check the key, read the body and the terms, and choose the ladder."""
        if self.is_cut:
            raise shutting_down()
        client, outbox, keyring = opened.client, opened.outbox, self.keyring
        key = keyring.identify(client.headers, scope)
        opened.tenant = key.name if key else ANONYMOUS
        opened.key_position = position_of(key, client.headers) if key else None
        sent = await client.read_json(key)
        if type(outbox.dialect) is Responses:
            sent = await self.histories.complete(
                sent, outbox.dialect, self.keyring.identify(client.headers, scope), client
            )
        body = outbox.dialect.read(sent)
        if self.keyring is not keyring:  # the file changed during the upload
            key = self.keyring.identify(client.headers, scope)
        live = self._registry.live[self.catalogue.resolve(body.get("model"), key)]
        ladder, ladders = live.ladder, self._registry.ladders
        opened.ladder = ladder.name
        if api.protocol.task != ladder.config.task:
            raise wrong_task(ladder.name, ladder.config.task)
        terms = read_terms(client.headers, ladder, key, ladders.tenants)
        terms.fills_cache &= sent.get("store") is not False
        try:
            request = api.protocol.read(body)
        except InvalidRequest as mistake:
            raise invalid(mistake.message, mistake.param) from None
        outbox.dialect.prompt_tokens = request.prompt_tokens
        if client.large_body:
            request = replace(request, sent=client.large_body if api.protocol is CHAT and body is sent else b"")
            client.large_body = None
        if not request.stream:
            return Driver(live, ladders.queue, request, terms, outbox)
        stream = StreamOutbox(outbox, request, terms.hold, self._clock, opened.started)
        return StreamDriver(live, ladders.queue, request, terms, stream, self._pacer)

    def _resolve_again(self, opened: OpenRequest, driver: Driver) -> None:
        """By its key and model name, under a new file. If that has no such ladder, it finishes under the old one."""
        headers, request, live = opened.client.headers, driver.request, driver.live
        key = self.keyring.identify(headers, opened.scope)
        if key and not key.store:
            opened.outbox.dialect.keep = None
        if self.catalogue.has(model := request.body.get("model")):
            found = self._registry.live[self.catalogue.resolve(model, key)]
            live = found if found.ladder.config.task == request.protocol.task else live
        driver.reload(live, reread_terms(driver.terms, headers, live.ladder, key, self._registry.ladders))
        opened.ladder = live.ladder.name

    async def _fail(self, opened: OpenRequest, error: Exception) -> None:
        opened.client.dismissal = _ENDING  # so that no other can cancel this task while it sends the error
        if not isinstance(error, ApiError | ClientLeft):
            log.error("Request %s failed inside the router", opened.id, exc_info=error)
        error.__traceback__ = None  # its frames would keep the request's body until the next garbage collection
        if isinstance(error, ClientLeft):
            return
        error = error if isinstance(error, ApiError) else internal_error()
        has_output = opened.driver is not None and opened.driver.first_token is not None
        opened.outcome = Outcome.BROKEN if has_output else Outcome.REFUSED if error.status >= 500 else Outcome.REJECTED
        opened.error = error.code if error.is_ours else None
        await opened.outbox.fail(error)


def _place_in_line(opened: OpenRequest) -> float:
    waiter = opened.driver and opened.driver.walk.waiter
    return waiter.arrival if waiter else math.inf
