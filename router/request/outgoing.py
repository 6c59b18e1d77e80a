"""The request as one particular server gets it."""

import re
from collections.abc import Mapping

from fallback_ladder.router.core.endpoint import Endpoint
from fallback_ladder.rungs.engines.identify import ENGINES
from fallback_ladder.rungs.engines.plain import Engine
from fallback_ladder.rungs.protocols.base import Json, Request
from fallback_ladder.rungs.protocols.generation import with_limit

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


def body_for(request: Request, endpoint: Endpoint, limit: int | None, asks_for_usage: bool) -> Json:
    """`limit` is the most tokens that the answer may have there."""
    body, engine = {**request.body, "model": endpoint.model}, engine_of(endpoint)
    if limit and limit != request.max_tokens:
        body = with_limit(body, limit)
    if limit and engine.old_limit_name:
        body["max_tokens"] = limit
    if asks_for_usage and isinstance(options := body.get("stream_options") or {}, dict):
        # The counts feed the metrics, and tell a continuation how much of the limit is left.
        body["stream_options"] = options | dict.fromkeys(engine.usage_options, True)
    return body
