"""The one merge: what a router knows of every other, live or gone, from the reports that it has read."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from fallback_ladder.router.core.quota import Other
from fallback_ladder.router.fleet.carrier import MICROSECONDS
from fallback_ladder.router.fleet.messages import News, Phase, Report, Tables, add_rest
from fallback_ladder.router.observe import usage

SILENCE_SECONDS = 4.0  # after this, a router counts as lost
ARCHIVE_SECONDS = 3600.0  # after this, what it used may go into the archive
_REMEMBERED_SECONDS = 400 * 86400  # how long the archive names a router, so that no copy of its report counts again


@dataclass(eq=False, slots=True)
class Peer:
    report: Report  # its latest, with whole tables for routing
    stamp: int  # when it made that, by the carrier's clock
    offset: float  # add this to its times to get ours
    is_live: bool
    stored: int  # the carrier has its reports whole up to this number
    unread: list[bytes]  # its reports whose other tables have yet to be read

    def whole(self) -> Report:
        """With every table up to date."""
        for content in self.unread:
            add_rest(content, self.report.tables)
        self.unread.clear()
        return self.report


class Peers:
    """Every router keeps all that it has read, and writes again whatever the carrier lacks of those that have gone.

    Routers that went long ago are added up into one archive, which is a report like any other.
    """

    def __init__(self) -> None:
        self.by_id: dict[str, Peer] = {}
        self.archived: set[str] = set()
        self.stamp = 0  # of the latest exchange
        self._watched_since = 0  # exchanges have gone without a gap since this stamp

    def __iter__(self) -> Iterator[Peer]:
        return iter(self.by_id.values())

    @property
    def live(self) -> list[Peer]:
        return [peer for peer in self if peer.is_live]

    def others(self) -> list[Other[Tables]]:
        return [Other(peer.report.id, peer.report.tables, peer.offset, peer.is_live) for peer in self]

    def silence(self, peer: Peer) -> float:
        return max(self.stamp - peer.stamp, 0) / MICROSECONDS

    def begin(self, stamp: int, is_whole: bool) -> None:
        """An exchange has been answered. After a gap, the others get time to come back too."""
        if self.stamp and (is_whole or abs(stamp - self.stamp) > (SILENCE_SECONDS - 1) * MICROSECONDS):
            self._watched_since = stamp
        self.stamp = stamp
        for peer in self if is_whole else ():
            peer.stored = 0

    def read(self, report: Report, stamp: int, now: float, content: bytes = b"", is_stored: bool = True) -> bool:
        """Returns whether it was news. `content` is what it was decoded from, if it was."""
        stamp -= round(report.late * MICROSECONDS)
        age, peer = max(self.stamp - stamp, 0) / MICROSECONDS, self.by_id.get(report.id)
        is_news = peer is None or report.number > peer.report.number
        if peer is None or is_news or (report.is_whole and report.number == peer.report.number):
            tables, unread = (Tables(), []) if peer is None or report.is_whole else (peer.report.tables, peer.unread)
            unread += [content] if content else []
            is_live = report.phase is not Phase.LEFT and age < SILENCE_SECONDS and not report.late
            stored = peer.stored if peer else 0
            merged = replace(report, tables=report.applied_to(tables), is_whole=True, gone={}, news=News())
            peer = self.by_id[report.id] = Peer(merged, stamp, now - age - report.time, is_live, stored, unread)
            self.archived.update(report.archived)
        if is_stored and (report.is_whole or report.number == peer.stored + 1):
            peer.stored = report.number
        return is_news

    def end(self) -> set[str]:
        """Every report of the exchange has been read. Returns the ids of those that the archive has replaced."""
        if self.stamp - self._watched_since >= SILENCE_SECONDS * MICROSECONDS:
            for peer in self.live:
                peer.is_live = self.silence(peer) < SILENCE_SECONDS
        replaced = self.archived.intersection(self.by_id)
        for name in replaced:
            del self.by_id[name]
        return replaced

    def unstored(self) -> list[Report]:
        lacking = (peer for peer in self if not peer.is_live and peer.stored < peer.report.number)
        return [replace(peer.whole(), late=self.silence(peer) or 1 / MICROSECONDS) for peer in lacking]

    def archive(self, groups: set[str], unix_time: float, now: float) -> None:
        """Add up those that went long ago, unless their counts still belong to one of these `groups` of replicas."""
        gone = [peer for peer in self if not peer.is_live and peer.report.group not in groups]
        routers = [peer for peer in gone if not peer.report.archived and self.silence(peer) >= ARCHIVE_SECONDS]
        is_due = any(self.silence(peer) >= 2 * ARCHIVE_SECONDS for peer in routers)
        if not is_due or self.stamp - self._watched_since < 60 * MICROSECONDS:
            return
        tables, oldest = Tables(), usage.month_of(unix_time, -usage.MONTHS_KEPT)
        archived: dict[str, float] = {}
        charges: dict[str, dict[float, float]] = {}
        for peer in (*routers, *(peer for peer in gone if peer.report.archived)):
            report = peer.whole()
            archived |= {name: at for name, at in report.archived.items() if unix_time - at < _REMEMBERED_SECONDS}
            archived[report.id] = unix_time
            for line, used in report.tables.usage.items():
                if line[0] >= oldest:
                    usage.add(tables.usage, line, used)
            for name in report.tables.charges:
                for until, amount in report.tables.charges_on(name):
                    if (left := until + peer.offset - now) > 0:
                        sums, until = charges.setdefault(name, {}), now + math.ceil(left / 10) * 10
                        sums[until] = sums.get(until, 0) + amount
        tables.charges = {name: tuple(sums.items()) for name, sums in charges.items()}
        # Two routers that archive the same reports must not make two archives.
        name = hashlib.sha256(" ".join(sorted(archived)).encode()).hexdigest()[:12]
        self.read(Report(id=name, time=now, tables=tables, archived=archived), self.stamp, now, is_stored=False)
