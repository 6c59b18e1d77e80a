"""The last minutes of a router's traffic, and its recent falls and climbs."""

from collections import defaultdict, deque

from fallback_ladder.router.observe import counters
from fallback_ladder.router.observe.counters import Series
from fallback_ladder.router.observe.view import Json
from fallback_ladder.router.request.record import NONE, Outcome

STEP_SECONDS, STEPS = 5, 60
RECENT_STEPS = 12  # for shares and times to first token
_EVENTS_KEPT = 200
_UNANSWERED = (Outcome.REFUSED, Outcome.BROKEN)
_UNCOUNTED = (Outcome.REJECTED, Outcome.CANCELLED)
_OF_TENANTS = ("answered", "unanswered", counters.TOKENS, counters.YIELDS)


class History:
    def __init__(self) -> None:
        self.events: deque[Json] = deque(maxlen=_EVENTS_KEPT)
        self._steps: dict[int, dict[tuple[str, str, str], float]] = {}

    def add(self, series: Series, amount: float, now: float) -> None:
        kind, ladder, rung = series[:3]
        if kind == counters.REQUESTS and series[4] not in _UNCOUNTED:
            is_unanswered = series[4] in _UNANSWERED
            self._add((kind, ladder, NONE if is_unanswered else rung), amount, now)
            self._add(("unanswered" if is_unanswered else "answered", ladder, series[3]), amount, now)
        elif kind in (counters.FIRST_TOKENS, counters.FIRST_TOKEN_SECONDS):
            self._add((kind, ladder, rung), amount, now)
        elif kind in _OF_TENANTS:
            self._add((kind, ladder, series[3]), amount, now)

    def _add(self, key: tuple[str, str, str], amount: float, now: float) -> None:
        """The key is what is counted, the ladder, and a rung or a tenant."""
        if (step := int(now // STEP_SECONDS)) not in self._steps:
            self._steps = {at: counts for at, counts in self._steps.items() if at > step - STEPS}
            self._steps[step] = defaultdict(float)
        self._steps[step][key] += amount

    def annotate(self, name: str, ladder: Json, now: float) -> None:
        last = int(now // STEP_SECONDS)
        steps = [self._steps.get(at, {}) for at in range(last - STEPS + 1, last + 1)]

        def each_step(kind: str, rung: str) -> list[float]:
            return [step.get((kind, name, rung), 0) for step in steps]

        def recent(kind: str, rung: str) -> float:
            return sum(each_step(kind, rung)[-RECENT_STEPS:])

        names = [rung["name"] for rung in ladder["rungs"]]
        total = sum(recent(counters.REQUESTS, rung) for rung in {*names, NONE})
        for rung in ladder["rungs"]:
            rung["share"] = round(recent(counters.REQUESTS, rung["name"]) / total, 4) if total else None
            streams, seconds = (
                recent(kind, rung["name"]) for kind in (counters.FIRST_TOKENS, counters.FIRST_TOKEN_SECONDS)
            )
            rung["first_token_seconds"] = round(seconds / streams, 4) if streams else None
        for tenant in ladder["tenants"]:
            tenant["last_minute"] = {kind: int(recent(kind, tenant["name"])) for kind in _OF_TENANTS}
        ladder["traffic"] = {
            "step_seconds": STEP_SECONDS,
            "until": (last + 1) * STEP_SECONDS,
            "rungs": {rung: [*map(int, each_step(counters.REQUESTS, rung))] for rung in names},
            "unanswered": [*map(int, each_step(counters.REQUESTS, NONE))],
        }
        ladder["events"] = [event for event in self.events if event["ladder"] == name][-50:]
