"""Where a router's counts go: into its usage, into the last minutes that status shows, and to the other routers."""

import time
from collections import deque

import msgspec

from fallback_ladder.router.fleet.messages import Counted, History, Report, Tables, encode
from fallback_ladder.router.observe import usage
from fallback_ladder.router.observe.counters import Counts
from fallback_ladder.router.observe.history import STEP_SECONDS, STEPS, RecentActivity, shown
from fallback_ladder.router.observe.meter import Meter
from fallback_ladder.router.observe.usage import Used

_decode_history = msgspec.msgpack.Decoder(History).decode


class Activity:
    def __init__(self, counts: Counts, meter: Meter) -> None:
        self.counts = counts  # this router's own, since it started
        self.usage, self._meter = meter.usage, meter  # likewise
        self.history = RecentActivity()  # the fleet's
        self.collected: Counts = {}
        self._unsent: deque[tuple[float, Counts]] = deque()  # by the steady clock
        self._sending = 0  # of those, how many the open exchange carries
        self._handover = b""
        self.newcomers: list[str] = []  # whom it is for

    def collect(self) -> Counts:
        """Take in what has been counted since the last call, and return it. This spares each request the work."""
        now, before = time.time(), self.collected
        self.collected = {series: total for series, total in self.counts.items() if total}
        if self.collected == before:
            return {}
        month = usage.month_of(now)
        new = {series: more for series, total in self.collected.items() if (more := total - before.get(series, 0))}
        for series, amount in new.items():
            usage.add_count(self.usage, month, self._meter.source_of(series[1:3]), series, amount)
        self._add(recent := shown(new), now)
        self._unsent.append((time.monotonic(), recent))
        return new

    def report(self, report: Report) -> None:
        now = time.monotonic()
        while self._unsent and now - self._unsent[0][0] > STEPS * STEP_SECONDS:
            self._unsent.popleft()
        self._sending, report.news.counted = len(self._unsent), self._unsent_by_age(1)
        report.tables.usage = dict(self.usage)
        if self.newcomers:
            report.news.history, report.news.history_for = self._handover, self.newcomers
            self._handover, self.newcomers = b"", []

    def note_sent(self) -> None:
        for _ in range(self._sending):
            self._unsent.popleft()

    def hear(self, report: Report, own_id: str) -> None:
        now = time.time()
        for age, counts in report.news.counted:
            self._add(counts, now - age)
        if own_id in report.news.history_for:
            history = _decode_history(report.news.history)
            for age, counts in history.counted:
                self.history.add(counts, now - age)
            self.history.add_earlier_events(history.events)

    def welcome(self, router: str) -> None:
        """Send it all that came before its first report. What this router has yet to send will reach it as news."""
        if not self.newcomers:
            counted = [*self.history.by_age(time.time()), *self._unsent_by_age(-1)]
            self._handover = encode(History(counted, self.history.all_events()))
        self.newcomers.append(router)

    def take_past_months(self) -> Tables | None:
        """They will not change again, so they need not be in every report."""
        month = usage.month_of(time.time())
        if not self.usage or next(iter(self.usage))[0] >= month:
            return None
        past = {line: self.usage.pop(line) for line in [*self.usage] if line[0] < month}
        return Tables(usage=past)

    def forget(self, tables: Tables) -> None:
        for line, used in tables.usage.items():
            usage.add(self.usage, line, Used(*(-amount for amount in used)))

    def _unsent_by_age(self, sign: int) -> Counted:
        now = time.monotonic()
        return [(now - at, {series: sign * more for series, more in new.items()}) for at, new in self._unsent]

    def _add(self, counts: Counts, at: float) -> None:
        self.history.add(counts, at)
        self._meter.note_tokens(counts)
