"""Who gets a server's room when there is too little. It applies only to requests that have a claim.

- Room is kept for a tenant that has just been turned away, if that tenant goes before the one who asks now.
- A server's queue is never full for a request on account of those of a worse priority, so they are shed first.
- While better requests are about, `low` adds nothing to the server's own queue, where no priority applies.
- A better request that finds the server full, or cannot start there, takes the place of a `low` one, which yields.
- `normal` requests leave the server's queue when a `high` one has spent half of `max_queue_seconds` in it. If a burst
  has made that queue twice as long as it should be, any tenant's requests leave it for those that go before them.
"""

from collections.abc import Iterable
from itertools import accumulate

from fallback_ladder.router.core.capacity import ASSUMED_RATE, Capacity, Flight
from fallback_ladder.router.core.endpoint import TYPICAL_ANSWER_TOKENS, Endpoint
from fallback_ladder.router.core.ladder import Ladders, RungState
from fallback_ladder.router.core.need import Need
from fallback_ladder.router.core.occupancy import Occupant
from fallback_ladder.router.core.slot_count import TRIAL_SECONDS, excess, is_stuck, learn_slots, queued_flights
from fallback_ladder.router.core.tenants import Account, Claim, Priority
from fallback_ladder.rungs.transport.failure import Kind

MAX_YIELDS = 3
LOW_QUEUE_WEIGHT = 1024  # `low` may join a contested server's queue while that holds less: about one prompt
# How far ahead of its share a tenant must be before room is kept from it, and before others wait for its slots.
KEEP_MARGIN, WAIT_MARGIN = 1.05, 1.25
_QUICK_PREFILL = ASSUMED_RATE / 2  # tokens a second


def expected_tokens(need: Need) -> int:
    """Few answers reach a large token limit, so it is trusted only up to a typical length."""
    answer = min(need.max_tokens or TYPICAL_ANSWER_TOKENS, TYPICAL_ANSWER_TOKENS) * need.choices
    return need.batch_tokens or need.prompt_tokens + answer


def admits(endpoint: Endpoint, need: Need, account: Account, now: float) -> bool:
    """In place of `Endpoint.has_room`."""
    capacity, occupancy, tokens = endpoint.capacity, endpoint.capacity.occupancy, expected_tokens(need)
    for other in (*occupancy.wanted_here(now), *occupancy.wanted_elsewhere):
        if other.goes_before(account, KEEP_MARGIN, tokens, now):
            return False
    if account.claim.priority is Priority.LOW:
        return endpoint.has_room(need, now) and (not occupancy.is_contested(now) or _is_spare(capacity, need, now))
    if endpoint.has_room(need, now):
        return True
    if not any(other.claim.priority > account.claim.priority for other in occupancy.held):
        return False
    waiting = ((flight.weight, capacity.occupants.get(flight)) for flight in capacity.waiting())
    worse = sum(weight for weight, one in waiting if one and one.account.claim.priority > account.claim.priority)
    if endpoint.is_closed(now) or endpoint.is_queue_full(now, without=worse):
        return False
    return endpoint.has_room(need, now, without=worse) or any(map(_may_yield, capacity.low.values()))


def is_free(endpoint: Endpoint, need: Need, now: float) -> bool:
    """Whether the request would take nobody's place there."""
    capacity = endpoint.capacity
    return not capacity.low or (endpoint.has_room(need, now) and excess(capacity, now) < 0)


def outranked(endpoint: Endpoint, need: Need, account: Account, now: float) -> int:
    """How many of the server's requests belong to tenants that this account goes before."""
    held, tokens = endpoint.capacity.occupancy.held, expected_tokens(need)
    return sum(count for other, count in held.items() if account.goes_before(other, WAIT_MARGIN, tokens, now))


def note_wanted(claim: Claim, full: Iterable[tuple[RungState, Endpoint]], now: float) -> None:
    """A request found no room on these endpoints."""
    for rung, endpoint in full:
        if not endpoint.is_closed(now):
            occupancy = endpoint.capacity.occupancy
            occupancy.wanted_at[claim.account(rung.name)] = now
            if claim.priority is not Priority.LOW:
                occupancy.contested_at = now


def note_shortfall(claim: Claim, full: Iterable[tuple[RungState, Endpoint]], now: float) -> None:
    """Ask the other replicas for a `low` request's place, on the best of these endpoints that they use."""
    shared = (endpoint.capacity for _, endpoint in full if endpoint.capacity.elsewhere and not endpoint.is_closed(now))
    if claim.priority is not Priority.LOW and (capacity := next(shared, None)):
        capacity.occupancy.shortfall.append(now)


