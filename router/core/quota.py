"""Limits that hold across routers, although no request waits for another router.

Each router holds a *part* of every limit, and keeps its own use within that part. A part moves in three steps:

1. Every router works out the same division from what all have reported, and reports its own part of it as its *offer*.
2. A router whose offer is smaller than its part lets go at once.
3. A router whose offer is larger takes no more than the others' reports leave. It reports before it reads theirs, so
   of two that want the same room, at least one sees the other.

So the parts never add up to more than the limit, however late the reports are. A request may start while any of the
part is left, so each router can exceed its part by one request.
"""

import heapq
import math
import operator
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from itertools import accumulate, groupby, islice, zip_longest
from typing import Generic, NamedTuple, TypeVar

from msgspec import MsgspecError, Raw, Struct, field, msgpack

from fallback_ladder.router.core.division import Want, divide

UNKNOWN_FLEET = 4  # how many routers one assumes, until it first reaches its store
WANT_SECONDS = 1.5  # how long a request that was turned away counts toward what its router wants
# This bounds the work of one exchange. A limit that is passed over keeps its parts until a later one.
_MOST_REPORTS_READ = 2400
_REPORTED_STEP_SECONDS = 300
_AMOUNT = operator.itemgetter(1)
_NOTHING = 1e-9  # what rounding can leave of a sum of prices

Charges = tuple[tuple[float, float], ...]  # when each amount stops counting, and the amount
_decode_charges = msgpack.Decoder(Charges).decode


class Span(Enum):
    """How long an amount counts: at least so many seconds, and less than one step longer."""

    OPEN = (0, 0)  # while its request is open
    MINUTE = (60, 1)
    HOUR = (3600, 60)
    MONTH = (math.inf, 0)  # until the calendar month ends


class Holdings(Struct, kw_only=True, omit_defaults=True):
    """What one router reports of its limits, each by name. The times are by its own clock."""

    offers: dict[str, float] = field(default_factory=dict)  # for every limit in its file
    wants: dict[str, Want] = field(default_factory=dict)  # where that could change the division
    short: dict[str, bool] = field(default_factory=dict)  # those for which it turns requests away
    growing: dict[str, bool] = field(default_factory=dict)  # those of which it soon might
    open: dict[str, float] = field(default_factory=dict)
    charges: dict[str, Charges | Raw] = field(default_factory=dict)

    def charges_on(self, name: str) -> Charges:
        """Another router's stay encoded until they are needed, since most are replaced before that."""
        if isinstance(found := self.charges.get(name, ()), Raw):
            try:
                found = self.charges[name] = _decode_charges(found)
            except MsgspecError:
                return ()  # the store has damaged them
        return found


K = TypeVar("K")
H = TypeVar("H", bound=Holdings, covariant=True)


class Other(NamedTuple, Generic[H]):
    """Another router. One that has gone holds no part, but its charges go on counting."""

    name: str
    holdings: H
    offset: float  # add this to its times to get ours
    is_live: bool = True


def sums(tables: Iterable[Mapping[K, float]]) -> dict[K, float]:
    total: dict[K, float] = {}
    for table in tables:
        for name, amount in table.items():
            total[name] = total.get(name, 0) + amount
    return total


