"""The last-resort queue of one ladder: first come first served, with broken streams at the front."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass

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
    # Called once, as it leaves the line. If the placement has an endpoint, the callee must take the slot at once.
    settle: Callable[[Placement], None]


class WaitQueue:
    def __init__(self, ladder: LadderState) -> None:
        self._ladder = ladder
        self._streams: dict[Waiter, None] = {}
        self._requests: dict[Waiter, None] = {}

    def __len__(self) -> int:
        return len(self._streams) + len(self._requests)

    def is_worth_joining(self, need: Need, placement: Placement, waited: float, budget: float, now: float) -> bool:
        """Whether a request that may wait `budget` seconds in all is likely to be served in that time."""
        left = budget - waited
        if left <= 0 or not placement.full:
            return False
        if need.continuing:
            return True
        if len(self._requests) >= MAX_WAITERS:
            return False
        if placement.opens_after <= budget:
            return True
        slots_a_second = 0.0
        for rung, endpoint in placement.full:
            if endpoint.full_until - now < left:
                held = max(len(endpoint.capacity.flights), 1)
                slots_a_second += held / rung.service_seconds if rung.service_seconds else math.inf
        rivals = sum(any(waiter.need.allows(rung.name) for rung, _ in placement.full) for waiter in self._waiters())
        return slots_a_second > 0 and rivals / slots_a_second <= left

    def join(self, waiter: Waiter) -> None:
        (self._streams if waiter.need.continuing else self._requests)[waiter] = None

    def leave(self, waiter: Waiter) -> None:
        (self._streams if waiter.need.continuing else self._requests).pop(waiter, None)

    def serve(self, now: float) -> None:
        """Settle, in order, each waiter that has a slot, has run out of time, or has nothing left to wait for."""
        blocked: dict[Hashable, list[tuple[int, int]]] = {}  # by kind of request, the sizes that found no room
        for waiter in self._waiters():
            need = waiter.need
            answer = (need.stream, need.choices, need.continuing, need.same_as)
            sizes = blocked.setdefault((need.allowed, need.features, *answer, *waiter.tried), [])
            prompt, limit = need.prompt_tokens, need.max_tokens or TYPICAL_ANSWER_TOKENS
            if now < waiter.until and any(prompt >= other[0] and limit >= other[1] for other in sizes):
                continue
            placement = place(self._ladder, need, waiter.tried, now, now - waiter.since)
            if placement.endpoint or not placement.full or now >= waiter.until:
                self.leave(waiter)
                waiter.settle(placement)
            elif sizes or self._has_room_for_the_least(waiter, now):
                sizes.append((prompt, limit))
            else:
                sizes.append((0, 0))

    def _has_room_for_the_least(self, waiter: Waiter, now: float) -> bool:
        """If not, a long line costs two placements rather than one for each size in it."""
        least = replace(waiter.need, prompt_tokens=1, max_tokens=1)
        return place(self._ladder, least, waiter.tried, now, now - waiter.since).endpoint is not None

    def _waiters(self) -> list[Waiter]:
        return [*self._streams, *self._requests]
