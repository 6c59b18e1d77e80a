"""How routers divide a limit, with no I/O. A dict stands in for the carrier."""

import math
from random import Random

import pytest
from msgspec import Raw, msgpack

from fallback_ladder.router.core.division import Want, divide
from fallback_ladder.router.core.quota import Holdings, Other, Quotas, Span
from fallback_ladder.router.fleet.leases import next_claims


class Router:
    def __init__(self, reports, name, size, span=Span.OPEN, is_whole=True, clock=0):
        self.reports, self.name, self.clock, self.quotas = reports, name, clock, Quotas()
        self.quota = self.quotas.get("limit", span, is_whole)
        self.quota.resize(size)

    def exchange(self, now):
        self.quotas.report(holdings := Holdings(), now + self.clock)
        self.reports[self.name] = Other(self.name, holdings, -self.clock)
        others = [
            one._replace(offset=one.offset + self.clock) for one in self.reports.values() if one.name != self.name
        ]
        self.quotas.follow(Other(self.name, holdings, 0), others, now + self.clock)

    def ask(self, count, now, amount=1):
        """Returns how many were let through."""
        self.quotas.expire(now + self.clock)
        for taken in range(count):
            if not self.quota.has_room:
                self.quota.turn_away((count - taken) * amount, now + self.clock)
                return taken
            if self.quota.span is Span.OPEN:
                self.quota.begin()
            else:
                self.quota.take(amount, now + self.clock)
        return count

    def die(self):
        self.reports[self.name] = self.reports[self.name]._replace(is_live=False)


def fleet(count, size, **options):
    reports = {}
    routers = [Router(reports, f"r{n}", size, clock=1000 * n, **options) for n in range(count)]
    rounds(routers, 0, 4)
    return routers


def rounds(routers, now, count=1):
    for router in routers * count:
        router.exchange(now)


@pytest.mark.parametrize(
    ("size", "wants", "parts"),
    [
        (12, [0, 0, 0], [4, 4, 4]),
        (12, [99, 0, 0], [12, 0, 0]),
        (12, [99, 99, 2], [5, 5, 2]),
        (12, [6, 0, 0], [8, 2, 2]),
        (10, [9, 0, 0], [10, 0, 0]),
        (2, [Want(5, 30), Want(5, 10), Want(5, 20)], [0, 1, 1]),
        (8, [Want(6, better=(6, 6)), Want(99, better=(0, 0))], [6, 2]),
        (8, [Want(99, better=(0, 99)), Want(99, better=(1, 1))], [7, 1]),
    ],
)
def test_a_division_follows_demand_and_priority(size, wants, parts):
    assert divide(size, [want if isinstance(want, Want) else Want(want) for want in wants], is_whole=True) == parts


def test_parts_of_open_requests_stay_put_while_an_equal_part_is_enough():
    one, other = routers = fleet(2, 4)
    for router in (one, other, one):
        assert router.ask(1, 0) == 1
        for each in routers * 2:
            each.exchange(0)
            assert (one.quota.part, other.quota.part) == (2, 2)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("span", [Span.OPEN, Span.MINUTE])
def test_however_late_the_reports_no_router_is_more_than_one_request_over(seed, span):
    chance = Random(seed)
    count, size = chance.choice([2, 3, 5]), chance.choice([1, 4, 30, 200])
    routers, started, most = fleet(count, size, span=span), [], 0
    for step in range(1500):
        router, now, act = chance.choice(routers), step / 10, chance.random()
        if act < 0.3:
            router.exchange(now)
        elif act < 0.6:
            started += [now] * router.ask(chance.choice([1, 1, 3, 10 * size]), now)
        elif span is Span.OPEN:
            for _ in range(chance.randint(0, int(router.quota.used))):
                router.quota.end()
        held = sum(one.quota.used for one in routers) if span is Span.OPEN else sum(at > now - 60 for at in started)
        most = max(most, held)
    assert 0.8 * size <= most <= size + count


@pytest.mark.parametrize(("span", "amount"), [(Span.OPEN, 1), (Span.MINUTE, 1), (Span.HOUR, 0.1)])
def test_one_busy_router_gets_the_whole_limit_and_gives_it_up_when_the_others_want_theirs(span, amount):
    busy, *idle = routers = fleet(3, 90 * amount, span=span, is_whole=amount == 1)
    assert busy.ask(900, 0, amount) == 30
    rounds(routers, 0.5, 3)
    assert busy.ask(900, 1, amount) == 60
    rounds(routers, 1)
    assert [router.ask(900, 1, amount) for router in idle] == [0, 0]
    later = 2 + sum(span.value)
    for _ in range(90 if span is Span.OPEN else 0):
        busy.quota.end()
    rounds(routers, later + 5, 3)
    assert [router.ask(900, later + 5, amount) for router in routers] == [30, 30, 30]


