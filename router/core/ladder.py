"""The live state of every ladder, kept across changes to the file."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from fallback_ladder.router.core import probes
from fallback_ladder.router.core.alert import DegradedAlert
from fallback_ladder.router.core.capacity import Capacity, Share
from fallback_ladder.router.core.endpoint import Endpoint
from fallback_ladder.router.core.health import Damper, Health, State
from fallback_ladder.router.core.reference import Agreement, Reference, References, Sample, propose
from fallback_ladder.router.core.spend import Spending
from fallback_ladder.router.core.tenants import Tenants
from fallback_ladder.rungs.config.schema import (
    CacheRung,
    Ladder,
    LocalRung,
    ServerRung,
    Settings,
    SimilarRung,
    StaticRung,
)

DEMAND_WINDOW_SECONDS = 30.0
SPILLS_TO_WAKE = 5  # in that window, on one replica: a burst, or ten a minute
ASSUMED_SERVICE_SECONDS = 5.0  # for demand, until a live answer has been timed
_BEST_FIRST = list(State)

Addresses = Callable[[ServerRung | LocalRung], Sequence[str]]


@dataclass(slots=True)
class _RecentCount:
    """It decays over the demand window."""

    count: float = 0.0
    counted_at: float = 0.0

    def add(self, now: float) -> None:
        self.count, self.counted_at = self.at(now) + 1, now

    def at(self, now: float) -> float:
        return self.count * math.exp(min(0, self.counted_at - now) / DEMAND_WINDOW_SECONDS)


@dataclass(eq=False)
class RungState:
    """A model rung."""

    config: ServerRung | LocalRung
    damper: Damper
    endpoints: list[Endpoint] = field(default_factory=list)
    drained: bool = False  # by an operator
    service_seconds: float | None = None  # a moving mean
    servers: str = ""  # its `same_as`, or else its own LADDER/RUNG
    spending: Spending = field(default_factory=Spending)
    _arrivals: _RecentCount = field(default_factory=_RecentCount)
    _spills: _RecentCount = field(default_factory=_RecentCount)

    def __post_init__(self) -> None:
        self.name = self.config.name  # a rung that the file renames is a new rung

    @property
    def state(self) -> State:
        if self.drained or not self.config.enabled:
            return State.DRAINING
        return min((endpoint.state for endpoint in self.endpoints), key=_BEST_FIRST.index, default=State.DOWN)

    @property
    def in_flight(self) -> int:
        return sum(endpoint.in_flight for endpoint in self.endpoints)

    @property
    def is_over_budget(self) -> bool:
        limit = self.config.max_spend_per_hour
        return limit is not None and self.spending.last_hour(self.servers) >= limit

    def charge(self, prompt_tokens: int, answer_tokens: int) -> float | None:
        """Count an attempt's tokens, however it ended. Returns their cost, if they have a price."""
        if not ((price := self.config.price) and price.is_by_the_token):
            return None
        self.spending.charge(self.servers, cost := price.of_tokens(prompt_tokens, answer_tokens))
        return cost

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
        self.config = config
        self.agreement: Agreement | None = None  # if it embeds
        self.configure(config)

    def configure(self, config: Ladder) -> None:
        model = config.embedding_model
        if config.task != self.config.task or model != (self.agreement and self.agreement.model):
            self.rungs, self.agreement = [], Agreement(model) if model else None  # nothing has been shown to serve this
        self.config, self.policy = config, config.policy
        self.names = tuple(rung.name for rung in config.rungs)
        self.cache = next((rung for rung in config.rungs if isinstance(rung, CacheRung)), None)
        self.similar = next((rung for rung in config.rungs if isinstance(rung, SimilarRung)), None)
        self.static = next((rung for rung in config.rungs if isinstance(rung, StaticRung)), None)
        models = {rung.name for rung in config.rungs if isinstance(rung, ServerRung | LocalRung)}
        self.stored = tuple(rung for rung in config.rungs if isinstance(rung, CacheRung | SimilarRung))
        self.stored_above_a_model = tuple(rung for rung in self.stored if not models <= self.above(rung.name))
        last_good = self.names.index(self.policy.degraded_below or self.names[0])
        self._good = frozenset(models.intersection(self.names[: last_good + 1]))

    def above(self, rung: str) -> frozenset[str]:
        return frozenset(self.names[: self.names.index(rung)])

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
        well = any(
            rung.name in self._good and rung.state is State.UP and not rung.is_over_budget for rung in self.rungs
        )
        self.alert.observe(not well, self.policy.max_degraded_seconds, now)

    def demand(self, rung: RungState, now: float) -> float:
        """How many requests the rung would hold if it took all that reach it."""
        timed = (other.service_seconds for other in (rung, *self.rungs) if other.service_seconds is not None)
        return rung.arrival_rate(now) * next(timed, ASSUMED_SERVICE_SECONDS)


