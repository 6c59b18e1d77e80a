"""What one failed attempt says about its endpoint."""

from fallback_ladder.router.core.need import Reason
from fallback_ladder.router.request.attempt import Attempt
from fallback_ladder.rungs.transport.failure import Failure, Kind

_REASONS = {
    Kind.OVERLOADED: Reason.FULL,
    Kind.MOVED: Reason.FULL,
    Kind.TOO_LONG: Reason.TOO_LONG,
    Kind.REJECTED: Reason.REJECTED,
    Kind.TIMEOUT: Reason.TIMEOUT,
}


def blame(attempt: Attempt, failure: Failure, now: float) -> Reason:
    """Act on the endpoint, and give the reason for which the request passes it."""
    match failure.kind:
        case Kind.REFUSED:
            attempt.prober.fall(f"request failed: {failure.summary}")
        case Kind.OVERLOADED:
            attempt.endpoint.cool_off(failure.retry_after, now)
        case Kind.MOVED if attempt.endpoint.capacity.last_life < attempt.flight.started:
            attempt.prober.suspect(failure)
        case Kind.BROKEN | Kind.TIMEOUT | Kind.FAILED | Kind.MISCONFIGURED:
            attempt.prober.suspect(failure)
    return _REASONS.get(failure.kind, Reason.FAILED)
