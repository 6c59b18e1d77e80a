"""The request as one particular server gets it."""

import re
from collections.abc import Mapping
from typing import Any

from fallback_ladder.router.core.endpoint import Endpoint
from fallback_ladder.router.core.need import LIMIT_FIELDS, Need
from fallback_ladder.router.request.body import Ask
from fallback_ladder.rungs.engines.identify import ENGINES
from fallback_ladder.rungs.engines.plain import Engine

_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}(-[!-~]{1,200})?")
_TRACESTATE = re.compile(rb"[ -~]{1,512}")
_SHORTEST_ANSWER_TOKENS = 16


def trace_headers(headers: Mapping[bytes, bytes]) -> dict[str, str]:
    """The only headers of a client's that reach a server."""
    parent = headers.get(b"traceparent")
    if not (parent and _TRACEPARENT.fullmatch(parent)):
        return {}
    state = headers.get(b"tracestate", b"")
    return {"traceparent": parent.decode()} | ({"tracestate": state.decode()} if _TRACESTATE.fullmatch(state) else {})


def engine_of(endpoint: Endpoint) -> Engine:
    return ENGINES[endpoint.description.engine if endpoint.description else "openai"]


def body_for(ask: Ask, endpoint: Endpoint, limit: int | None) -> dict[str, Any]:
    """`limit` is the most tokens that the answer may have there."""
    body, engine = {**ask.body, "model": endpoint.model}, engine_of(endpoint)
    if limit != ask.need.max_tokens:
        body.update({name: limit for name in LIMIT_FIELDS if body.get(name) is not None})
    if limit and engine.old_limit_name:
        body["max_tokens"] = limit
    if ask.need.stream and engine.usage_options and isinstance(options := body.get("stream_options") or {}, dict):
        # The counts feed the metrics, and tell a continuation how much of the budget is left.
        body["stream_options"] = options | dict.fromkeys(engine.usage_options, True)
    return body


def answer_limit(need: Need, endpoint: Endpoint) -> int | None:
    """The request's own limit, unless that cannot possibly fit."""
    context = endpoint.context_tokens
    if need.max_tokens and context and need.max_tokens > context - need.fewest_prompt_tokens:
        return squeezed_limit(need, endpoint)
    return need.max_tokens


def squeezed_limit(need: Need, endpoint: Endpoint) -> int | None:
    """A limit that should fit beside the prompt, for a server that counts both against its context."""
    if need.max_tokens and (context := endpoint.context_tokens):
        for prompt in (need.most_prompt_tokens, need.prompt_tokens, need.fewest_prompt_tokens):
            if context - prompt >= _SHORTEST_ANSWER_TOKENS:
                return min(need.max_tokens, context - prompt)
    return need.max_tokens
