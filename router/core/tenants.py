"""Who is asking: each key's priority, share and limits, and the tokens that it has lately had."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import get_args

from fallback_ladder.router.core.estimate import Estimate
from fallback_ladder.router.core.quota import Quota, Quotas, Span
from fallback_ladder.rungs.config.schema import Key, PriorityName, Settings

LEAST_MEMORY_SECONDS = 8.0  # how long tokens count against a tenant; longer on a rung whose answers are slow
MEMORY_ANSWERS = 2
EVERYONE = ""  # the one tenant, while no key has any of the settings


class Priority(IntEnum):
    """The lowest number is served first."""

    HIGH = 0
    NORMAL = 1
    LOW = 2

    @property
    def label(self) -> str:
        return _LABELS[self]


PRIORITIES: dict[str, Priority] = {name: Priority[name.upper()] for name in get_args(PriorityName)}
_LABELS = {priority: name for name, priority in PRIORITIES.items()}


class Tenant:
    def __init__(self, name: str, quotas: Quotas, share: float = 1.0) -> None:
        self.name, self.share = name, share
        # Requests that have had a slot and have not ended, on every ladder.
        self.open = quotas.get(f"{name}\topen", Span.OPEN, is_whole=True)
        self.requests = quotas.get(f"{name}\trequests", Span.MINUTE, is_whole=True)
        self.tokens = quotas.get(f"{name}\ttokens", Span.MINUTE)
        self.spend = monthly_spend(name, quotas)
        self.quotas = {
            "max_concurrency": self.open,
            "requests_per_minute": self.requests,
            "tokens_per_minute": self.tokens,
            "max_spend_per_month": self.spend,
        }
        self.limits: tuple[Quota, ...] = ()  # those that a request must have room in before it starts
        self.rates: tuple[Quota, ...] = ()  # those of them that are by the minute
        self.estimate = Estimate()
        self.held_back = 0  # requests that wait for their first slot

    def configure(self, key: Key) -> None:
        self.share = key.share
        for setting, quota in self.quotas.items():
            quota.resize(getattr(key, setting))
        self.rates = tuple(quota for quota in (self.requests, self.tokens) if quota.is_set)
        self.limits = (self.open, *self.rates) if self.open.is_set else self.rates

    def count_request(self, now: float) -> None:
        if self.requests.is_set:
            self.requests.take(1, now)

    def turn_away(self, tokens: float, now: float) -> None:
        for quota in self.limits:
            quota.turn_away(tokens if quota is self.tokens else 1, now)

    def note_waiting(self) -> None:
        for quota in self.limits:
            if not quota.has_room:
                quota.waiting = [self.held_back * (self.estimate.latest if quota is self.tokens else 1)]


def monthly_spend(tenant: str, quotas: Quotas) -> Quota:
    return quotas.get(f"{tenant}\tmonth", Span.MONTH)


@dataclass(eq=False, slots=True)
class Claim:
    """One tenant's requests of one priority. Every request has one."""

    tenant: Tenant
    priority: Priority
    accounts: dict[str, "Account"] = field(default_factory=dict)  # by the rung's `pool`
    is_low: bool = field(init=False)  # looking up a member of an enum is slow, and every request needs this often

    def __post_init__(self) -> None:
        self.is_low = self.priority is Priority.LOW

    def account(self, pool: str) -> "Account":
        """To read. One that has had nothing is not kept."""
        return self.accounts.get(pool) or Account(self, pool)

    def open_account(self, pool: str) -> "Account":
        return self.accounts.get(pool) or self.accounts.setdefault(pool, Account(self, pool))

    def usage(self, now: float, next_tokens: int) -> float:
        """As `Account.usage`, over all the rungs."""
        rate, memory = 0.0, LEAST_MEMORY_SECONDS
        for account in self.accounts.values():
            rate, memory = rate + account.rate(now), max(memory, account.memory)
        return (rate + next_tokens / 2 / memory) / self.tenant.share


# These have no limit, and no tenant of their priority goes before them. They ask whether there is room for anyone.
ANYONE = {priority: Claim(Tenant(EVERYONE, Quotas(), share=math.inf), priority) for priority in Priority}


@dataclass(eq=False, slots=True)
class Account:
    """The tokens that a claim has lately had from one rung, prompts and answers alike."""

    claim: Claim
    pool: str
    memory: float = LEAST_MEMORY_SECONDS
    unreported: float = 0  # through this router, since its last report
    _rate: float = 0.0
    _charged_at: float = 0.0

    def rate(self, now: float) -> float:
        """Tokens a second through all the routers, as a moving mean."""
        age = now - self._charged_at
        return self._rate * math.exp(-age / self.memory) if age > 0 else self._rate

    def charge(self, tokens: int, service_seconds: float | None, now: float) -> None:
        """An attempt is charged an estimate as it starts, and the difference, which may be negative, as it ends."""
        rate, memory = self.rate(now), MEMORY_ANSWERS * (service_seconds or 0.0)
        self.memory = memory if memory > LEAST_MEMORY_SECONDS else LEAST_MEMORY_SECONDS
        rate += tokens / self.memory
        self._rate, self._charged_at = rate if rate > 0 else 0.0, now
        self.unreported += tokens

    def add(self, tokens: float, now: float) -> None:
        """What it had through another router."""
        self._rate, self._charged_at = max(0.0, self.rate(now) + tokens / self.memory), now

    def usage(self, now: float, next_tokens: int) -> float:
        """Tokens a second for each unit of share. The lowest is served next.

        Half of the next request counts too. Otherwise a small share would round up, by a whole request at a time.
        """
        return (self.rate(now) + next_tokens / 2 / self.memory) / self.claim.tenant.share

    def is_behind(self, others: Iterable["Account"], margin: float, next_tokens: int, now: float) -> bool:
        """Whether any of them has a better priority, or the same and has had `margin` times less for its share."""
        claim, bar = self.claim, self.usage(now, next_tokens) / margin
        for other in others:
            if other.claim.priority is not claim.priority:
                if other.claim.priority < claim.priority:
                    return True
            elif bar and other.claim is not claim and other.usage(now, next_tokens) < bar:
                return True
        return False


_ANY_KEY = (EVERYONE, Priority.NORMAL)


class Tenants:
    """Every tenant of one replica. Until a key has one of the settings, all keys count as one tenant."""

    def __init__(self, quotas: Quotas) -> None:
        self._quotas = quotas
        self.by_name: dict[str, Tenant] = {}
        self.claims: dict[tuple[str, Priority], Claim] = {}
        self.keys: list[Key] = []  # all of the file's, if any has one of the settings

    def configure(self, settings: Settings) -> None:
        """A key that keeps its name keeps its counts."""
        earlier, self.by_name = self.by_name, {}
        self.keys = settings.keys if any(key.has_sharing_settings for key in settings.keys) else []
        for key in self.keys:
            tenant = self.by_name[key.name] = earlier.get(key.name) or Tenant(key.name, self._quotas)
            tenant.configure(key)
        if not self.keys:
            self.by_name[EVERYONE] = earlier.get(EVERYONE) or Tenant(EVERYONE, self._quotas)
        self.claims = {
            (name, priority): self.claims.get((name, priority)) or Claim(tenant, priority)
            for name, tenant in self.by_name.items()
            for priority in Priority
        }

    def claim_for(self, key: Key | None, asked: Priority = Priority.HIGH) -> Claim:
        """`asked` is the request's own priority, which can only lower its key's."""
        tenant, priority = (key.name, PRIORITIES[key.priority]) if key and self.keys else _ANY_KEY
        return self.claims[tenant, asked if asked > priority else priority]
