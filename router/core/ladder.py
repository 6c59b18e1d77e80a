"""One ladder as one file gives it, with its live state. `ladders` carries that state from file to file."""

import math
from dataclasses import dataclass, field

from fallback_ladder.router.core import probes
from fallback_ladder.router.core.alert import DegradedAlert
from fallback_ladder.router.core.endpoint import Endpoint
from fallback_ladder.router.core.health import Damper, State
from fallback_ladder.router.core.need import Need
from fallback_ladder.router.core.reference import Agreement, Reference, propose
from fallback_ladder.router.core.rollout import Rollout
from fallback_ladder.router.core.spend import Budget
from fallback_ladder.rungs.config.schema import CacheRung, Ladder, LocalRung, ServerRung, SimilarRung, StaticRung
from fallback_ladder.rungs.config.values import covers_all

DEMAND_WINDOW_SECONDS = 30.0
SPILLS_TO_WAKE = 5  # in that window, on one replica: a burst, or ten a minute
ASSUMED_SERVICE_SECONDS = 5.0  # for demand, until a live answer has been timed


@dataclass(slots=True)
class _RecentCount:
    """It decays over the demand window."""

    count: float = 0.0
    counted_at: float = 0.0

    def add(self, now: float) -> None:
        self.count, self.counted_at = self.at(now) + 1, now

    def at(self, now: float) -> float:
        age = now - self.counted_at
        return self.count * math.exp(-age / DEMAND_WINDOW_SECONDS) if age > 0 else self.count


@dataclass(eq=False)
class RungState:
    """A model rung."""

    config: ServerRung | LocalRung
    pool: str  # stands for its servers, whatever any ladder calls them
    source: str  # its `same_as`, or else its own LADDER/RUNG
    budget: Budget
    damper: Damper = field(default_factory=lambda: Damper(0))
    endpoints: list[Endpoint] = field(default_factory=list)
    drained: bool = False  # by an operator
    service_seconds: float | None = None  # a moving mean
    _arrivals: _RecentCount = field(default_factory=_RecentCount)
    _spills: _RecentCount = field(default_factory=_RecentCount)

    def __post_init__(self) -> None:
        self.name, price = self.config.name, self.config.price
        self.supports, self.is_enabled = self.config.supports, self.config.enabled  # quicker to read than the config's
        self.token_price = price if price and price.is_by_the_token else None

    @property
    def state(self) -> State:
        if self.drained or not self.config.enabled:
            return State.DRAINING
        found = (state for state in State if any(endpoint.state is state for endpoint in self.endpoints))
        return next(found, State.DOWN)  # `State` lists the best first

    @property
    def in_flight(self) -> int:
        return sum(endpoint.in_flight for endpoint in self.endpoints)

    @property
    def spent_last_hour(self) -> float:
        return self.budget.whole.total

    @property
    def is_over_budget(self) -> bool:
        return not self.budget.whole.has_room and self.budget.whole.is_spent  # the first spares adding up the fleet's

    def turn_away(self, need: Need, now: float) -> None:
        """A request has passed it by for its cost."""
        if price := self.token_price:
            cost = price.of_tokens(*need.claim.tenant.estimate.of(need))
            for quota in self.budget.limits_on(need.claim):
                quota.turn_away(cost, now)

    def reached(self, now: float, is_spilled: bool = False) -> None:
        """`is_spilled` says that a better rung was only full."""
        (self._spills if is_spilled else self._arrivals).add(now)

    def arrival_rate(self, now: float) -> float:
        """A few spilled requests do not count on a rung with no servers, or each would keep a GPU for a cooldown."""
        spills = self._spills.at(now)
        counted = spills if self.endpoints or spills >= SPILLS_TO_WAKE else 0
        return (self._arrivals.at(now) + counted) / DEMAND_WINDOW_SECONDS

    def served(self, seconds: float) -> None:
        mean = self.service_seconds
        self.service_seconds = seconds if mean is None else mean + (seconds - mean) / 16


class LadderState:
    def __init__(self, name: str, config: Ladder) -> None:
        self.name = name
        self.rungs: list[RungState] = []
        self.alert = DegradedAlert()
        self.drained: frozenset[str] = frozenset()  # names of rungs of any kind
        self.agreement = Agreement(config.embedding_model) if config.embedding_model else None
        self.renamed: dict[str, str] = {}  # what this file calls the last one's rungs
        self.config, self.policy = config, config.policy
        self.names = tuple(rung.name for rung in config.rungs)
        self.cache = next((rung for rung in config.rungs if isinstance(rung, CacheRung)), None)
        self.similar = next((rung for rung in config.rungs if isinstance(rung, SimilarRung)), None)
        self.static = next((rung for rung in config.rungs if isinstance(rung, StaticRung)), None)
        models = {rung.name for rung in config.rungs if isinstance(rung, ServerRung | LocalRung)}
        self.stored = tuple(rung for rung in config.rungs if isinstance(rung, CacheRung | SimilarRung))
        self.stored_above_a_model = tuple(rung for rung in self.stored if not models <= self.above(rung.name))
        last_good = self.names.index(config.last_good_rung)
        self.rollout = Rollout(config)
        self._good = frozenset(models.intersection(self.names[: last_good + 1]))

    def above(self, rung: str) -> frozenset[str]:
        return frozenset(self.names[: self.names.index(rung)])

    def now_called(self, names: frozenset[str]) -> frozenset[str]:
        """Names from the last file, without those of rungs that have gone."""
        return frozenset(self.renamed[name] for name in names if name in self.renamed)

    def drain(self, rungs: frozenset[str]) -> None:
        self.drained = rungs
        for rung in self.rungs:
            rung.drained = rung.name in rungs

    def proposal(self) -> Reference | None:
        """The reference that its endpoints would set, or None while a better rung has yet to answer or fail."""
        for rung in self.rungs:
            samples = [one.sample for one in rung.endpoints if one.sample and one.state is not State.DRAINING]
            if any(sample.tried_at is None for sample in samples):
                return None
            if found := [sample.vectors for sample in samples if sample.vectors]:
                return propose(rung.name, found)
        return None

    def adopt(self, agreement: Agreement, reference: Reference, now: float) -> None:
        earlier, agreement.reference = agreement.reference, reference
        if earlier and earlier.vectors == reference.vectors:
            return
        for endpoint in (endpoint for rung in self.rungs for endpoint in rung.endpoints):
            if sample := endpoint.sample:
                probes.enforce_reference(endpoint, sample, now)
                if sample.agrees:  # it was waiting only for this, so it owes no streak
                    endpoint.problem = None
                    endpoint.health.start_up()

    def trusts(self, endpoint: Endpoint) -> bool:
        """False if, while it held a request, its vectors were found to differ or the file named another model."""
        sample = endpoint.sample
        return sample is None or (sample.agreement is self.agreement and not sample.objection)

    def is_degraded(self, rung: str) -> bool:
        return rung not in self._good

    def check_alert(self, now: float) -> None:
        well = covers_all(
            rung.config.percent
            for rung in self.rungs
            if rung.name in self._good and rung.state is State.UP and not rung.is_over_budget
        )
        self.alert.observe(not well, self.policy.max_degraded_seconds, now)

    def demand(self, rung: RungState, now: float) -> float:
        """How many requests the rung would hold if it took all that reach it."""
        timed = (other.service_seconds for other in (rung, *self.rungs) if other.service_seconds is not None)
        return rung.arrival_rate(now) * next(timed, ASSUMED_SERVICE_SECONDS)
