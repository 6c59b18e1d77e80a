"""What replicas tell each other about tenants, about once a second, and what each does with the others' counts."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from fallback_ladder.router.core import priority
from fallback_ladder.router.core.capacity import Capacity, Share
from fallback_ladder.router.core.ladder import Ladders
from fallback_ladder.router.core.occupancy import CONTESTED_SECONDS, WANTED_SECONDS
from fallback_ladder.router.core.tenants import Account, Priority, Tenants

AccountName = tuple[str, str, Priority, str]  # ladder, tenant, priority, rung
_LEAST_RATE = 0.01  # tokens a second that are worth reporting


@dataclass(frozen=True)
class TenantCounts:
    """One replica's."""

    rates: dict[AccountName, float] = field(default_factory=dict)  # tokens a second
    admitted: dict[str, int] = field(default_factory=dict)  # by tenant
    held_back: dict[str, int] = field(default_factory=dict)
    wanted: dict[str, list[AccountName]] = field(default_factory=dict)  # by URL: who was just turned away there
    # By URL, for each contested server: the requests above `low` that lack a place which this replica cannot free.
    shortfall: dict[str, int] = field(default_factory=dict)


def counts_of(ladders: Ladders, now: float) -> TenantCounts:
    tenants, counts = ladders.tenants, TenantCounts()
    if not tenants.claims:
        return counts
    names = {
        account: (*name, rung) for name, claim in tenants.claims.items() for rung, account in claim.accounts.items()
    }
    counts.rates.update({name: rate for account, name in names.items() if (rate := account.rate(now)) >= _LEAST_RATE})
    for name, tenant in tenants.by_name.items():
        if tenant.admitted or tenant.held_back:
            counts.admitted[name], counts.held_back[name] = tenant.admitted, tenant.held_back
    for url, capacity in ladders.capacities.items():
        occupancy = capacity.occupancy
        if wanted := [names[account] for account in occupancy.wanted_here(now) if account in names]:
            counts.wanted[url] = wanted
        if now - occupancy.contested_at < CONTESTED_SECONDS:
            turned_away = sum(now - at < WANTED_SECONDS for at in occupancy.shortfall)
            counts.shortfall[url] = turned_away + priority.unable_to_start(capacity, now)
    return counts


def use_counts(ladders: Ladders, others: Sequence[TenantCounts], now: float) -> None:
    """`others` are the latest from every other replica."""
    tenants = ladders.tenants
    if not (tenants.is_in_use or any(other.rates for other in others)):
        return
    for claim in tenants.claims.values():
        for own in claim.accounts.values():
            own.elsewhere = 0.0
    admitted, held_back = Counter[str](), Counter[str]()
    for other in others:
        admitted.update(other.admitted)
        held_back.update(other.held_back)
        for name, rate in other.rates.items():
            if account := _account(tenants, name):
                account.elsewhere += rate
    for tenant in tenants.by_name.values():
        if limit := tenant.max_concurrency:
            wanted_elsewhere = held_back[tenant.name] if others or ladders.share.replicas == 1 else limit  # unknown
            tenant.allowance = _allowance(limit, ladders.share, admitted[tenant.name], wanted_elsewhere)
    for url, capacity in ladders.capacities.items():
        wanted = {name for other in others for name in other.wanted.get(url, ())}
        capacity.occupancy.wanted_elsewhere = [account for name in wanted if (account := _account(tenants, name))]
        shortfalls = [other.shortfall[url] for other in others if url in other.shortfall]
        capacity.occupancy.is_contested_elsewhere = bool(shortfalls)
        if shortfall := sum(shortfalls):
            _yield_for_others(capacity, math.ceil(shortfall / len(others)), now)


def _account(tenants: Tenants, name: AccountName) -> Account | None:
    claim = tenants.claim(*name[:3])
    return claim.account(name[3]) if claim else None


def _allowance(limit: int, share: Share, admitted: int, held_back: int) -> int:
    """All that the other replicas do not use or wait for. If they want more than that, an equal part."""
    return min(limit - admitted, max(share.of(limit, 0), limit - admitted - held_back))


def _yield_for_others(capacity: Capacity, count: int, now: float) -> None:
    occupancy = capacity.occupancy
    if now - occupancy.yielded_for_others_at >= WANTED_SECONDS * 0.9:  # sooner, it may be the same report again
        occupancy.yielded_for_others_at = now
        priority.make_yield(capacity, count)
        # The freed slots are for the others, so `low` must not fill them again.
        occupancy.note_slots(len(capacity.flights) - occupancy.yielding, now)