def listed_addresses(rung: ServerRung | LocalRung) -> Sequence[str]:
    return rung.url if isinstance(rung, ServerRung) else [f"local:{rung.model}"]


class Ladders:
    """Every ladder of one replica."""

    def __init__(self) -> None:
        self.share = Share()
        self.tenants = Tenants()
        self.spending = Spending()
        self.by_name: dict[str, LadderState] = {}
        self.capacities: dict[str, Capacity] = {}

    def configure(self, settings: Settings, addresses: Addresses = listed_addresses) -> None:
        """Adopt new settings. Whatever keeps its name and URL keeps its state; anything new starts down."""
        self.tenants.configure(settings)
        ladders = {}
        for name, config in settings.ladders.items():
            ladder = ladders[name] = self.by_name.pop(name) if name in self.by_name else LadderState(name, config)
            ladder.configure(config)
            known = {rung.name: rung for rung in ladder.rungs}
            ladder.rungs = [
                self._rung(known.get(rung.name), rung, ladder, addresses(rung))
                for rung in config.rungs
                if isinstance(rung, ServerRung | LocalRung)
            ]
        for removed in self.by_name.values():
            removed.rungs = []  # nothing probes them any more
        self.by_name = ladders
        used = {endpoint.url for _, _, endpoint in self.endpoints()}
        self.capacities = {url: held for url, held in self.capacities.items() if url in used or held.flights}

    def endpoints(self) -> Iterator[tuple[LadderState, RungState, Endpoint]]:
        for ladder in self.by_name.values():
            for rung in ladder.rungs:
                for endpoint in rung.endpoints:
                    yield ladder, rung, endpoint

    def references(self) -> References:
        return {
            (name, ladder.agreement.model): ladder.agreement.reference or ladder.proposal()
            for name, ladder in self.by_name.items()
            if ladder.agreement
        }

    def adopt(self, references: References, now: float) -> None:
        for name, ladder in self.by_name.items():
            if ladder.agreement and (reference := references.get((name, ladder.agreement.model))):
                ladder.adopt(ladder.agreement, reference, now)

    def _rung(
        self, rung: RungState | None, config: ServerRung | LocalRung, ladder: LadderState, urls: Sequence[str]
    ) -> RungState:
        rung = rung or RungState(config, Damper(0))
        rung.config, rung.damper.hysteresis = config, ladder.policy.promotion_hysteresis
        rung.servers, rung.spending = config.same_as or f"{ladder.name}/{config.name}", self.spending
        timings = config.timings(ladder.policy)
        known = {endpoint.url: endpoint for endpoint in rung.endpoints}
        rung.endpoints = []
        for url in urls:
            capacity = self.capacities.setdefault(url, Capacity(self.share))
            endpoint = known.get(url) or Endpoint(url, config, timings, Health(rung.damper), capacity)
            endpoint.configure(config, timings)
            endpoint.task = ladder.config.task
            endpoint.sample = endpoint.sample or (Sample(ladder.agreement) if ladder.agreement else None)
            rung.endpoints.append(endpoint)
        return rung
