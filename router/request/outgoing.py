"""The request as one particular server gets it."""

import re
from collections.abc import Mapping

from fallback_ladder.router.core import limits
from fallback_ladder.router.core.endpoint import Endpoint
from fallback_ladder.router.core.need import Need
from fallback_ladder.rungs.adapt.adapter import Adapter, lacking_feature
from fallback_ladder.rungs.adapt.demands import demand_of
from fallback_ladder.rungs.engines.identify import ENGINES
from fallback_ladder.rungs.engines.plain import Ask, Engine
from fallback_ladder.rungs.protocols.base import Json, Request
from fallback_ladder.rungs.protocols.generation import limit_of, with_limit
from fallback_ladder.rungs.transport.failure import Failure, Kind

_PROMPT_ALONE = re.compile(r"even without any output|exceed_context_size")  # vLLM and llama.cpp: no limit would fit
_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}(-[!-~]{1,200})?")
_TRACESTATE = re.compile(rb"[ -~]{1,512}")


def trace_headers(headers: Mapping[bytes, bytes]) -> dict[str, str]:
    """The only headers of a client's that reach a server."""
    parent = headers.get(b"traceparent")
    if not (parent and _TRACEPARENT.fullmatch(parent)):
        return {}
    state = headers.get(b"tracestate", b"")
    return {"traceparent": parent.decode()} | ({"tracestate": state.decode()} if _TRACESTATE.fullmatch(state) else {})


def engine_of(endpoint: Endpoint) -> Engine:
    return ENGINES[endpoint.engine]


class Outgoing:
    """One attempt's request, in the form that its server is to get. A refusal may lead to another form."""

    def __init__(self, request: Request, endpoint: Endpoint, need: Need, now: float) -> None:
        self.request, self.engine = request, engine_of(endpoint)
        self.changes: list[str] = []  # what the client is told was adapted. It is final once the server has answered
        self.part: slice | None = None  # of a batch that is too large for one call
        self.adapter = Adapter(self.engine, endpoint.upstream.rules, endpoint.lessons, now, endpoint.is_cpu)
        self._endpoint, self._need = endpoint, need
        self._limit = need.max_tokens and limits.first_limit(need, endpoint)
        self.demand = None
        if request.features and request.protocol.prompt_field == "messages":
            self.demand = demand_of(request.body, bool(endpoint.description and endpoint.description.simulated))

    async def vet(self, tenant: str | None, ask: Ask) -> None:
        """For an engine that `needs_vetting`. Raises Failure."""
        stated = self._endpoint.description
        tokens = stated and await self.engine.vet(ask, self.request.protocol.route, self._body(tenant), stated)
        # An answer that outgrew the context would push the start of the prompt out of it.
        if stated and tokens and not stated.is_guess and (room := (stated.context_tokens or 0) - tokens) > 0:
            self._limit = min(self._limit or room, room)

    def next_call(self, tenant: str | None) -> tuple[bytes, bytes]:
        """The start of the next call's head, and its body."""
        server, engine, route = self._endpoint.upstream, self.engine, self.request.protocol.route
        head = server.head_for("POST", engine.url(server, route)) if route in engine.root_routes else server.head(route)
        return head, server.encode(engine.rephrase(route, self._body(tenant)))

    def refusal(self, failure: Failure) -> Failure:
        """What an error status means for this request."""
        request, error = self.request, failure.error
        if error and request.protocol.is_unserved(failure):
            return Failure(Kind.UNSUPPORTED, f"HTTP {error.status}: the server does not serve {request.protocol.route}")
        if error and failure.kind is not Kind.FINAL and (feature := lacking_feature(error, request.features)):
            return Failure(Kind.UNSUPPORTED, f"HTTP {error.status}: the model takes no {feature}")
        return failure

    def amend(self, failure: Failure) -> bool:
        """Change the request, if another form of it may get past this failure on the same server."""
        if amended := self.request.protocol.amend(self.request, failure):
            self.request = amended
            return True
        if failure.kind is Kind.TOO_LONG:
            error = failure.error
            has_room = error and error.status != 413 and not _PROMPT_ALONE.search(f"{error.type} {error.message}")
            self._limit = limits.smaller_limit(self._need, self._endpoint, self._limit) if has_room else None
            return self._limit is not None
        return self.adapter.amend(failure)

    def is_clients_mistake(self, failure: Failure) -> bool:
        return not self.adapter.is_about_a_hint(failure)

    def _body(self, tenant: str | None) -> Json:
        request, limit, engine = self.request, self._limit, self.engine
        body = {**request.body, "model": self._endpoint.model}
        if request.batch_tokens:
            field = request.protocol.prompt_field
            return body | {field: body[field][self.part]} if self.part else body
        if limit and limit != request.max_tokens:
            body = with_limit(body, limit)
        if limit and engine.old_limit_name:
            body["max_tokens"] = limit
        if request.stream and isinstance(options := body.get("stream_options") or {}, dict):
            # The counts feed the metrics, and tell a continuation how much of the limit is left.
            body["stream_options"] = options | dict.fromkeys(engine.usage_options, True)
        if "messages" in body and request.protocol.prompt_field != "messages":
            return body  # a stray field, which nothing has checked, must not be rewritten as a history
        body = self.adapter.apply(body, (tenant, self._endpoint.model))
        self.changes[:] = self.adapter.changes
        if limit != request.max_tokens and request.max_tokens and limit_of(body) == limit:
            self.changes.append(f"max_tokens={limit}")
        return body
