"""The last minutes of a router's traffic, and its recent falls and climbs."""

from collections import Counter, defaultdict, deque

from fallback_ladder.router.observe import counters
from fallback_ladder.router.observe.counters import Counts, Series
from fallback_ladder.router.observe.view import Json
from fallback_ladder.router.request.record import NONE, Outcome

STEP_SECONDS, STEPS = 5, 60
RECENT_STEPS = 12  # for the verdict, shares and times to first token
_EVENTS_KEPT, _EVENTS_SHOWN = 200, 50
_TOGETHER_SECONDS = 10  # servers that fall, or climb, this close together make one event
_OF_TENANTS = (counters.TOKENS, counters.YIELDS, counters.WAITS, counters.WAIT_SECONDS)
_OF_RUNGS = (counters.FIRST_TOKENS, counters.FIRST_TOKEN_SECONDS, counters.ANSWERS, counters.ANSWER_SECONDS)
_OF_OUTCOMES = (counters.REQUESTS, counters.PASSED, counters.UNANSWERED, counters.FAULTS)
_KEPT = frozenset((*_OF_OUTCOMES, counters.DELAYS, *_OF_RUNGS, *_OF_TENANTS))
_FROM_A_RUNG = (Outcome.OK, Outcome.CACHED, Outcome.STATIC)


def shown(counts: Counts) -> Counts:
    """Only what status shows. It does not tell a prompt's tokens from an answer's."""
    kept: Counts = defaultdict(float)
    for series, amount in counts.items():
        if series[0] in _KEPT:
            kept[series[:4] if series[0] == counters.TOKENS else series] += amount
    return dict(kept)


