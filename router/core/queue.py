"""The last-resort queue of one ladder, for requests that found every rung full."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import count

from msgspec.structs import replace

from fallback_ladder.router.core.endpoint import TYPICAL_ANSWER_TOKENS
from fallback_ladder.router.core.ladder import LadderState
from fallback_ladder.router.core.need import Need, Reason
from fallback_ladder.router.core.priority import expected_tokens, note_wanted
from fallback_ladder.router.core.selector import Placement, Tried, may_return, place
from fallback_ladder.router.core.tenants import Claim, Priority

MAX_WAITERS = 1024  # new requests of each claim; a broken stream is already being held, so it always has a place
_ARRIVALS = count()  # one order for all queues, since ladders that share servers take turns
_EXTENSION_SECONDS = 10.0  # at a time, for a request that yielded


@dataclass(eq=False, slots=True)
class Waiter:
    need: Need
    tried: Tried
    since: float
    until: float
    # Called once, as it leaves the queue. If the placement has an endpoint, the callee must take the slot at once.
    settle: Callable[[Placement], None]
    # Until then a canary may yet take down an endpoint where the request failed, which would make it an outage.
    verdict_due: float = -math.inf
    group: "_Group | None" = None  # while it waits
    arrival: int = 0


@dataclass(eq=False, slots=True)
class _Group:
    """Waiters that may use the same endpoints, and differ only in size."""

    key: Hashable
    least: Need  # no larger than any of them
    waiters: dict[Waiter, None] = field(default_factory=dict)


class WaitQueue:
    """First come, first served, with broken streams at the front. One who cannot be served holds up nobody else.

    Where requests have claims, a better priority goes first, and then the tenant that has had least for its share.

    A waiter leaves when it gets a slot, runs out of time, or has nothing left to wait for. Waiters are grouped, so
    that while nothing has room the cost of a look depends on the number of groups and not on the queue's length.
    """

    def __init__(self, ladder: LadderState) -> None:
        self._ladder = ladder
        self.neighbours: list[WaitQueue] = []  # the queues of ladders that share servers with this one
        self._groups: dict[Hashable, _Group] = {}
        self._length = 0
        self._new_requests: Counter[Claim | None] = Counter()
        self._next_deadline = math.inf
        self._is_serving = False

    def __len__(self) -> int:
        return self._length

    def waiting(self, claim: Claim) -> int:
        return sum(len(group.waiters) for group in self._groups.values() if group.least.claim is claim)

    def is_worth_joining(self, need: Need, placement: Placement, waited: float, budget: float, now: float) -> bool:
        """Whether a request that may wait `budget` seconds in all is likely to be served in that time."""
        if need.yields and placement.full:
            return True
        left, is_outage = budget - waited, self._is_outage(need, placement, may_fall=True)
        if left <= 0 or not (placement.full or placement.is_over_limit or is_outage):
            return False
        if need.is_under_way:
            return True
        if self._new_requests[need.claim] >= MAX_WAITERS:
            return False
        if placement.opens_after <= budget or placement.is_over_limit or is_outage:
            return True
        slots_a_second = 0.0
        for rung, endpoint in placement.full:
            if endpoint.full_until - now < left:
                held = max(len(endpoint.capacity.flights), 1)
                slots_a_second += held / rung.service_seconds if rung.service_seconds else math.inf
        rivals: Counter[Claim | None] = Counter()
        for group in self._groups.values():
            if any(group.least.allows(rung.name) for rung, _ in placement.full):
                rivals[group.least.claim] += len(group.waiters)
        return slots_a_second > 0 and _ahead_of(need.claim, rivals) / slots_a_second <= left

    def join(self, waiter: Waiter) -> None:
        need = waiter.need
        kind = replace(need, prompt_tokens=0, max_tokens=None, batch_tokens=None, conversation=None, prefixes=())
        key = (kind, *waiter.tried.items())
        group = waiter.group = self._groups.setdefault(key, _Group(key, need))
        prompt, limit = map(min, _size(group.least), _size(need))
        group.least = replace(need, prompt_tokens=prompt, max_tokens=limit, batch_tokens=need.batch_tokens and limit)
        group.waiters[waiter] = None
        waiter.arrival = next(_ARRIVALS)
        self._count(need, 1)
        self._next_deadline = min(self._next_deadline, waiter.until)

    def leave(self, waiter: Waiter) -> None:
        if group := waiter.group:
            waiter.group = None
            del group.waiters[waiter]
            if not group.waiters:
                del self._groups[group.key]
            self._count(waiter.need, -1)

    def serve(self, now: float) -> bool:
        """Settle, in order, each waiter whose wait is over. Returns whether there was one."""
        if not self.neighbours:
            return self._serve(now)
        queues = sorted(filter(None, (self, *self.neighbours)), key=lambda queue: queue._first_turn(now))
        return sum(queue._serve(now) for queue in queues) > 0

    def _first_turn(self, now: float) -> tuple[Priority, bool, float, int]:
        return min(_turn(next(iter(group.waiters)), now) for group in self._groups.values())

    def _serve(self, now: float) -> bool:
        if self._is_serving or not self._length:  # in a replay, settling one waiter can lead straight back here
            return False
        self._is_serving, settled = True, 0
        try:
            for waiter, placement in self._ended(now):
                self.leave(waiter)
                waiter.settle(placement)
                settled += 1
        finally:
            self._is_serving = False
        return settled > 0

    def _count(self, need: Need, change: int) -> None:
        self._length += change
        if not need.is_under_way:
            self._new_requests[need.claim] += change
        if need.claim and not need.is_admitted:
            need.claim.tenant.held_back += change

    def _is_outage(self, need: Need, placement: Placement, may_fall: bool) -> bool:
        """Whether the request's key lets it wait for a rung that is down, and there is one."""
        if not need.waits_for_outages:
            return False
        has_failed = not {Reason.FAILED, Reason.TIMEOUT}.isdisjoint(placement.reasons.values())
        return (may_fall and has_failed) or may_return(self._ladder, need)

    def _ended(self, now: float) -> Iterator[tuple[Waiter, Placement]]:
        refused: dict[_Group, list[tuple[int, int]]] = {}  # the sizes that found no room
        closed: set[_Group] = set()  # no room even for their least

        def in_order(group: _Group) -> Iterator[Waiter]:
            yield (first := next(iter(group.waiters)))
            for waiter in () if group in closed else list(group.waiters):  # copied only if the first was not refused
                if group in closed:
                    return
                if waiter is not first:
                    yield waiter

        for waiter in heapq.merge(*map(in_order, self._groups.values()), key=lambda waiter: _turn(waiter, now)):
            if (group := waiter.group) is None:
                continue
            (prompt, limit), sizes = _size(waiter.need), refused.setdefault(group, [])
            if any(prompt >= other[0] and limit >= other[1] for other in sizes):
                continue
            placement = self._place(waiter, waiter.need, now)
            is_outage = not placement.full and self._is_outage(waiter.need, placement, now < waiter.verdict_due)
            if placement.endpoint or not (placement.full or placement.is_over_limit or is_outage):
                yield waiter, placement
                continue
            if waiter.need.claim:
                note_wanted(waiter.need.claim, placement.full, now)
            if sizes or self._place(waiter, group.least, now).endpoint:
                sizes.append((prompt, limit))
            else:
                closed.add(group)
        if now >= self._next_deadline:
            waiters = [waiter for group in self._groups.values() for waiter in group.waiters]
            self._next_deadline = min((waiter.until for waiter in waiters if now < waiter.until), default=math.inf)
            for waiter in waiters:
                if now >= waiter.until and waiter.group:
                    placement = self._place(waiter, waiter.need, now)
                    if waiter.need.yields and placement.full and not placement.endpoint:  # the wait is our doing
                        waiter.until = now + _EXTENSION_SECONDS
                        self._next_deadline = min(self._next_deadline, waiter.until)
                    else:
                        yield waiter, placement

    def _place(self, waiter: Waiter, need: Need, now: float) -> Placement:
        return place(self._ladder, need, waiter.tried, now, now - waiter.since)


def _turn(waiter: Waiter, now: float) -> tuple[Priority, bool, float, int]:
    """The lowest goes first."""
    need, claim = waiter.need, waiter.need.claim
    if claim is None:
        return Priority.NORMAL, not need.is_under_way, 0.0, waiter.arrival
    return claim.priority, not need.is_under_way, claim.usage(now, expected_tokens(need)), waiter.arrival


def _ahead_of(claim: Claim | None, waiting: Counter[Claim | None]) -> float:
    """About how many of those who wait would be served before this claim's next request."""
    if claim is None:
        return waiting.total()
    ahead, turns = 0.0, (waiting[claim] + 1) / claim.tenant.share
    for other, length in waiting.items():
        if other is None or other is claim or other.priority < claim.priority:
            ahead += length
        elif other.priority is claim.priority:
            ahead += min(length, turns * other.tenant.share)
    return ahead


def _size(need: Need) -> tuple[int, int]:
    return need.prompt_tokens, need.batch_tokens or need.max_tokens or TYPICAL_ANSWER_TOKENS
