"""The two completion routes: each request from its first byte to its log line."""

import asyncio
import logging
import random
import re

from starlette.types import Receive, Scope, Send

from fallback_ladder.router.http.client import Client, ClientLeft
from fallback_ladder.router.http.errors import ApiError, shutting_down
from fallback_ladder.router.live.registry import Registry
from fallback_ladder.router.observe.counters import Counters
from fallback_ladder.router.observe.journal import Journal
from fallback_ladder.router.request.body import parse_body, read_ask
from fallback_ladder.router.request.record import ANONYMOUS, Outcome, Record
from fallback_ladder.router.request.terms import read_terms
from fallback_ladder.router.request.walk import Walk

UPLOAD_SECONDS = 300.0
_REQUEST_ID = re.compile(rb"[\w.:-]{1,128}")

log = logging.getLogger(__name__)


class Completions:
    def __init__(self, registry: Registry, counters: Counters, journal: Journal, host_sets_request_id: bool) -> None:
        self.open = registry.open_requests
        self.is_closed = False
        self._walks: dict[Client, Walk] = {}
        self._registry, self._counters, self._journal = registry, counters, journal
        self._host_sets_request_id = host_sets_request_id
        self._now = registry.clock.now
        self._dice = random.Random()  # an id is no secret, and need not cost a system call

    async def serve(self, scope: Scope, receive: Receive, send: Send, chat: bool) -> None:
        client = Client(scope, receive, send)
        given = client.headers.get(b"x-request-id")
        request_id = given.decode() if given and _REQUEST_ID.fullmatch(given) else self._dice.randbytes(12).hex()
        record = Record(request_id, self._now())
        if not self._host_sets_request_id:
            client.common_headers.append((b"x-request-id", record.id.encode()))
        self.open[client] = record
        try:
            await self._answer(scope, client, record, chat)
        except asyncio.CancelledError:
            if client.dismissal is None or client.task.uncancel():
                raise  # the host cancelled it, as Ray Serve does when a client leaves
            await self._fail(client, record, client.dismissal)
        except Exception as error:
            await self._fail(client, record, error)
        finally:
            client.close()
            del self.open[client]
            self._counters.count(record)
            self._journal.request(record, client.status, self._now())

    def tick(self, now: float) -> None:
        for client, record in self.open.items():
            if walk := self._walks.get(client):
                walk.tick(now)
            elif now - record.started >= UPLOAD_SECONDS:
                client.dismiss(ApiError(408, "request_timeout", "The request body did not arrive in time."))
        for lane in {walk.lane for walk in self._walks.values()}:
            lane.line.serve(now)

    def abandon(self, url: str) -> None:
        for walk in self._walks.values():
            walk.abandon(url)

    def cut(self) -> None:
        for client in self.open:
            client.dismiss(shutting_down())

    async def _answer(self, scope: Scope, client: Client, record: Record, chat: bool) -> None:
        registry = self._registry
        if self.is_closed:
            raise shutting_down()
        keyring = registry.keyring
        key = keyring.identify(client.headers, scope)
        record.tenant = key.name if key else ANONYMOUS
        body = parse_body(await client.read_body())
        if registry.keyring is not keyring:  # the file changed during the upload
            key = registry.keyring.identify(client.headers, scope)
        lane = registry.lanes[registry.catalogue.resolve(body.get("model"), key)]
        record.ladder = lane.ladder.name
        terms = read_terms(client.headers, lane.ladder, key)
        ask = read_ask(body, chat, terms.allowed)
        record.stream = ask.need.stream
        walk = self._walks[client] = Walk(registry, lane, ask, terms, key.name if key else None, client, record)
        try:
            await walk.run()
        finally:
            del self._walks[client]

    async def _fail(self, client: Client, record: Record, error: Exception) -> None:
        client.dismissal = error  # nothing may cancel the last word
        if isinstance(error, ClientLeft):
            return
        if not isinstance(error, ApiError):
            log.error("Request %s failed inside the router", record.id, exc_info=error)
            error = ApiError(500, "internal_error", "The router failed on this request. Its log has the details.")
        if client.status:
            record.outcome = Outcome.BROKEN
        else:
            record.outcome = Outcome.REFUSED if error.status >= 500 else Outcome.REJECTED
        record.error = error.code if error.is_ours else None
        await client.fail(error)
