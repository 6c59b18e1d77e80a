"""What one router tells its fleet, and what it does with what it hears."""

import os
import socket
import time
from typing import Protocol

from fallback_ladder.router.core.pooling import Pooling
from fallback_ladder.router.core.quota import Other
from fallback_ladder.router.core.tenants import monthly_spend
from fallback_ladder.router.fleet import alerts, drains, references, status
from fallback_ladder.router.fleet.activity import Activity
from fallback_ladder.router.fleet.carrier import Carrier
from fallback_ladder.router.fleet.leases import Claims, next_claims
from fallback_ladder.router.fleet.member import Member
from fallback_ladder.router.fleet.messages import Phase, Report, Tables
from fallback_ladder.router.http.errors import Scrubber
from fallback_ladder.router.live.registry import Registry
from fallback_ladder.router.observe import usage
from fallback_ladder.router.observe.alerts import Alerts
from fallback_ladder.router.observe.counters import BY_THE_TOKEN, COST, STALLED, TRANSITIONS, Counts
from fallback_ladder.router.observe.journal import Journal
from fallback_ladder.router.observe.meter import Meter
from fallback_ladder.router.observe.view import Json
from fallback_ladder.rungs.config import Settings

ALONE_SECONDS = 60.0  # after this long with no store, any router sends alerts: a repeat is better than none
_LOOK_SECONDS = 0.9  # between looks at every endpoint, which cost more than the rest of a report
_FLEET = "fleet"  # the lease for the archive, for newcomers' history and for news of the file


class Local(Protocol):
    """The running router."""

    settings: Settings
    registry: Registry
    phase: Phase
    scrub: Scrubber

    @property
    def open_requests(self) -> int: ...

    def look(self) -> Json:
        """The ladders as it sees them."""

    def take_events(self) -> list[Json]: ...

    def view_config(self) -> Json: ...