class Quota:
    """This router's use of one limit, and its part of it. Use is counted even while the file sets no limit."""

    def __init__(self, quotas: "Quotas", name: str, span: Span, is_whole: bool, is_servers: bool) -> None:
        self.name, self.span, self.is_whole = name, span, is_whole
        self.is_set = False
        self.size = self.part = self.offer = math.inf
        self.used: float = 0
        self.better: tuple[int, ...] = ()  # of a server's open requests, as in `Want`
        self.waiting: Sequence[float] = ()  # what waiting requests would use, by priority. It lasts for one report
        self.divided_at = -math.inf
        self.former_names: tuple[str, ...] = ()  # under which others may have counted it
        self._quotas, self._is_servers, (self._seconds, self._step) = quotas, is_servers, span.value
        self._charges: dict[float, float] = {}  # by when they stop counting
        self._step_ends = self._last_expiry = -math.inf  # of the latest charge
        self._reported: Charges = ()  # until the next charge. The others drop those that expire for themselves
        self._peak: float = 0  # since the last report
        self._want: Want | None = None  # as of that, whether or not it was worth telling
        self._missed = [0.0, 0.0, 0.0]  # by priority, as of `_missed_at`
        self._missed_at, self._unserved_since = -math.inf, math.inf

    def resize(self, size: float | None) -> None:
        if (size := math.inf if size is None else size) == self.size:
            return
        if size == math.inf:
            self.part = size
        elif 0 < self.size < math.inf:
            self.part = self._rounded(self.part * size / self.size)
        else:
            assumed = UNKNOWN_FLEET if self._quotas.is_unknown and not self._is_servers else self._quotas.routers
            self.part = self._rounded(size / assumed)
        self.size, self.offer, self.is_set = size, self.part, size != math.inf
        self._quotas.note_resized(self)

    @property
    def has_room(self) -> bool:
        """A router that uses none may start one request without a part, unless it knows that none is left."""
        if self.part - self.used > _NOTHING:
            return True
        if self.used > _NOTHING:
            return False
        if self._quotas.is_cut_off:
            return self.span is Span.OPEN or not self.is_spent
        return not (self.is_spent or self.name in self._quotas.short_elsewhere)

    @property
    def total(self) -> float:
        """What all the routers use."""
        if self.span is Span.OPEN:
            return self.used + self._quotas.open_elsewhere.get(self.name, 0)
        return self.used + self._quotas.charged(self)[0]

    @property
    def left(self) -> float:
        return max(self.size - self.total, 0)

    @property
    def is_spent(self) -> bool:
        return self.is_set and self.left <= _NOTHING

    def take(self, amount: float, now: float) -> float:
        """Charge it. Returns when that stops counting."""
        self.used += amount
        self._unserved_since, self._reported = math.inf, ()
        if now < self._step_ends:
            until = self._last_expiry
        elif step := self._step:
            self._step_ends = (now // step + 1) * step
            until = self._last_expiry = self._step_ends + self._seconds
        else:
            until = self._quotas.month_ends
        if until in self._charges:
            self._charges[until] += amount
        else:
            self._charges[until] = amount
            self._quotas.expect_expiry(self, until)
        return until

    def begin(self) -> None:
        """One more request is open."""
        self.used += 1
        self._unserved_since = math.inf
        if self.used > self._peak:
            self._peak = self.used

    def end(self) -> None:
        self.used -= 1

    def settle(self, until: float, reserved: float, amount: float, now: float) -> None:
        """Replace what was reserved with what was used. Anything beyond the reservation counts from now."""
        if until not in self._charges:
            self.take(amount if self.span is Span.MONTH else max(amount - reserved, 0), now)
        elif amount > reserved:
            self.take(amount - reserved, now)
        else:
            self._charges[until] -= reserved - amount
            self.used, self._reported = self.used - (reserved - amount), ()

    def turn_away(self, amount: float, now: float, priority: int = 0, most: float = math.inf) -> None:
        """A request that will not wait would have used this much. If there was no room, this router wants it."""
        if not self.has_room:
            self._missed, self._missed_at = self._still_missed(now), now
            self._missed[priority] = min(self._missed[priority] + amount, most)

    def seconds_until_room(self, now: float) -> float:
        """If no other request comes first. It is 0 where the room is only in another router's hands."""
        is_alone = self._quotas.is_cut_off and not self.is_spent
        over = self.used - max(self.part, 2 * _NOTHING) if is_alone else self.total - self.size
        others = () if is_alone else self._quotas.charged(self)[1]
        opens = now
        for until, amount in sorted([*self._charges.items(), *others]):
            if over < -_NOTHING:
                break
            over, opens = over - amount, until
        return max(opens - now, 0)

    def standing(self, now: float) -> tuple[float, float]:
        """What the fleet has left of a rate, and the seconds until it has all of it again."""
        elsewhere, _, until = self._quotas.charged(self)
        left, until = self.size - self.used - elsewhere, until if until > self._last_expiry else self._last_expiry
        return left if left > 0 else 0, until - now if until > now else 0  # every answer asks, and `max` is slow

    def expire(self, until: float) -> None:
        del self._charges[until]
        self.used = sum(self._charges.values())
        if self.span is Span.HOUR:
            self._reported = ()

    def report(self, holdings: Holdings, now: float) -> None:
        if self._charges:
            holdings.charges[self.name] = self._reported = self._reported or self._to_report()
        elif self.used and (self._is_servers or self.is_set):
            holdings.open[self.name] = self.used
        if self.is_set:
            holdings.offers[self.name] = self.offer
            used = self._peak if self.span is Span.OPEN else self.used
            if self.waiting or now - self._missed_at < WANT_SECONDS:
                *missed, total = accumulate(map(sum, zip_longest(self._still_missed(now), self.waiting, fillvalue=0)))
                self._unserved_since = min(self._unserved_since, now)
                better = tuple(map(operator.add, self.better, missed))
                holdings.wants[self.name] = self._want = Want(used + total, self._unserved_since, better)
                holdings.short[self.name] = True
            elif used and used >= self.part / 2:
                wanted = used + (used // 4 if self.span is Span.OPEN else 0)
                self._want = Want(wanted, better=self.better)
                if wanted * self._quotas.routers > self.size or self._is_contested():
                    holdings.wants[self.name] = self._want
                if wanted > self.part or self.span is not Span.OPEN:
                    holdings.growing[self.name] = True
            else:
                self._want = None
        self._peak, self.waiting = self.used, ()

    def charges_of(self, holdings: Holdings) -> Charges:
        charges = holdings.charges_on(self.name)
        for name in self.former_names:
            charges += holdings.charges_on(name)
        return charges

    def follow(self, everyone: Sequence[Other[Holdings]], own: Other[Holdings], is_new: bool, now: float) -> None:
        """Take what the others' reports leave of this router's offer, and work out its next offer."""
        name, is_open = self.name, self.span is Span.OPEN
        wants: list[Want] = []
        rank, outside, used, claimed = 0, 0.0, 0.0, 0.0  # `outside` is used by routers that take no part
        for other in everyone:
            holdings = other.holdings
            if is_open:
                amount = holdings.open.get(name, 0) if other.is_live else 0
            elif charges := self.charges_of(holdings):
                theirs = now - other.offset
                amount = sum([amount for until, amount in charges if until > theirs])
            else:
                amount = 0
            offer = holdings.offers.get(name) if other.is_live else None
            if other is own:
                rank = len(wants)
            elif offer is None:
                outside += amount
                continue
            else:
                used += amount
                claimed += offer if offer > amount else amount
            want = self._want if other is own else holdings.wants.get(name)
            wants.append(Want(want[0], want[1] + other.offset, want[2]) if want else Want(amount))
        size = max(self.size - outside, 0)
        kept = 0 if is_new else min(self.part, size - used)
        part = max(kept, min(own.holdings.offers.get(name, 0), size - claimed), 0)
        self.offer = divide(size, wants, self.is_whole, is_level=is_open)[rank]
        self.part = self.offer if len(wants) == 1 else min(self._rounded(part), self.offer)

    def _to_report(self) -> Charges:
        """An hour goes in larger steps, which are revised as each minute expires, for as long as this router runs."""
        if self.span is not Span.HOUR:
            return tuple(self._charges.items())
        steps = ([*step] for _, step in groupby(self._charges.items(), lambda each: each[0] // _REPORTED_STEP_SECONDS))
        return tuple((step[-1][0], sum(map(_AMOUNT, step))) for step in steps)

    def _is_contested(self) -> bool:
        """If not, others need not hear of a modest want. They must know of `low` requests, which can yield."""
        return self.name in self._quotas.pressing or bool(self.better and self.better[1] < self.used)

    def _still_missed(self, now: float) -> list[float]:
        kept = math.exp((self._missed_at - now) / WANT_SECONDS)
        return [amount * kept if now - self._missed_at < WANT_SECONDS else 0 for amount in self._missed]

    def _rounded(self, amount: float) -> float:
        return amount // 1 if self.is_whole else amount


def lacks_room(quotas: Iterable[Quota]) -> bool:
    for quota in quotas:  # noqa: SIM110 (every request asks, and `any` costs more)
        if quota.part - quota.used <= _NOTHING and not quota.has_room:  # the first spares most requests a call
            return True
    return False


class Quotas:
    """Every limit of one router, and what it last heard of the others'."""

    def __init__(self) -> None:
        self.by_name: dict[str, Quota] = {}
        self.routers = 1  # that are live
        self.is_unknown = False  # there is a store, and it has never answered
        self.is_cut_off = False
        self.month_ends = math.inf
        self.open_elsewhere: dict[str, float] = {}
        self.short_elsewhere: set[str] = set()
        self.pressing: set[str] = set()  # the limits of which any router is short, or soon may be
        self._others: Sequence[Other[Holdings]] = ()
        self._now = 0.0
        self._elsewhere: dict[Quota, tuple[float, list[tuple[float, float]], float]] = {}
        self._expiries: list[tuple[float, int, Quota]] = []
        self._new: set[Quota] = set()  # their parts were assumed, not agreed
        self._turns: deque[Quota] = deque()  # those with a size, in the order of their next turn to be divided

    def get(self, name: str, span: Span, is_whole: bool = False, is_servers: bool = False) -> Quota:
        return self.by_name.get(name) or self.by_name.setdefault(name, Quota(self, name, span, is_whole, is_servers))

    def rename(self, quota: Quota, name: str) -> None:
        """It keeps its use and its part."""
        if name != quota.name:
            if self.by_name.get(quota.name) is quota:
                del self.by_name[quota.name]
            if quota.span is not Span.OPEN:
                quota.former_names = tuple({*quota.former_names, quota.name} - {name})
            quota.name, self.by_name[name] = name, quota
            self._new.add(quota)

    def keep(self, quotas: Iterable[Quota]) -> None:
        """The others have left the file. What they were charged still counts, in case they come back."""
        kept = set(quotas)
        for quota in [quota for quota in self.by_name.values() if quota not in kept]:
            quota.resize(None)
            if not quota.used:
                del self.by_name[quota.name]

    @property
    def has_limits(self) -> bool:
        return any(quota.is_set for quota in self.by_name.values())

    def start_month(self, ends: float) -> None:
        """Charges from now on count until then. The two clocks drift, so a small change is not a new month."""
        if not abs(ends - self.month_ends) < 10:
            self.month_ends = ends

    def forget(self, holdings: Holdings, now: float) -> None:
        """These charges of this router's are now in another's report."""
        for name in holdings.charges.keys() & self.by_name.keys():
            for until, amount in holdings.charges_on(name):
                self.by_name[name].settle(until, amount, 0, now)

    def assume_others(self) -> None:
        """Until the store answers, this router cannot know how many share its limits."""
        self.is_unknown = self.is_cut_off = True

    def note_resized(self, quota: Quota) -> None:
        self._new.add(quota)

    def expect_expiry(self, quota: Quota, until: float) -> None:
        heapq.heappush(self._expiries, (until, id(quota), quota))

    def expire(self, now: float) -> None:
        while self._expiries and self._expiries[0][0] <= now:
            until, _, quota = heapq.heappop(self._expiries)
            quota.expire(until)
        if now - self._now >= 1:  # no report has come, but the others' charges grow old all the same
            self._now, self._elsewhere = now, {}

    def report(self, holdings: Holdings, now: float) -> None:
        self.expire(now)
        for quota in self.by_name.values():
            quota.report(holdings, now)

    def follow(self, own: Other[Holdings], others: Sequence[Other[Holdings]], now: float) -> None:
        """`own` is the report that this router has just made, and `others` were read after that was written."""
        live = [own, *(other for other in others if other.is_live)]
        self._others, self._now, self._elsewhere = others, now, {}
        self.routers, self.is_unknown, self.is_cut_off = len(live), False, False
        self.open_elsewhere = sums(other.holdings.open for other in live[1:])
        self.short_elsewhere = set[str]().union(*(other.holdings.short for other in live[1:]))
        short = self.short_elsewhere.union(own.holdings.short)
        self.pressing = short.union(*(other.holdings.growing for other in live))
        new, self._new = self._new, set()
        if new:
            self._turns = deque(quota for quota in self.by_name.values() if quota.is_set)
        everyone = sorted([own, *others], key=lambda other: other.name)
        for quota in {*new, *self._due(short, _MOST_REPORTS_READ // len(everyone))}:
            if quota.is_set:
                quota.divided_at = now
                quota.follow(everyone, own, quota in new, now)

    def charged(self, quota: Quota) -> tuple[float, list[tuple[float, float]], float]:
        """The other routers' charges: their sum, each one, and the last expiry. They are added up only on demand."""
        if (known := self._elsewhere.get(quota)) is None:
            charges = [
                (until + other.offset, amount)
                for other in self._others
                for until, amount in quota.charges_of(other.holdings)
                if until + other.offset > self._now
            ]
            total = sum(amount for _, amount in charges)
            known = self._elsewhere[quota] = (total, charges, max(charges)[0] if charges else -math.inf)
        return known

    def _due(self, short: set[str], most: int) -> list[Quota]:
        """First the limits that turn requests away, then those that soon might, then a few of the rest."""
        pressing = [quota for name in self.pressing if (quota := self.by_name.get(name)) and quota.is_set]
        pressing.sort(key=lambda quota: (quota.name not in short, quota.divided_at, quota.name))
        rest = [*islice(self._turns, min(most // 4, 32) + 1)]
        self._turns.rotate(-len(rest))
        return pressing[:most] + rest
