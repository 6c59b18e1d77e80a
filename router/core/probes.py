"""What probes, canaries and failed requests mean for an endpoint. Busy is not dead."""

from enum import Enum, auto

from fallback_ladder.router.core.endpoint import SLOW_FACTOR, Endpoint
from fallback_ladder.router.core.health import State


class Result(Enum):
    PASSED = auto()
    FAILED = auto()  # refused, or answered as unhealthy
    LOST = auto()  # timed out, or the connection broke
    BUSY = auto()  # answered as overloaded


def wants_probes(endpoint: Endpoint) -> bool:
    """A hosted API is left alone while it works."""
    hosted = endpoint.is_balanced and endpoint.description is not None and endpoint.description.engine == "openai"
    return not (hosted and endpoint.health.state is State.UP)


def needs_repeat(endpoint: Endpoint, result: Result) -> bool:
    """Whether a probe's result counts only if an immediate repeat agrees."""
    return result is Result.LOST or (result is Result.FAILED and endpoint.is_balanced)


def fall(endpoint: Endpoint, problem: str, now: float) -> None:
    if endpoint.health.state is not State.DOWN:  # another rung may be using this URL well, with a key of its own
        endpoint.capacity.forget_server()
    endpoint.health.fail(now)
    endpoint.problem, endpoint.suspect, endpoint.stuck_since = problem, False, None


def judge_probe(endpoint: Endpoint, result: Result, problem: str, started: float, now: float) -> None:
    if result in (Result.PASSED, Result.BUSY):
        endpoint.health.probe_passed(now)
    elif result is Result.FAILED or endpoint.capacity.last_life < started:
        fall(endpoint, problem, now)


def wants_canary(endpoint: Endpoint, now: float) -> bool:
    if endpoint.suspect or endpoint.stuck_since is not None:
        return True
    if endpoint.health.state is State.DOWN and endpoint.health.reachable:
        return True
    return bool(endpoint.in_flight) and is_silent(endpoint, now) and wants_probes(endpoint)


def is_silent(endpoint: Endpoint, now: float) -> bool:
    return now - endpoint.capacity.quiet_since >= endpoint.timings.probe_timeout_seconds


def canary_patience(endpoint: Endpoint, timeouts_in_a_row: int) -> float:
    """Seconds to wait. A server that is down gets longer each time, since it may be loading its model."""
    timings = endpoint.timings
    patience = timings.probe_timeout_seconds * (SLOW_FACTOR if endpoint.is_cpu else 1)
    if endpoint.health.state is not State.DOWN or endpoint.in_flight:
        return patience
    return min(patience * 2.0 ** min(timeouts_in_a_row, 16), max(patience, timings.first_token_timeout_seconds))


def judge_canary(endpoint: Endpoint, result: Result, problem: str, started: float, now: float) -> bool:
    """Returns whether the server is hung, so that the attempts on it should move on."""
    capacity = endpoint.capacity
    endpoint.stuck_since = None
    if result is Result.PASSED or (result is Result.LOST and capacity.last_life >= started):
        capacity.alive(now)
        endpoint.health.canary_passed(now)
        if endpoint.health.state is not State.DOWN:
            endpoint.problem = None
    elif result is Result.BUSY:
        capacity.quiet_since = now
        if endpoint.health.state is State.DOWN:
            endpoint.health.reachable = False  # try again after the next probe
    elif result is Result.LOST and _may_have_queued(endpoint, started, now):
        endpoint.stuck_since = now
    else:
        fall(endpoint, problem, now)
        hung = result is Result.LOST and not endpoint.is_balanced
        capacity.quiet_since = now
        return hung
    return False


def _may_have_queued(endpoint: Endpoint, started: float, now: float) -> bool:
    """Whether requests that still have time can explain a canary's silence."""
    capacity = endpoint.capacity
    ahead = [flight for flight in capacity.flights if flight.started <= started]
    if any(not flight.answering and now < min(flight.excused_until, flight.due) for flight in ahead):
        return True
    slots = endpoint.description.slots if endpoint.description else None
    if endpoint.is_balanced or (slots and len(capacity.flights) + capacity.elsewhere < slots):
        return False
    if any(flight.paused for flight in ahead):
        return True
    if capacity.has_counter:
        return False
    return any(flight.opaque if flight.answering else now < flight.due for flight in ahead)
