"""Whose requests one server holds, and who else wants it. `priority` decides from this."""

import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass

from fallback_ladder.router.core.tenants import Account
from fallback_ladder.rungs.engines.facts import Load
from fallback_ladder.rungs.transport.failure import Kind

WANTED_SECONDS = 1.0  # how long a tenant that was turned away still counts as wanting the server
CONTESTED_SECONDS = 30.0
MOST_SHORTFALL = 64


@dataclass(eq=False, slots=True)
class Occupant:
    """One attempt of a request that has a claim."""

    account: Account
    tokens: int  # what it was charged as it began
    yields: int  # how often its request has yielded before
    can_yield: Callable[[], bool]
    give_way: Callable[[Kind], None]  # the attempt must fail in this way soon after, but not inside this call
    is_yielding: bool = False


class Occupancy:
    def __init__(self) -> None:
        self.held: Counter[Account] = Counter()
        self.yielding = 0  # attempts that were told to yield and have yet to end
        self.wanted_at: dict[Account, float] = {}  # when each was last turned away by this replica
        self.wanted_elsewhere: list[Account] = []
        self.contested_at = -math.inf  # when a request above `low` last came here through this replica
        self.is_contested_elsewhere = False
        # When a request above `low` found no room, and no `low` request of this replica to take it from.
        self.shortfall: deque[float] = deque(maxlen=MOST_SHORTFALL)
        self.yielded_for_others_at = -math.inf
        self.slots = 0  # how many of this replica's requests were running when the next could not start
        self.slots_seen_at = -math.inf
        self.slots_gained = 0  # since then
        self.load = Load()  # from the last probe that was looked at
        self.has_yielded = False  # since then, which would explain a fall in the requests running

    def is_contested(self, now: float) -> bool:
        return self.is_contested_elsewhere or now - self.contested_at < CONTESTED_SECONDS

    def wanted_here(self, now: float) -> list[Account]:
        self.wanted_at = {account: at for account, at in self.wanted_at.items() if now - at < WANTED_SECONDS}
        return list(self.wanted_at)

    def note_slots(self, running: int, now: float) -> None:
        self.slots, self.slots_gained, self.slots_seen_at = max(running, 1), 0, now
