"""What routers tell each other for the sake of routing, and what each does with the others' figures."""

import heapq
import math
from collections.abc import Iterable, Sequence

from msgspec import Struct, field

from fallback_ladder.router.core import priority
from fallback_ladder.router.core.ladders import Ladders
from fallback_ladder.router.core.occupancy import CONTESTED_SECONDS
from fallback_ladder.router.core.quota import WANT_SECONDS, Holdings, Other, sums
from fallback_ladder.router.core.server import Server
from fallback_ladder.router.core.slot_count import queued_flights
from fallback_ladder.router.core.tenants import Account, Priority
from fallback_ladder.router.core.warmth import Visit
from fallback_ladder.rungs.protocols.base import Prefixes

_MOST_WANTING = 4  # of the tenants that were turned away from some servers, those that go first

AccountName = tuple[str, Priority, str]  # tenant, priority, pool


class Figures(Holdings, kw_only=True, omit_defaults=True):
    """One router's. Unless a table says otherwise, it is by server."""

    high: dict[str, int] = field(default_factory=dict)  # of its open requests
    low: dict[str, int] = field(default_factory=dict)
    closed: dict[str, float] = field(default_factory=dict)  # until when, by a Retry-After that it was given
    contested: dict[str, bool] = field(default_factory=dict)  # a request above `low` has come lately
    wanted: dict[str, tuple[AccountName, ...]] = field(default_factory=dict)  # by pool: who has just been turned away
    # The server and prefixes of each long prompt that is open or has just ended.
    visits: dict[str, tuple[str, Prefixes]] = field(default_factory=dict)


class Events(Struct, omit_defaults=True):
    """Since its last report."""

    tokens: list[tuple[AccountName, float]] = field(default_factory=list)
    shortfall: dict[str, int] = field(default_factory=dict)  # by server: requests that lack a `low` one's place


def interval(routers: int) -> float:
    """Seconds between a router's reports. Each reads all the others', so a large fleet reports less often."""
    return 1.0 if routers == 1 else min(max(routers / 33, 0.25), WANT_SECONDS)


class Pooling:
    def __init__(self, ladders: Ladders) -> None:
        self._ladders = ladders
        self._visits: dict[str, dict[str, Visit | None]] = {}  # the others' that are open, by router
        self._shortfalls: list[dict[str, int]] = []
        self._tokens: list[dict[AccountName, float]] = []

    def report(self, figures: Figures, events: Events, now: float) -> None:
        """Fill them in."""
        ladders, wanted = self._ladders, set[Account]()
        waiting = ladders.queue.waiting()
        for tenant in ladders.tenants.by_name.values():
            if tenant.held_back:
                tenant.note_waiting()
        for name, server in ladders.servers.items():
            server.slots.resize(_limit(server))
            if ladders.quotas.routers > 1:
                _report_server(name, server, figures, events, now)
                wanted.update(server.occupancy.wanted_here(now))
                if waiting and server.slots.is_set and not server.slots.has_room:
                    server.slots.waiting = priority.slots_wanted(server, waiting, now)
        for pool, accounts in _first_by_pool(wanted, now).items():
            figures.wanted[pool] = tuple(map(_name, accounts))
        ladders.quotas.report(figures, now)
        for claim in ladders.tenants.claims.values() if ladders.tenants.keys else ():
            for account in claim.accounts.values():
                if account.unreported:
                    events.tokens.append((_name(account), account.unreported))
                    account.unreported = 0

    def hear(self, events: Events) -> None:
        self._shortfalls.append(events.shortfall)
        self._tokens.append(dict(events.tokens))

    def follow(self, own: Other[Figures], others: Sequence[Other[Figures]], now: float) -> None:
        """`own` is the report that this router has just made, and `others` were read after that was written."""
        heard, self._tokens = sums(self._tokens), []
        for name, tokens in heard.items():
            if account := self._account(name):
                account.add(tokens, now)
        self._ladders.quotas.follow(own, others, now)
        self._follow([other for other in others if other.is_live], now)
        self._ladders.queue.serve(now)

    def lose_touch(self, now: float) -> None:
        """The others' figures would only grow stale."""
        self._ladders.quotas.is_cut_off = True
        self._follow([], now)

    def _follow(self, others: Sequence[Other[Figures]], now: float) -> None:
        ladders, tables = self._ladders, [other.holdings for other in others]
        held = ladders.quotas.open_elsewhere if others else {}
        high, low = sums(each.high for each in tables), sums(each.low for each in tables)
        shortfall, self._shortfalls = sums(self._shortfalls), []
        contested = set[str]().union(*(each.contested for each in tables))
        names = {name for each in tables for names in each.wanted.values() for name in names}
        wanted = _first_by_pool(filter(None, map(self._account, names)), now)
        for name, server in ladders.servers.items():
            occupancy, server.elsewhere = server.occupancy, int(held.get(name, 0))
            occupancy.worse_elsewhere = (server.elsewhere - int(high.get(name, 0)), int(low.get(name, 0)), 0)
            occupancy.is_contested_elsewhere = name in contested
            occupancy.wanted_elsewhere = [each for one in server.endpoints for each in wanted.get(one.pool, ())]
            if server.low and name in shortfall:
                own = len(server.low)
                _yield_for_others(server, math.ceil(shortfall[name] * own / (own + low.get(name, 0))), now)
        for other in others:
            for name, until in other.holdings.closed.items():
                if closed := ladders.servers.get(name):
                    closed.full_until = max(closed.full_until, until + other.offset)
        self._follow_visits({other.name: other.holdings for other in others}, now)

    def _follow_visits(self, others: dict[str, Figures], now: float) -> None:
        """Note the others' long prompts as this router notes its own, since a session's turns go to any of them."""
        for router, visits in self._visits.items():
            for name in visits.keys() - (others[router].visits if router in others else ()):
                if visit := visits.pop(name):
                    visit.warmth.end(visit, was_read=True, now=now)
        self._visits = {router: self._visits.get(router, {}) for router in others}
        for router, figures in others.items():
            visits = self._visits[router]
            for name in sorted(figures.visits.keys() - visits.keys()):
                identity, prefixes = figures.visits[name]
                server = self._ladders.servers.get(identity)
                visits[name] = server.warmth.begin(prefixes, now) if server else None

    def _account(self, name: AccountName) -> Account | None:
        claim = self._ladders.tenants.claims.get(name[:2])
        return claim.open_account(name[2]) if claim else None


