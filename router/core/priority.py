"""Who gets a server's room when there is too little. It applies only to requests that have a claim.

- Room is kept for a tenant that has just been turned away, if that tenant goes before the one who asks now.
- While better requests are about, `low` adds nothing to the server's own queue, where no priority applies.
- A better request that finds the server full, or cannot start there, takes the place of a `low` one, which yields.

Few servers state their slots. So the count is learned: when a request has waited for longer than its prompt explains,
and no other has started meanwhile, the server is running all that it can. Every few seconds `low` may try for more.
"""

from collections.abc import Iterable, Iterator
from itertools import accumulate

from fallback_ladder.router.core.capacity import Capacity, Flight
from fallback_ladder.router.core.endpoint import TYPICAL_ANSWER_TOKENS, Endpoint
from fallback_ladder.router.core.ladder import Ladders, RungState
from fallback_ladder.router.core.need import TOKENS_PER_EXTRA_SECOND, Need
from fallback_ladder.router.core.occupancy import Occupant
from fallback_ladder.router.core.tenants import Account, Claim, Priority

MAX_YIELDS = 3
LOW_QUEUE_WEIGHT = 1024  # `low` may join a contested server's queue while that holds less: about one prompt
# A start is overdue after the first of these plus its prefill. By the second, a probe has shown whether it runs.
START_SECONDS = (0.15, 1.2)
TRIAL_SECONDS, TRIAL_GROWTH = 5.0, 8  # `low` tries for an eighth more slots once the count is this old
FORGET_SLOTS_SECONDS = 30.0
# How far ahead of its share a tenant must be before room is kept from it, and before others wait for its slots.
KEEP_MARGIN, WAIT_MARGIN = 1.05, 1.25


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
        return endpoint.has_room(need, now) and (not occupancy.is_contested(now) or _is_spare(capacity, now))
    if endpoint.has_room(need, now):
        return True
    if not capacity.low or endpoint.is_closed(now):
        return False
    waiting_low = sum(flight.weight for flight in capacity.waiting() if flight in capacity.low)
    return not endpoint.is_queue_full(now, without=waiting_low) and any(map(_may_yield, capacity.low.values()))


def is_free(endpoint: Endpoint, need: Need, now: float) -> bool:
    """Whether the request would take nobody's place there."""
    capacity = endpoint.capacity
    return not capacity.low or (endpoint.has_room(need, now) and _excess(capacity, now) < 0)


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
    occupancy.held[occupant.account] += 1
    occupancy.wanted_at.pop(occupant.account, None)
    if occupant.account.claim.priority is Priority.LOW:
        capacity.low[flight] = occupant
        return
    occupancy.contested_at = now
    if capacity.low:
        _learn_slots(endpoint, now)
        make_yield(capacity, max(_excess(capacity, now), _low_backlog(capacity), displaces))


def leave(capacity: Capacity, flight: Flight, occupant: Occupant) -> None:
    occupancy = capacity.occupancy
    capacity.low.pop(flight, None)
    occupancy.yielding -= occupant.is_yielding
    occupancy.held[occupant.account] -= 1
    if not occupancy.held[occupant.account]:
        del occupancy.held[occupant.account]


def review(ladders: Ladders, now: float) -> None:
    """Call about ten times a second, so that a better request that cannot start gets a `low` one's place."""
    for *_, endpoint in ladders.endpoints() if ladders.tenants.is_in_use else ():
        capacity = endpoint.capacity
        if capacity.low and capacity.occupancy.is_contested(now):
            _learn_slots(endpoint, now)
            if any(flight not in capacity.low for flight in _queued(capacity)):
                make_yield(capacity, _excess(capacity, now))


def unable_to_start(capacity: Capacity, now: float) -> int:
    """How many requests above `low` are stuck in the server's queue."""
    return sum(flight not in capacity.low for flight in _queued(capacity)) if _is_stuck(capacity, now) else 0


def make_yield(capacity: Capacity, count: int) -> None:
    """First go those that have not started, then those that have yielded least, then those with least to lose."""
    if count <= 0:
        return
    low, queued = capacity.low, set(_queued(capacity))
    for flight in sorted(low, key=lambda flight: (flight not in queued, low[flight].yields, -flight.started)):
        if _may_yield(occupant := low[flight]):
            occupant.is_yielding = True
            capacity.occupancy.yielding += 1
            occupant.give_way()
            if (count := count - 1) == 0:
                return


def _may_yield(occupant: Occupant) -> bool:
    return not occupant.is_yielding and occupant.yields < MAX_YIELDS and occupant.can_yield()


def _queued(capacity: Capacity) -> Iterator[Flight]:
    """The flights that have not started, as far as is known, and are staying."""
    for flight in capacity.waiting():
        is_yielding = (occupant := capacity.low.get(flight)) and occupant.is_yielding
        if not is_yielding and (not flight.buffered or flight.seen_queued is not None):
            yield flight


def _is_spare(capacity: Capacity, now: float) -> bool:
    """Whether a `low` request would start at once, as far as is known."""
    queued, occupancy = list(_queued(capacity)), capacity.occupancy
    if sum(flight.weight for flight in queued) >= LOW_QUEUE_WEIGHT or any(flight.buffered for flight in queued):
        return False
    is_trial = not queued and now - occupancy.slots_seen_at >= TRIAL_SECONDS
    return _excess(capacity, now) < (max(1, occupancy.slots // TRIAL_GROWTH) if is_trial else 0)


def _excess(capacity: Capacity, now: float) -> int:
    """Requests beyond the learned slots. It is below zero if there is room, or if no count is known."""
    occupancy = capacity.occupancy
    if now - occupancy.slots_seen_at >= FORGET_SLOTS_SECONDS:
        return -1
    return len(capacity.flights) - occupancy.yielding - occupancy.slots


def _low_backlog(capacity: Capacity) -> int:
    """The `low` requests that queued more deeply than they may while the server is contested."""
    weights = [flight.weight for flight in _queued(capacity) if flight in capacity.low]
    return sum(ahead >= LOW_QUEUE_WEIGHT for ahead in accumulate(weights[:-1]))


def _learn_slots(endpoint: Endpoint, now: float) -> None:
    if endpoint.is_balanced or endpoint.task != "generate":  # a slow start there says nothing about slots
        return
    capacity, occupancy = endpoint.capacity, endpoint.capacity.occupancy
    if _is_stuck(capacity, now):
        running = len(capacity.flights) - occupancy.yielding - sum(1 for _ in _queued(capacity))
        occupancy.slots, occupancy.slots_seen_at = max(running, 1), now
    else:
        started = len(capacity.flights) - occupancy.yielding - sum(1 for _ in capacity.waiting())
        occupancy.slots = max(occupancy.slots, started)


def _is_stuck(capacity: Capacity, now: float) -> bool:
    queued = (flight for flight in _queued(capacity) if not flight.seen_running)
    if (head := min(queued, key=lambda flight: flight.started, default=None)) is None:
        return False
    least, most = START_SECONDS
    patience = min(least + head.weight / TOKENS_PER_EXTRA_SECOND, most)
    known_at = now if head.seen_queued is None else head.seen_queued  # only a probe can tell of a buffered flight
    return known_at - max(head.started, capacity.last_opening) >= patience