class Sharing:
    """Whoever holds the lease `ladder/NAME` counts that ladder's hours, falls and climbs."""

    def __init__(self, local: Local, carrier: Carrier, group: str, counts: Counts, journal: Journal) -> None:
        self.member = Member(self, carrier, local.registry.clock.now)
        self.meter = Meter(journal, counts, self._leads)
        self.activity = Activity(counts, self.meter)
        self.alerts = Alerts(journal)
        self._local, self._clock, self._ladders = local, local.registry.clock, local.registry.ladders
        self._pooling = Pooling(self._ladders)
        self._name, self._group, self._started = f"{socket.gethostname()}:{os.getpid()}", group, time.time()
        self._leases: Claims = {}
        self._loads: dict[str, float] = {}
        self._looked_at = 0.0
        self.is_agreeing = False  # a bid for a lease is open, or a reference is being chosen

    def look(self) -> Json:
        """Bring this router's own figures up to date. Returns its view of the ladders."""
        self._collect()
        ladders = self._local.look()
        self._loads, self._looked_at = status.loads_of(ladders), time.monotonic()
        for event in self._local.take_events():
            self.activity.history.add_event(event)
            if "to" in event and (self._leads(event["ladder"]) or not self.member.has_joined):
                self.activity.counts[TRANSITIONS, event["ladder"], event["rung"], event["to"]] += 1
        return ladders

    def describe(self) -> Report:
        """A report with nothing in its tables."""
        local = self._local
        return Report(
            time=self._clock.now(),
            tables=Tables(),
            name=self._name,
            group=self._group,
            started=self._started,
            is_ready=local.registry.has_started,
            phase=local.phase,
            open=local.open_requests,
            config=local.view_config(),
        )

    def report(self) -> Report:
        report, has_started = self.describe(), self._local.registry.has_started
        if has_started and time.monotonic() - self._looked_at >= _LOOK_SECONDS:
            self.look()
        self._collect()
        if has_started:
            self.meter.read(self._ladders, self._clock.real())
        if self.member.problem is None and (past := self.activity.take_past_months()):
            self.member.hand_over(past)
        self._pooling.report(tables := report.tables, report.news, report.time)
        self.activity.report(report)
        tables.loads, tables.leases = self._loads, self._leases
        tables.counts = self.activity.collected if self._group else {}
        ladders = self._ladders.by_name
        tables.degraded = {name: True for name, ladder in ladders.items() if ladder.alert.since is not None}
        return report

    def hear(self, report: Report, is_new: bool, is_past: bool) -> None:
        if not is_past:
            if is_new and self._leases.get(_FLEET) and report.phase is Phase.SERVING:
                self.activity.welcome(report.id)
            self.activity.hear(report, self.member.id)
            self._pooling.hear(report.news)

    def follow(self, own: Report | None) -> bool:
        member, now = self.member, self._clock.now()
        if own is None:
            self._pooling.lose_touch(now)
        else:
            self.activity.note_sent()
            self._pooling.follow(Other(own.id, own.tables, 0), member.peers.others(), now)
        registry = self._local.registry
        registry.use_drains(drains.in_force(member.values))
        proposals = references.follow(self._ladders, member.values, member.has_read, now)
        if not registry.has_started:
            return False
        due = self._due_alerts(now)
        if own is not None:
            wanted = (_FLEET, *(f"ladder/{name}" for name in self._ladders.by_name), *proposals, *due)
            others = {peer.report.id: peer.report.tables.leases for peer in member.peers.live}
            self._leases = next_claims(own.id, wanted, own.tables.leases, others)
        self._announce(due)
        for name, proposal in proposals.items():
            if self._leases.get(name) or own is None:
                references.accept(member.values, name, proposal)
        is_bidding = not all(self._leases.values())
        lacks_reference = bool(proposals and references.follow(self._ladders, member.values, member.has_read, now))
        self.is_agreeing = is_bidding or lacks_reference
        if own is not None and self._leases.get(_FLEET):
            groups = {self._group, *(peer.report.group for peer in member.peers.live)} - {""}
            member.peers.archive(groups, time.time(), now)
        return is_bidding or bool(self.activity.newcomers)

    def forget(self, tables: Tables) -> None:
        self.activity.forget(tables)
        self._ladders.quotas.forget(tables, self._clock.now())

    def _leads(self, ladder: str) -> bool:
        return self._leases.get(f"ladder/{ladder}", False)

    def _collect(self) -> None:
        now, unix_time, tenants = self._clock.now(), time.time(), self._ladders.tenants
        self._ladders.quotas.start_month(usage.month_ends(unix_time) - unix_time + now)
        self.activity.counts[STALLED] = self._clock.stalled_seconds
        counted = self.activity.collect()
        # Routing tells no keys apart yet, but a budget that is set later in the month must count this.
        for series, amount in () if tenants.keys else counted.items():
            if series[0] == COST and series[4] == BY_THE_TOKEN:
                monthly_spend(series[3], self._ladders.quotas).take(amount, now)

    def _due_alerts(self, now: float) -> dict[str, str]:
        """The ladders that are due an alert or an all-clear, by the name of that value."""
        values, due = self.member.values, {}
        others = [] if self.member.problem else [peer.report.tables.degraded for peer in self.member.peers.live]
        for name, ladder in self._ladders.by_name.items():
            is_degraded_elsewhere = any(name in degraded for degraded in others)
            ladder.check_alert(now)
            alerts.share_clock(values, name, ladder.alert, is_degraded_elsewhere, now, time.time())
            if alerts.has_news(values, name, ladder.alert, is_degraded_elsewhere):
                due[alerts.alert_name(name)] = name
        return due

    def _announce(self, due: dict[str, str]) -> None:
        member, away = self.member, self.member.away_seconds
        is_alone = away is not None and (away >= ALONE_SECONDS or not member.has_joined)
        for name, ladder in due.items():
            if self._leases.get(name) if away is None else is_alone or self._leads(ladder):
                member.values.set(name, is_raised := not alerts.is_raised(member.values, ladder), time.time())
                policy = self._ladders.by_name[ladder].policy
                self.alerts.announce(ladder, self._local.look()[ladder], policy, is_raised)
        config = status.merge_config(self._local.view_config(), [] if away else member.peers.live)
        if self._leases.get(_FLEET) is not False:  # while it bids, nobody would be the sender
            self.alerts.follow_file(config, self._local.settings, is_sender=is_alone or _FLEET in self._leases)
