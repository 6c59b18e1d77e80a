"""Finds one ladder's incidents among its requests and its rungs' changes, given in order of time."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from fallback_ladder.router.core.need import Reason

QUIET_SECONDS = 60.0
_OUT_OF_USE = (Reason.DOWN, Reason.DRAINING)
_FALLING = (*_OUT_OF_USE, Reason.RECOVERING, Reason.FAILED, Reason.TIMEOUT)

Obstacles = Mapping[str, tuple[str, str | None]]
"""For each rung that let a request down: the reason, and the failure if it was tried."""


@dataclass
class Cause:
    rung: str
    reason: str
    detail: str | None = None
    requests: int = 0


@dataclass
class Spell:
    start: float
    end: float
    ongoing: bool = False
    tally: dict[tuple[str, str], Cause] = field(default_factory=dict)

    @property
    def causes(self) -> list[Cause]:
        """One for each rung. That it was out of use says more than what happened as it fell or came back."""
        rungs: dict[str, list[Cause]] = {}
        for cause in self.tally.values():
            rungs.setdefault(cause.rung, []).append(cause)
        return [max(own, key=lambda cause: (cause.reason in _OUT_OF_USE, cause.requests)) for own in rungs.values()]


class Finder:
    """An incident is a run of requests that were degraded, continued, refused or broken by the state of the rungs.

    - It starts when the rung that its first request passed fell, but not before the last request that went well.
    - It ends when such a rung is up again, or else with its last request.
    - Two runs are one incident if less than a minute lies between them, or if the rung stayed down in between.
    """

    def __init__(self, since: float = -math.inf) -> None:
        self.spells: list[Spell] = []
        self._well_at = since
        self._fell_at: dict[str, float] = {}
        self._details: dict[str, tuple[int, str]] = {}  # why each rung is out, and how telling that is
        self._awaited: set[str] = set()  # the fallen rungs that keep the latest incident open

    def change(self, at: float, event: str, rung: str, state: str | None, reason: str | None) -> None:
        """Every replica logs the same change, so a repeat does nothing."""
        if state == "up":
            self._fell_at.pop(rung, None)
            self._details.pop(rung, None)
            if rung in self._awaited:
                self.spells[-1].end, self._awaited = at, set()
            return
        if state:
            self._fell_at.setdefault(rung, at)
        rank = 3 if event == "cause" else 2 if state == "down" else 1 if state == "draining" else 0
        if reason and state != "recovering" and rank >= self._details.get(rung, (0, ""))[0]:
            self._details[rung] = (rank, reason)

    def went_well(self, at: float) -> None:
        self._well_at, self._awaited = at, set()

    def went_badly(self, at: float, obstacles: Obstacles) -> None:
        fallen = {rung for rung, (reason, _) in obstacles.items() if reason in _FALLING and rung in self._fell_at}
        start = min(max([self._well_at, *(self._fell_at[rung] for rung in fallen)]), at) if fallen else at
        if not (self.spells and (self._awaited or start - self.spells[-1].end < QUIET_SECONDS)):
            self.spells.append(Spell(start, at))
        spell = self.spells[-1]
        spell.end, self._awaited = at, fallen
        for rung, (reason, failure) in obstacles.items():
            cause = spell.tally.get((rung, reason)) or spell.tally.setdefault((rung, reason), Cause(rung, reason))
            cause.requests += 1
            if reason in _OUT_OF_USE and rung in self._details:
                cause.detail = self._details[rung][1]
            cause.detail = cause.detail or failure

    def finish(self, log_ends: float) -> list[Spell]:
        if self.spells and self._awaited:
            self.spells[-1].end, self.spells[-1].ongoing = log_ends, True
        return self.spells