def enter(endpoint: Endpoint, flight: Flight, occupant: Occupant, displaces: bool, now: float) -> None:
    """The flight has just begun. If it `displaces`, it was admitted only because a `low` request can yield."""
    capacity, occupancy = endpoint.capacity, endpoint.capacity.occupancy
    capacity.occupants[flight] = occupant
    occupancy.held[occupant.account] += 1
    occupant.account.claim.in_flight += 1
    occupancy.wanted_at.pop(occupant.account, None)
    if occupant.account.claim.priority is Priority.LOW:
        capacity.low[flight] = occupant
        return
    occupancy.contested_at = now
    if capacity.low:
        learn_slots(endpoint, now)
        make_yield(capacity, max(excess(capacity, now), _low_backlog(capacity), displaces))


def leave(capacity: Capacity, flight: Flight) -> None:
    occupancy, occupant = capacity.occupancy, capacity.occupants.pop(flight)
    capacity.low.pop(flight, None)
    occupancy.yielding -= occupant.is_yielding
    occupant.account.claim.in_flight -= 1
    occupancy.held[occupant.account] -= 1
    if not occupancy.held[occupant.account]:
        del occupancy.held[occupant.account]


def review(ladders: Ladders, now: float) -> None:
    """Call about ten times a second, to make way for requests that cannot start."""
    for *_, endpoint in ladders.endpoints() if ladders.tenants.is_in_use else ():
        capacity = endpoint.capacity
        if capacity.waiting_weight:
            _shorten_queue(endpoint, now)
        if capacity.low:
            learn_slots(endpoint, now)
            if any(flight not in capacity.low for flight in queued_flights(capacity)):
                make_yield(capacity, excess(capacity, now))


def unable_to_start(capacity: Capacity, now: float) -> int:
    """How many requests above `low` are stuck in the server's queue."""
    return sum(flight not in capacity.low for flight in queued_flights(capacity)) if is_stuck(capacity, now) else 0


def make_yield(capacity: Capacity, count: int) -> None:
    """First go those that have not started, then those that have yielded least, then those with least to lose."""
    if count <= 0:
        return
    low, queued = capacity.low, set(queued_flights(capacity))
    for flight in sorted(low, key=lambda flight: (flight not in queued, low[flight].yields, -flight.started)):
        if _may_yield(occupant := low[flight]):
            _remove(capacity, occupant, Kind.YIELDED)
            if (count := count - 1) == 0:
                return


def _shorten_queue(endpoint: Endpoint, now: float) -> None:
    """The requests that leave have not started. They go lower, or wait their turn in the router's queue."""
    capacity, limit = endpoint.capacity, endpoint.timings.max_queue_seconds
    flights = [
        flight for flight in queued_flights(capacity) if flight in capacity.occupants and capacity.is_queued(flight)
    ]
    if endpoint.is_balanced or not flights:
        return
    queued = {flight: capacity.occupants[flight].account for flight in flights}
    leaving: set[Account] = set()
    if any(one.claim.priority is Priority.HIGH and now - flight.started >= limit / 2 for flight, one in queued.items()):
        leaving = {account for account in queued.values() if account.claim.priority is Priority.NORMAL}
    if now - flights[0].started >= 2 * limit:
        rivals = {*queued.values(), *capacity.occupancy.wanted_here(now), *capacity.occupancy.wanted_elsewhere}
        leaving |= {own for own in set(queued.values()) if any(r.goes_before(own, WAIT_MARGIN, 0, now) for r in rivals)}
    for flight, account in queued.items():
        if account in leaving and (occupant := capacity.occupants[flight]).can_yield():
            _remove(capacity, occupant, Kind.MOVED)


def _remove(capacity: Capacity, occupant: Occupant, kind: Kind) -> None:
    occupant.is_yielding = True
    capacity.occupancy.yielding += 1
    capacity.occupancy.has_yielded = True
    occupant.give_way(kind)


def _may_yield(occupant: Occupant) -> bool:
    return not occupant.is_yielding and occupant.yields < MAX_YIELDS and occupant.can_yield()


def _is_spare(capacity: Capacity, need: Need, now: float) -> bool:
    """Whether a `low` request would start at once, as far as is known."""
    queued, occupancy = list(queued_flights(capacity)), capacity.occupancy
    # A buffered flight shows nothing until the next probe, so it is taken to be in the way while it may be in prefill.
    unseen = [one for one in capacity.waiting() if one.buffered and now - one.started < one.weight / _QUICK_PREFILL]
    if sum(one.weight for one in (*queued, *unseen)) >= LOW_QUEUE_WEIGHT or any(one.buffered for one in queued):
        return False
    # A trial often ends in a yield, so it is not for a request that has few of those left.
    is_trial = not queued and not need.yields and now - occupancy.slots_seen_at >= TRIAL_SECONDS
    return excess(capacity, now) < (max(1, occupancy.slots_gained) if is_trial else 0)


def _low_backlog(capacity: Capacity) -> int:
    """The `low` requests that queued more deeply than they may while the server is contested."""
    weights = [flight.weight for flight in queued_flights(capacity) if flight in capacity.low]
    return sum(ahead >= LOW_QUEUE_WEIGHT for ahead in accumulate(weights[:-1]))