def _limit(server: Server) -> int | None:
    """The largest that any of its rungs holds it to."""
    is_opaque = server.load.waiting is None
    limits = [one.limit or (is_opaque and one.traits.default_limit) or 0 for one in server.endpoints]
    return max(limits or [0]) or None


def _report_server(name: str, server: Server, figures: Figures, events: Events, now: float) -> None:
    occupancy = server.occupancy
    high = sum(count for account, count in occupancy.held.items() if account.claim.priority is Priority.HIGH)
    server.slots.better = (high, len(server.flights) - len(server.low))
    if high:
        figures.high[name] = high
    if server.low:
        figures.low[name] = len(server.low)
    if server.told_to_wait_until > now:
        figures.closed[name] = server.told_to_wait_until
    if now - occupancy.contested_at < CONTESTED_SECONDS:
        figures.contested[name] = True
        if count := priority.take_shortfall(server, now):
            events.shortfall[name] = count
    for visit in (*server.unreported_visits, *(flight.visit for flight in server.flights)):
        if visit:
            visit.is_reported, figures.visits[str(visit.number)] = True, (name, visit.prefixes)
    server.unreported_visits.clear()


def _name(account: Account) -> AccountName:
    return account.claim.tenant.name, account.claim.priority, account.pool


def _first_by_pool(accounts: Iterable[Account], now: float) -> dict[str, list[Account]]:
    def turn(account: Account) -> tuple[Priority, float, str]:
        return account.claim.priority, account.usage(now, 0), account.claim.tenant.name

    by_pool: dict[str, list[Account]] = {}
    for account in accounts:
        by_pool.setdefault(account.pool, []).append(account)
    return {pool: heapq.nsmallest(_MOST_WANTING, own, key=turn) for pool, own in by_pool.items()}


def _yield_for_others(server: Server, count: int, now: float) -> None:
    unstarted = sum(flight in server.low for flight in queued_flights(server))  # they free no slot
    priority.make_yield(server, count + unstarted, now)
    if not server.slots.is_set:  # the freed slots are for the others, so `low` must not fill them again
        server.occupancy.note_slots(len(server.flights) - server.occupancy.yielding, now)
