"""What one failed call means: whether to repeat it, whom to blame, and whether a broken stream may go on."""

from enum import Enum, auto

from fallback_ladder.router.core.capacity import Flight
from fallback_ladder.router.core.endpoint import Endpoint
from fallback_ladder.router.core.need import Reason
from fallback_ladder.rungs.config import Policy
from fallback_ladder.rungs.transport.failure import Kind

MAX_RESUMPTIONS = 16
_STALE_SOCKET_SECONDS = 1.0  # a connection lost this soon was most likely closed while it lay idle
_WORTH_REPEATING = (Kind.REFUSED, Kind.BROKEN, Kind.FAILED)
_SUSPICIOUS = (Kind.BROKEN, Kind.TIMEOUT, Kind.FAILED, Kind.MISCONFIGURED)
_REASONS = {
    Kind.OVERLOADED: Reason.FULL,
    Kind.MOVED: Reason.FULL,
    Kind.YIELDED: Reason.FULL,
    Kind.TOO_LONG: Reason.TOO_LONG,
    Kind.REJECTED: Reason.REJECTED,
    Kind.TIMEOUT: Reason.TIMEOUT,
    Kind.OURS: Reason.ROUTER_BUSY,
    Kind.UNSUPPORTED: Reason.UNSUPPORTED,
}


class Blame(Enum):
    """What becomes of the endpoint."""

    NONE = auto()
    FULL = auto()  # it gets nothing for a while
    SUSPECT = auto()  # the request may be at fault, so a canary decides
    DOWN = auto()


def is_worth_repeating(endpoint: Endpoint, kind: Kind, has_responded: bool, seconds: float) -> bool:
    """Whether a call that failed after `seconds` deserves one more on a fresh connection, at nobody's cost."""
    if endpoint.is_balanced:  # the next connection may reach another server
        return kind in _WORTH_REPEATING
    return kind is Kind.BROKEN and not has_responded and seconds < _STALE_SOCKET_SECONDS


def blame(endpoint: Endpoint, flight: Flight, kind: Kind) -> Blame:
    if kind is Kind.REFUSED:
        return Blame.DOWN
    if kind is Kind.OVERLOADED:
        return Blame.FULL
    is_silent_queue = kind is Kind.MOVED and endpoint.capacity.last_life < flight.started
    return Blame.SUSPECT if kind in _SUSPICIOUS or is_silent_queue else Blame.NONE


def reason_for(kind: Kind) -> Reason:
    """Why the request passes the endpoint by."""
    return _REASONS.get(kind, Reason.FAILED)


def resume_obstacle(policy: Policy, resumptions: int) -> str | None:
    """Why a stream that has already been resumed so many times may not be resumed again."""
    if policy.resume == "never":
        return "this ladder has `resume: never`"
    return "it has broken too often" if resumptions >= MAX_RESUMPTIONS else None
