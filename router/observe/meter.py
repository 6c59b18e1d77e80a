"""What the rungs that are priced by the hour cost, a minute at a time."""

import time
from collections import defaultdict
from collections.abc import Callable
from datetime import UTC, datetime

from fallback_ladder.router.core.endpoint import Endpoint
from fallback_ladder.router.core.health import State
from fallback_ladder.router.core.ladders import Ladders
from fallback_ladder.router.core.spend import MINUTE
from fallback_ladder.router.observe import usage
from fallback_ladder.router.observe.counters import BY_THE_HOUR, COST, TOKENS, Counts
from fallback_ladder.router.observe.journal import Journal
from fallback_ladder.router.observe.request_line import LOG_FORMAT
from fallback_ladder.router.observe.usage import Place, Usage
from fallback_ladder.router.request.record import NONE

_MINUTES_KEPT = 24 * 60


class Meter:
    """An endpoint costs its `per_hour` for as long as it is not down, whether it is busy, idle or drained.

    - Time is measured on the steady clock and dated by the wall clock, as the log's requests are. If that is set back,
      a minute comes twice, and its cost is the sum.
    - A server that several rungs name is billed once, to the first of them.
    - Every router logs the whole cost, and only the one that `leads` the ladder adds it to the metric and to usage.
    - A counter cannot be revised, so the metric shares cost among the tokens that are counted next. A minute in which
      no request ran goes to the tenant `none`.
    """

    def __init__(self, journal: Journal, counts: Counts, leads: Callable[[str], bool]) -> None:
        self.usage: Usage = {}
        self._journal, self._counts, self._leads = journal, counts, leads
        self._read_at: float | None = None
        self._minute = 0
        self._costs: dict[int, dict[Place, float]] = {}  # by minute, then by the rung that has the servers
        self._rates: dict[Place, float] = {}  # for an hour
        self._sources: dict[Place, Place] = {}  # for each priced rung, the rung that has its servers
        self._running: set[Place] = set()  # with a request at the last reading
        self._busy: set[Place] = set()  # at any reading of this minute
        self._unshared: dict[Place, float] = defaultdict(float)
        self._used: dict[Place, dict[tuple[str, str, str], float]] = {}  # the fleet's tokens in this minute, by user
        self._idle: dict[Place, float] = {}  # what usage has as idle so far in this minute

    def source_of(self, place: Place) -> Place:
        return self._sources.get(place, place)

    def note_tokens(self, counted: Counts) -> None:
        for series, amount in counted.items() if self._sources else ():
            if series[0] == TOKENS and amount > 0 and (source := self._sources.get(series[1:3])):
                users = self._used.setdefault(source, {})
                users[series[1:4]] = users.get(series[1:4], 0) + amount

    def read(self, ladders: Ladders, real: float) -> None:
        """`real` is the steady clock's time."""
        offset = time.time() - time.monotonic()
        if self._read_at is None:
            self._read_at, self._minute = real, int((real + offset) // MINUTE)
        at, now, self._read_at = self._read_at + offset, real + offset, real
        while True:
            if (minute := int(at // MINUTE)) != self._minute:
                self._end_minute()
                self._minute = minute
            if at >= now:
                break
            until = min(now, (minute + 1) * MINUTE)
            self._accrue(until - at)
            at = until
        self._look_at(ladders)

    def log(self) -> None:
        """Log the cost of the minute so far. A report takes the largest that it finds for each minute."""
        minute = datetime.fromtimestamp(self._minute * MINUTE, UTC)
        for place, cost in self._costs.get(self._minute, {}).items():
            fields = {"minute": minute, "cost": round(cost, 9), "busy": place in self._busy}
            self._journal.note("hourly_cost", **self._describe(place), **fields)

    def _describe(self, place: Place) -> dict[str, object]:
        users = [f"{own[0]}/{own[1]}" for own, source in self._sources.items() if source == place != own]
        where = {"format": LOG_FORMAT, "ladder": place[0], "rung": place[1]}
        return where | {"per_hour": self._rates.get(place, 0), "shared_with": users}

    def _accrue(self, seconds: float) -> None:
        self._busy |= self._running
        for place, per_hour in self._rates.items():
            costs, cost = self._costs.setdefault(self._minute, {}), per_hour * seconds / 3600
            costs[place] = costs.get(place, 0) + cost
            self._unshared[place] += cost
            if self._leads(place[0]):
                self._add_to_usage(place, cost)

    def _add_to_usage(self, place: Place, cost: float) -> None:
        """As it accrues, so that little is lost with the router. A minute counts as idle until a request runs in it."""
        month, idle = usage.month_of(self._minute * MINUTE), self._idle.pop(place, 0)
        if place in self._busy or place in self._used:
            usage.add_hours(self.usage, month, place, idle=-idle, busy=idle + cost)
        else:
            usage.add_hours(self.usage, month, place, idle=cost, busy=0)
            self._idle[place] = idle + cost

    def _end_minute(self) -> None:
        """A rung whose requests are still running keeps its cost until they have been counted."""
        self.log()
        for place in [place for place in self._unshared if place in self._used or place not in self._busy]:
            users = self._used.get(place) or {(*place, NONE): 1}
            cost, whole = self._unshared.pop(place), sum(users.values())
            for user, tokens in users.items() if self._leads(place[0]) else ():
                self._counts[COST, *user, BY_THE_HOUR] += cost * tokens / whole
        self._busy, self._used, self._idle = set(), {}, {}
        if len(self._costs) > _MINUTES_KEPT:
            del self._costs[next(iter(self._costs))]

    def _look_at(self, ladders: Ladders) -> None:
        before, self._rates, self._sources, self._running = self._rates, {}, {}, set()
        rungs = [(name, rung) for name, ladder in ladders.by_name.items() for rung in ladder.rungs]
        payers: dict[str, Place] = {}  # by address
        for name, rung in sorted(rungs, key=lambda each: each[1].config.same_as is not None):
            if (price := rung.config.price) and price.per_hour:
                owner, _, named = rung.source.rpartition("/")
                place = (owner, named)
                billed = [payers.setdefault(endpoint.url, place) for endpoint in rung.endpoints]
                source = self._sources[name, rung.name] = billed[0] if billed and place not in billed else place
                if rung.in_flight or any(endpoint.server.elsewhere for endpoint in rung.endpoints):
                    self._running.add(source)
                if source == (name, rung.name):
                    own = (one for one, payer in zip(rung.endpoints, billed, strict=True) if payer == source)
                    self._rates[source] = price.per_hour * sum(map(_is_running, own))
        for place in before | self._rates:
            if before.get(place) != self._rates.get(place):
                self._journal.note("hourly_rate", **self._describe(place))


def _is_running(endpoint: Endpoint) -> bool:
    """Its server runs, though this rung's model may be missing there."""
    return any(each.health.state is not State.DOWN for each in endpoint.server.endpoints)
