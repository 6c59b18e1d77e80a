"""The last-resort queue of one ladder, for requests that found every rung full."""

import heapq
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import count

from msgspec.structs import replace

from fallback_ladder.router.core.endpoint import TYPICAL_ANSWER_TOKENS
from fallback_ladder.router.core.ladder import LadderState
from fallback_ladder.router.core.need import Need
from fallback_ladder.router.core.selector import Placement, Tried, place

MAX_WAITERS = 1024  # new requests; a broken stream is already being held, so it always has a place


@dataclass(eq=False, slots=True)
class Waiter:
    need: Need
    tried: Tried
    since: float
    until: float
    # Called once, as it leaves the queue. If the placement has an endpoint, the callee must take the slot at once.
    settle: Callable[[Placement], None]
    group: "_Group | None" = None  # while it waits
    turn: tuple[bool, int] = (False, 0)  # the lowest goes first


@dataclass(eq=False, slots=True)
class _Group:
    """Waiters that may use the same endpoints, and differ only in size."""

    key: Hashable
    least: Need  # no larger than any of them
    waiters: dict[Waiter, None] = field(default_factory=dict)


class WaitQueue:
    """First come, first served, with broken streams at the front. One who cannot be served holds up nobody else.

    A waiter leaves when it gets a slot, runs out of time, or has nothing left to wait for. Waiters are grouped, so
    that while nothing has room the cost of a look depends on the number of groups and not on the queue's length.
    """

    def __init__(self, ladder: LadderState) -> None:
        self._ladder = ladder
        self._groups: dict[Hashable, _Group] = {}
        self._length = self._new_requests = 0
        self._arrivals = count()
        self._next_deadline = math.inf
        self._is_serving = False

    def __len__(self) -> int:
        return self._length

    def is_worth_joining(self, need: Need, placement: Placement, waited: float, budget: float, now: float) -> bool:
        """Whether a request that may wait `budget` seconds in all is likely to be served in that time."""
        left = budget - waited
        if left <= 0 or not placement.full:
            return False
        if need.is_resumed:
            return True
        if self._new_requests >= MAX_WAITERS:
            return False
        if placement.opens_after <= budget:
            return True
        slots_a_second = 0.0
        for rung, endpoint in placement.full:
            if endpoint.full_until - now < left:
                held = max(len(endpoint.capacity.flights), 1)
                slots_a_second += held / rung.service_seconds if rung.service_seconds else math.inf
        rivals = sum(
            len(group.waiters)
            for group in self._groups.values()
            if any(group.least.allows(rung.name) for rung, _ in placement.full)
        )
        return slots_a_second > 0 and rivals / slots_a_second <= left

    def join(self, waiter: Waiter) -> None:
        need = waiter.need
        key = (replace(need, prompt_tokens=0, max_tokens=None, conversation=None), *waiter.tried.items())
        group = waiter.group = self._groups.setdefault(key, _Group(key, need))
        prompt, limit = map(min, _size(group.least), _size(need))
        group.least = replace(need, prompt_tokens=prompt, max_tokens=limit)
        group.waiters[waiter] = None
        waiter.turn = (not need.is_resumed, next(self._arrivals))
        self._length += 1
        self._new_requests += not need.is_resumed
        self._next_deadline = min(self._next_deadline, waiter.until)

    def leave(self, waiter: Waiter) -> None:
        if group := waiter.group:
            waiter.group = None
            del group.waiters[waiter]
            if not group.waiters:
                del self._groups[group.key]
            self._length -= 1
            self._new_requests -= not waiter.need.is_resumed

    def serve(self, now: float) -> bool:
        """Settle, in order, each waiter whose wait is over. Returns whether there was one."""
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

    def _ended(self, now: float) -> Iterator[tuple[Waiter, Placement]]:
        refused: dict[_Group, list[tuple[int, int]]] = {}  # the sizes that found no room
        closed: set[_Group] = set()  # no room even for their least

        def in_order(group: _Group) -> Iterator[Waiter]:
            for waiter in list(group.waiters):
                if group in closed:
                    return
                yield waiter

        for waiter in heapq.merge(*map(in_order, self._groups.values()), key=lambda waiter: waiter.turn):
            if (group := waiter.group) is None:
                continue
            (prompt, limit), sizes = _size(waiter.need), refused.setdefault(group, [])
            if any(prompt >= other[0] and limit >= other[1] for other in sizes):
                continue
            placement = self._place(waiter, waiter.need, now)
            if placement.endpoint or not placement.full:
                yield waiter, placement
            elif sizes or self._place(waiter, group.least, now).endpoint:
                sizes.append((prompt, limit))
            else:
                closed.add(group)
        if now >= self._next_deadline:
            waiters = [waiter for group in self._groups.values() for waiter in group.waiters]
            self._next_deadline = min((waiter.until for waiter in waiters if now < waiter.until), default=math.inf)
            for waiter in waiters:
                if now >= waiter.until and waiter.group:
                    yield waiter, self._place(waiter, waiter.need, now)

    def _place(self, waiter: Waiter, need: Need, now: float) -> Placement:
        return place(self._ladder, need, waiter.tried, now, now - waiter.since)


def _size(need: Need) -> tuple[int, int]:
    return need.prompt_tokens, need.max_tokens or TYPICAL_ANSWER_TOKENS