class RecentActivity:
    def __init__(self) -> None:
        self.events: deque[Json] = deque(maxlen=_EVENTS_KEPT)
        self._server_events: deque[Json] = deque(maxlen=_EVENTS_KEPT)
        self._steps: dict[int, dict[str, Counts]] = {}  # by step, then by ladder

    def add(self, counts: Counts, at: float) -> None:
        if (step := int(at // STEP_SECONDS)) not in self._steps:
            self._steps = {old: kept for old, kept in self._steps.items() if old > step - STEPS}
            self._steps[step] = defaultdict(lambda: defaultdict(float))
        by_ladder = self._steps[step]
        for series, amount in counts.items():
            by_ladder[series[1]][series] += amount

    def by_age(self, now: float) -> list[tuple[float, Counts]]:
        """For another router. Beyond the last minute, only what the bars need is given, and for no tenant."""
        steps = []
        for step, by_ladder in self._steps.items():
            age, counts = now - (step + 0.5) * STEP_SECONDS, defaultdict[Series, float](float)
            for series, amount in (item for own in by_ladder.values() for item in own.items()):
                if age < (RECENT_STEPS + 1) * STEP_SECONDS:
                    counts[series] = amount
                elif series[0] in (counters.REQUESTS, counters.UNANSWERED):
                    counts[*series[:3], NONE, *series[4:]] += amount
            steps.append((age, dict(counts)))
        return steps

    def all_events(self) -> list[Json]:
        return [*self.events, *self._server_events]

    def add_earlier_events(self, events: list[Json]) -> None:
        later = self.all_events()
        self.events.clear()
        self._server_events.clear()
        for event in (*events, *later):
            (self.events if "to" in event else self._server_events).append(event)

    def add_event(self, event: Json) -> None:
        if "to" in event:
            self.events.append(event)
        else:
            self._add_server_event(event)

    def _add_server_event(self, event: Json) -> None:
        same_rung = (old for old in reversed(self._server_events) if _rung_of(old) == _rung_of(event))
        last = next(same_rung, None)
        is_soon = last and event["time"] - last["time"] < _TOGETHER_SECONDS and last["up"] == event["up_before"]
        if last and is_soon and (last["up"] < last["up_before"]) == (event["up"] < event["up_before"]):
            self._server_events.remove(last)
            event = event | {"up_before": last["up_before"], "reason": event["reason"] or last["reason"]}
        self._server_events.append(event)

    def unrouted(self, now: float) -> int:
        """The last minute's requests that were rejected before they had a ladder."""
        outcomes: dict[str, int] = _summary(self._recent(NONE, now), [])["outcomes"]
        return outcomes.get(Outcome.REJECTED, 0)

    def annotate(self, name: str, ladder: Json, now: float) -> None:
        names, recent = [rung["name"] for rung in ladder["rungs"]], self._recent(name, now)
        summary = ladder["recent"] = _summary(recent, names)
        total = sum(rung["answered"] for rung in summary["rungs"].values())
        total += sum(summary["outcomes"].get(outcome, 0) for outcome in (Outcome.REFUSED, Outcome.BROKEN))
        sums: Counts = defaultdict(float)  # by kind, and by tenant or rung
        for series, amount in recent.items():
            sums[series[0], series[3 if series[0] in _OF_TENANTS else 2]] += amount

        def mean(seconds: str, count: str, of: Json) -> float | None:
            return round(sums[seconds, of["name"]] / number, 4) if (number := sums[count, of["name"]]) else None

        for tenant in ladder["tenants"]:
            got, losses = Counter(summary["tenants"].get(tenant["name"])), summary["losses"].get(tenant["name"], {})
            tenant["last_minute"] = {
                "answered": got[Outcome.OK] + got[Outcome.CACHED],
                "unanswered": sum(losses.values()),
                **{kind: int(sums[kind, tenant["name"]]) for kind in (counters.TOKENS, counters.YIELDS)},
            }
            tenant["losses"], tenant["hung_up"] = losses, got[Outcome.CANCELLED]
            tenant["mean_wait_seconds"] = mean(counters.WAIT_SECONDS, counters.WAITS, tenant)
        for rung in ladder["rungs"]:
            answered, faults = (summary["rungs"][rung["name"]][field] for field in ("answered", "failed"))
            rung["share"] = round(answered / total, 4) if total else None
            rung["errors"] = round(faults / (answered + faults), 4) if answered + faults else None
            rung["first_token_seconds"] = mean(counters.FIRST_TOKEN_SECONDS, counters.FIRST_TOKENS, rung)
            first, delay = rung["first_token_seconds"], mean(counters.DELAYS, counters.FIRST_TOKENS, rung)
            rung["own_first_token_seconds"] = first and round(max(first - delay, 0), 4)
            rung["answer_seconds"] = mean(counters.ANSWER_SECONDS, counters.ANSWERS, rung)
        until = (int(now // STEP_SECONDS) + 1) * STEP_SECONDS
        ladder["traffic"] = {"step_seconds": STEP_SECONDS, "until": until, **_bars(self._last(name, STEPS, now), names)}
        for field, events in (("events", self.events), ("server_events", self._server_events)):
            ladder[field] = [event for event in events if event["ladder"] == name][-_EVENTS_SHOWN:]

    def _last(self, ladder: str, steps: int, now: float) -> list[Counts]:
        last = int(now // STEP_SECONDS)
        return [self._steps.get(at, {}).get(ladder, {}) for at in range(last - steps + 1, last + 1)]

    def _recent(self, ladder: str, now: float) -> Counts:
        recent: Counts = defaultdict(float)
        for step in self._last(ladder, RECENT_STEPS, now):
            for series, amount in step.items():
                recent[series] += amount
        return recent


def _summary(counts: Counts, names: list[str]) -> Json:
    outcomes: Counter[str] = Counter()
    tenants: dict[str, Counter[str]] = defaultdict(Counter)
    losses: dict[str, Counter[str]] = defaultdict(Counter)
    rungs: Json = {name: {"answered": 0, "failed": 0, "passed": {}} for name in names}
    for (kind, _, rung, *labels), amount in counts.items():
        if kind == counters.REQUESTS:
            tenant, outcome = labels[0], str(labels[1])
            outcomes[outcome] += int(amount)
            tenants[tenant][outcome] += int(amount)
            if rung in rungs and outcome in _FROM_A_RUNG:
                rungs[rung]["answered"] += int(amount)
        elif kind == counters.PASSED and rung in rungs:
            rungs[rung]["passed"][str(labels[0])] = int(amount)
        elif kind == counters.FAULTS and rung in rungs:
            rungs[rung]["failed"] += int(amount)
        elif kind == counters.UNANSWERED:
            losses[labels[0]][str(labels[1])] += int(amount)
    return {"outcomes": dict(outcomes), "tenants": _plain(tenants), "losses": _plain(losses), "rungs": rungs}


def _plain(by_tenant: dict[str, Counter[str]]) -> Json:
    return {name: dict(own) for name, own in by_tenant.items()}


def _bars(steps: list[Counts], names: list[str]) -> Json:
    rungs = {name: [0] * len(steps) for name in names}
    apart = {str(name): [0] * len(steps) for name in (counters.UNANSWERED, Outcome.CANCELLED, Outcome.REJECTED)}
    for index, step in enumerate(steps):
        for (kind, _, rung, *labels), amount in step.items():
            row = apart.get(kind)
            if kind == counters.REQUESTS:
                row = rungs.get(rung) if labels[1] in _FROM_A_RUNG else apart.get(labels[1])
            if row:  # its rung may have left the file
                row[index] += int(amount)
    return {"rungs": rungs, **apart}


def _rung_of(event: Json) -> tuple[str, str]:
    return event["ladder"], event["rung"]