def test_under_a_limit_of_one_every_router_that_waits_has_its_turn():
    routers, served = fleet(3, 1), []
    for step in range(24):
        for router in routers:
            if router.quota.used:
                router.quota.end()
            served += [router.name] * router.ask(5, step / 4)
            router.exchange(step / 4)
    assert all(served[3:].count(router.name) >= 3 for router in routers)


def test_a_limit_is_divided_only_among_routers_whose_file_has_it():
    reports = {}
    routers = [Router(reports, name, size) for name, size in (("a", 12), ("b", 12), ("c", None))]
    rounds(routers, 0, 3)
    assert [router.quota.part for router in routers] == [6, 6, math.inf]


def test_what_a_dead_router_was_charged_counts_until_it_is_old_and_its_open_requests_do_not():
    for span, left in ((Span.MINUTE, 20), (Span.OPEN, 30)):
        dead, *live = fleet(3, 30, span=span)
        dead.ask(10, 0)
        dead.exchange(0)
        dead.die()
        rounds(live, 30, 3)
        assert (live[0].quota.left, sum(router.quota.part for router in live)) == (left, left)
        rounds(live, 62, 3)
        assert sum(router.quota.part for router in live) == 30


def test_a_router_that_has_lost_touch_keeps_to_its_part_and_has_at_least_one_request():
    busy, idle = routers = fleet(2, 12)
    busy.ask(100, 0)
    rounds(routers, 0, 3)
    for router in routers:
        router.quotas.is_cut_off = True
    assert (busy.ask(100, 500), idle.ask(100, 500)) == (6, 1)


def test_a_router_that_has_never_reached_its_store_takes_a_quarter_but_all_of_a_server():
    quotas = Quotas()
    quotas.assume_others()
    key, server = quotas.get("key", Span.OPEN, True), quotas.get("server", Span.OPEN, True, is_servers=True)
    for quota in (key, server):
        quota.resize(20)
    assert (key.part, server.part) == (5, 20)


def test_a_charge_counts_for_a_whole_hour_and_no_more_than_a_minute_longer():
    (router,) = fleet(1, 100, span=Span.HOUR)
    for at in (59.9, 1800):
        router.quota.take(5, at)
    seen = []
    for at in (3659.9, 3660, 5459.9, 5460):
        router.exchange(at)
        seen.append(router.quota.total)
    assert seen == [10, 5, 5, 0] and not router.reports["r0"].holdings.charges


def test_another_routers_hour_is_exact_while_it_runs_and_under_five_minutes_late_once_it_has_gone():
    spender, other = routers = fleet(2, 1000, span=Span.HOUR)
    for minute in range(60):
        spender.quota.take(1, minute * 60)
    for minute in range(60, 70):
        rounds(routers, minute * 60 + 1)
        assert other.quota.total == spender.quota.used == 120 - minute
    assert len(spender.reports["r0"].holdings.charges["limit"]) <= 13
    spender.die()
    for minute in range(70, 121):
        other.exchange(minute * 60 + 1)
        assert 120 - minute <= other.quota.total < 125 - minute
    assert other.quota.total == 0


def test_a_router_within_an_equal_part_keeps_it_and_says_so_only_once_another_is_short():
    modest, greedy = routers = fleet(2, 8)
    for now in range(5):
        assert modest.ask(3, now) == 3
        for _ in range(3):
            modest.quota.end()
        greedy.ask(9 if now else 0, now)
        rounds(routers, now)
        assert bool(modest.reports["r0"].holdings.wants) == (now > 2)
    assert (modest.quota.part, greedy.quota.part) == (3, 5)


def test_damaged_charges_count_as_none():
    holdings = Holdings(charges={"good": Raw(msgpack.encode([(9, 2)])), "bad": Raw(msgpack.encode("9"))})
    assert [holdings.charges_on(name) for name in ("good", "bad", "absent")] == [((9, 2),), (), ()]


def test_a_reservation_is_replaced_by_what_was_used_and_the_wait_for_room_is_known():
    one, other = routers = fleet(2, 100, span=Span.MINUTE, is_whole=False)
    one.quota.settle(one.quota.take(80, 0), 80, 30, 5)
    other.quota.settle(other.quota.take(10, 1010), 10, 70, 1020)
    rounds(routers, 20, 2)
    assert (one.quota.total, one.quota.seconds_until_room(20), one.quota.standing(20)) == (100, 41, (0, 61))


@pytest.mark.parametrize("seed", range(10))
def test_a_lease_has_one_holder_in_whatever_order_routers_exchange(seed):
    chance, claims, reported = Random(seed), {name: {} for name in "abcd"}, {}
    for _ in range(100):
        name = chance.choice("abcd")
        reported[name] = claims[name]
        others = {other: own for other, own in reported.items() if other != name}
        claims[name] = next_claims(name, ["alert"], reported[name], others)
        assert (holders := sum(own.get("alert", False) for own in claims.values())) <= 1
    assert holders == 1


def test_of_two_that_held_a_lease_while_apart_one_keeps_it():
    held = {"alert": True}
    assert [next_claims(own, held, held, {other: held}) for own, other in ("ab", "ba")] == [held, {}]
