"""Who is asking: each key's priority, share and limit, and the tokens that it has lately had."""

import math
from dataclasses import dataclass, field
from enum import IntEnum
from typing import get_args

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
        return self.name.lower()


PRIORITIES: dict[str, Priority] = {name: Priority[name.upper()] for name in get_args(PriorityName)}


@dataclass(eq=False, slots=True)
class Tenant:
    name: str
    share: float = 1.0
    max_concurrency: int | None = None
    allowance: float = math.inf  # this replica's part of `max_concurrency`
    admitted: int = 0  # requests that have had a slot and have not ended, on every ladder
    held_back: int = 0  # requests that wait for their first slot


@dataclass(eq=False, slots=True)
class Claim:
    """One tenant's requests of one priority on one ladder."""

    ladder: str
    tenant: Tenant
    priority: Priority
    in_flight: int = 0
    accounts: dict[str, "Account"] = field(default_factory=dict)  # by rung

    def account(self, rung: str) -> "Account":
        return self.accounts.get(rung) or self.accounts.setdefault(rung, Account(self))

    def usage(self, now: float, next_tokens: int) -> float:
        """As `Account.usage`, over all the rungs."""
        accounts = self.accounts.values()
        memory = max((account.memory for account in accounts), default=LEAST_MEMORY_SECONDS)
        rate = sum(account.rate(now) + account.elsewhere for account in accounts)
        return (rate + next_tokens / 2 / memory) / self.tenant.share


@dataclass(eq=False, slots=True)
class Account:
    """The tokens that a claim has lately had from one rung, prompts and answers alike."""

    claim: Claim
    memory: float = LEAST_MEMORY_SECONDS
    elsewhere: float = 0.0  # tokens a second through the other replicas
    _rate: float = 0.0
    _charged_at: float = 0.0

    def rate(self, now: float) -> float:
        """Tokens a second through this replica, as a moving mean."""
        return self._rate * math.exp(min(0, self._charged_at - now) / self.memory)

    def charge(self, tokens: int, service_seconds: float | None, now: float) -> None:
        """An attempt is charged an estimate as it starts, and the difference, which may be negative, as it ends."""
        rate, self.memory = self.rate(now), max(LEAST_MEMORY_SECONDS, MEMORY_ANSWERS * (service_seconds or 0))
        self._rate, self._charged_at = max(0.0, rate + tokens / self.memory), now

    def usage(self, now: float, next_tokens: int) -> float:
        """Tokens a second for each unit of share. The lowest is served next.

        Half of the next request counts too. Otherwise a small share would round up, by a whole request at a time.
        """
        return (self.rate(now) + self.elsewhere + next_tokens / 2 / self.memory) / self.claim.tenant.share

    def goes_before(self, other: "Account", margin: float, next_tokens: int, now: float) -> bool:
        """Whether its priority is better, or is the same and the other has had `margin` times as much for its share."""
        if self.claim.priority is not other.claim.priority:
            return self.claim.priority < other.claim.priority
        return self.usage(now, next_tokens) * margin < other.usage(now, next_tokens)


class Tenants:
    """Every tenant of one replica.

    Until a key has one of the settings, or a request lowers its priority, there are no claims, and requests are routed
    at no extra cost. A request's header alone does not start fair shares: all keys then count as one tenant.
    """

    def __init__(self) -> None:
        self.by_name: dict[str, Tenant] = {}
        self.claims: dict[tuple[str, str, Priority], Claim] = {}  # by ladder, tenant and priority
        self.keys: list[Key] = []  # all of the file's, if any has one of the settings
        self.is_in_use = False
        self._settings: Settings | None = None

    def configure(self, settings: Settings) -> None:
        """A key that keeps its name keeps its counts."""
        if settings is self._settings:
            return
        self._settings, earlier, self.by_name = settings, self.by_name, {}
        self.keys = settings.keys if any(key.has_sharing_settings for key in settings.keys) else []
        for key in self.keys:
            tenant = self.by_name[key.name] = earlier.get(key.name) or Tenant(key.name)
            if key.max_concurrency != tenant.max_concurrency:
                tenant.allowance = key.max_concurrency or math.inf
            tenant.share, tenant.max_concurrency = key.share, key.max_concurrency
        if not self.keys:
            self.by_name[EVERYONE] = earlier.get(EVERYONE) or Tenant(EVERYONE)
        self.claims = {
            name: claim
            for name, claim in self.claims.items()
            if name[0] in settings.ladders and name[1] in self.by_name
        }
        self.is_in_use = bool(self.keys or self.claims)

    def claim_for(self, ladder: str, key: Key | None, asked: Priority | None = None) -> Claim | None:
        """`asked` is the request's own priority, which can only lower its key's."""
        if not self.is_in_use and asked is not Priority.LOW:
            return None
        priority = PRIORITIES[key.priority] if key else Priority.NORMAL
        tenant = key.name if key and self.keys else EVERYONE
        return self.claim(ladder, tenant, priority if asked is None else max(priority, asked))

    def claim(self, ladder: str, tenant: str, priority: Priority) -> Claim | None:
        """None for a tenant that this replica's file does not have."""
        name = (ladder, tenant, priority)
        if name not in self.claims and tenant in self.by_name:
            self.claims[name] = Claim(ladder, self.by_name[tenant], priority)
            self.is_in_use = True
        return self.claims.get(name)
