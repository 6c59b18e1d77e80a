"""What the rungs that are priced by the hour cost, a minute at a time."""

from collections import defaultdict
from datetime import UTC, datetime

from fallback_ladder.router.core.health import State
from fallback_ladder.router.core.ladder import Ladders
from fallback_ladder.router.core.spend import MINUTE
from fallback_ladder.router.observe.counters import BY_THE_HOUR, COST, TOKENS, Counts
from fallback_ladder.router.observe.journal import LOG_FORMAT, Journal
from fallback_ladder.router.request.record import NONE

Place = tuple[str, str]  # a ladder and a rung


class Meter:
    """An endpoint costs its `per_hour` for as long as it is not down, whether it is busy, idle or drained.

    Each minute's cost is shared among tenants by the tokens of the requests that ended in that minute. A minute with
    none goes to the tenant `none`. Every replica logs the whole cost, and only the leader adds it to the metric.
    """

    def __init__(self, journal: Journal, counts: Counts) -> None:
        self._journal, self._counts = journal, counts
        self._read_at: float | None = None
        self._owed: dict[Place, float] = defaultdict(float)  # so far in this minute, by the rung that has the servers
        self._sources: dict[Place, Place] = {}  # for each priced rung, its `same_as` or else itself
        self._totals: Counts = {}  # the whole router's, as the minute began

    def read(self, ladders: Ladders, totals: Counts, is_leader: bool, now: float) -> None:
        """`now` is Unix time."""
        rates = self._rates(ladders)
        if self._read_at is None:
            self._read_at, self._totals = now, totals
        while self._read_at < now:
            minute_ends = (self._read_at // MINUTE + 1) * MINUTE
            until = min(now, minute_ends)
            for place, per_hour in rates.items():
                self._owed[place] += per_hour * (until - self._read_at) / 3600
            if until == minute_ends:
                if is_leader and self._owed:
                    self._share_out(totals)
                self.log()
                self._owed.clear()
                self._totals = totals
            self._read_at = until

    def log(self) -> None:
        """Log the cost of the minute so far. A report takes the largest that it finds for each minute."""
        minute = datetime.fromtimestamp((self._read_at or 0) // MINUTE * MINUTE, UTC)
        for place, cost in self._owed.items():
            users = [f"{own[0]}/{own[1]}" for own, source in self._sources.items() if source == place != own]
            fields = {"ladder": place[0], "rung": place[1], "minute": minute, "cost": round(cost, 9)}
            self._journal.note("hourly_cost", format=LOG_FORMAT, **fields, shared_with=users)

    def _rates(self, ladders: Ladders) -> dict[Place, float]:
        rates, self._sources = {}, {}
        for name, ladder in ladders.by_name.items():
            for rung in ladder.rungs:
                if (price := rung.config.price) and price.per_hour:
                    owner, _, source = rung.servers.rpartition("/")
                    self._sources[name, rung.name] = (owner, source)
                    running = sum(endpoint.health.state is not State.DOWN for endpoint in rung.endpoints)
                    if not rung.config.same_as:
                        rates[name, rung.name] = price.per_hour * running
        return rates

    def _share_out(self, totals: Counts) -> None:
        used: dict[Place, dict[tuple[str, str, str], float]] = defaultdict(lambda: defaultdict(float))
        for series, total in totals.items():
            tokens = total - self._totals.get(series, 0)
            if series[0] == TOKENS and tokens > 0 and (source := self._sources.get(series[1:3])):
                used[source][series[1:4]] += tokens
        for place, cost in self._owed.items():
            users = used.get(place) or {(*place, NONE): 1}
            whole = sum(users.values())
            for user, tokens in users.items():
                self._counts[COST, *user, BY_THE_HOUR] += cost * tokens / whole
