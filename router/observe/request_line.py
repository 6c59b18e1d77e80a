"""A request's line in the log."""

from collections.abc import Mapping, Sequence
from datetime import datetime

import msgspec
from msgspec import UNSET, UnsetType

from fallback_ladder.router.request.record import NONE, AttemptRecord, Record

LOG_FORMAT = 2  # of the lines that `ladder report` adds up. Those of format 1 have no `format`
_NO_ATTEMPT = AttemptRecord(NONE, 0, 0, False)


class _AttemptLine(msgspec.Struct, gc=False):
    rung: str
    server: str
    pod: str | None
    model: str | None
    upstream_id: str | None
    prompt_tokens: int
    completion_tokens: int
    estimated: bool
    failure: str | None
    cost: float | None


class _RequestLine(msgspec.Struct, gc=False):
    """A field that is `UNSET` is left out."""

    time: datetime
    event: str
    format: int
    id: str
    ladder: str
    tenant: str
    rung: str
    outcome: str
    status: int | None
    stream: bool
    degraded: bool
    reasons: Mapping[str, str]
    seconds: float
    first_token_seconds: float | None
    waited_seconds: float
    prompt_tokens: int
    completion_tokens: int
    attempts: list[_AttemptLine]
    priority: str | UnsetType
    key_position: int | UnsetType
    trace_id: str | UnsetType
    traceparent: str | UnsetType
    failures: list[str] | UnsetType = UNSET
    resumed_from: Sequence[str] | UnsetType = UNSET
    error: str | UnsetType | None = UNSET
    estimated: bool | UnsetType = UNSET
    cost: float | UnsetType = UNSET


def request_line(at: datetime, record: Record) -> _RequestLine:
    attempts = record.attempts
    first = attempts[0] if attempts else _NO_ATTEMPT
    line = _RequestLine(  # by position, since matching so many names would be most of the cost
        at,
        "request",
        LOG_FORMAT,
        record.id,
        record.ladder,
        record.tenant,
        record.rung,
        record.outcome,
        record.status,
        record.stream,
        record.degraded,
        record.reasons,
        _rounded(record.seconds),
        record.first_token and _rounded(record.first_token[1]),
        record.waited and _rounded(record.waited),
        first.prompt_tokens,
        first.completion_tokens,
        [],
        record.priority or UNSET,
        record.key_position or UNSET,
        record.trace_id or UNSET,
        record.traceparent or UNSET,
    )
    for one in attempts:
        model, counts = one.upstream_model or one.model, (one.prompt_tokens, one.completion_tokens, one.estimated)
        line.attempts.append(
            _AttemptLine(one.rung, one.server, one.pod, model, one.upstream_id, *counts, one.failure, one.cost)
        )
        if one.estimated:
            line.estimated = True
        if one.cost is not None:
            line.cost = round((line.cost or 0) + one.cost, 12)
    if record.error or len(attempts) > 1 or first.failure or (attempts and first.rung != record.rung):
        _add_setbacks(line, record)
    return line


def _rounded(seconds: float) -> float:
    return round(seconds * 10_000) / 10_000  # `round(seconds, 4)` works on decimal digits, and is far slower


def _add_setbacks(line: _RequestLine, record: Record) -> None:
    """For a request that did not simply end on its first attempt."""
    attempts = record.attempts
    # A later attempt's prompt may hold part of the answer, so the first that a server counted is the client's own.
    prompts = [attempt for attempt in attempts if attempt.prompt_tokens]
    exact = [attempt for attempt in prompts if not attempt.estimated and not record.resumed_from]
    line.prompt_tokens = (exact or prompts)[0].prompt_tokens if prompts else 0
    line.completion_tokens = sum(attempt.completion_tokens for attempt in attempts)
    line.failures = [f"{attempt.rung}: {attempt.failure}" for attempt in attempts if attempt.failure]
    line.resumed_from, line.error = record.resumed_from, record.error
