"""What a chaos run found, and how it is told."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import mean
from typing import NamedTuple

from fallback_ladder.loadtests.chaos.calls import Call
from fallback_ladder.loadtests.chaos.judge import REQUIRED, RIGHT, WRONG, Verdict
from fallback_ladder.rungs.config import printable

_EXAMPLES_EACH = 3
_WARM_REQUESTS, _FLAT = 200_000, 1.03  # in a shorter run, the router's memory is still warming up
_HEADINGS = {RIGHT: "Right", REQUIRED: "Errors that the contract requires", WRONG: "Against the contract"}


class Sample(NamedTuple):
    requests: int
    megabytes: float


@dataclass
class Findings:
    seed: int
    ray: bool
    injected: Counter[str]
    disturbed: Counter[str]
    causes: dict[str, Counter[str]] = field(default_factory=lambda: {group: Counter() for group in _HEADINGS})
    kinds: Counter[str] = field(default_factory=Counter)
    examples: list[str] = field(default_factory=list)
    memory: list[Sample] = field(default_factory=list)
    requests: int = 0
    is_idle: bool = False
    """At the end, nothing was left in flight."""
    seconds: float = 0
    own_cpu: float = 0
    router_cpu: float = 0

    def add(self, verdict: Verdict, call: Call | None = None) -> None:
        self.causes[verdict.group][verdict.cause] += 1
        if call:
            self.requests += 1
            self.kinds[call.kind_name] += 1
        if verdict.group == WRONG and self.causes[WRONG][verdict.cause] <= _EXAMPLES_EACH:
            self.examples.append(f"{verdict.cause}: {call or 'the run'}: {verdict.detail}")

    @property
    def growth(self) -> float | None:
        """The router's memory in the last quarter of the run, against the second. None if the run is too short."""
        sizes, quarter = [sample.megabytes for sample in self.memory], len(self.memory) // 4
        if self.requests < _WARM_REQUESTS or not quarter:
            return None
        return mean(sizes[-quarter:]) / mean(sizes[quarter : 2 * quarter])

    @property
    def passed(self) -> bool:
        return not self.causes[WRONG] and self.is_idle and (self.growth or 1) <= _FLAT

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    def _lines(self) -> Iterator[str]:
        host = "on Ray Serve" if self.ray else "with --no-ray"
        yield f"Seed {self.seed}, {host}: {self.requests:,} requests in {self.seconds:.0f} s, to simulated servers."
        yield f"Kinds: {_listing(self.kinds)}"
        yield f"Wire faults: {_listing(self.injected)}"
        yield f"Disturbances: {_listing(self.disturbed)}"
        for group, heading in _HEADINGS.items():
            yield f"{heading}: {self.causes[group].total():,}"
            yield from (f"{count:>11,}  {cause}" for cause, count in self.causes[group].most_common())
        yield from self.examples
        shown = [*self.memory[:-1][:: max(len(self.memory) // 4, 1)], *self.memory[-1:]]
        yield "Router's memory: " + ", ".join(f"{size:.0f} MB at request {count:,}" for count, size in shown)
        if self.growth is None:
            yield f"Growth is judged only in runs of {_WARM_REQUESTS:,} requests or more."
        else:
            yield f"Growth from the second quarter to the last: {self.growth - 1:+.1%} (at most {_FLAT - 1:+.0%})"
        router, own = (seconds / max(self.requests, 1) * 1000 for seconds in (self.router_cpu, self.own_cpu))
        yield f"CPU for each request: {router:.2f} ms in the router, {own:.2f} ms in the clients and servers"
        yield f"In flight at the end: {'0' if self.is_idle else 'not shown to be 0'}"
        yield "Passed." if self.passed else "Failed."


def _listing(counts: Counter[str]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.most_common()) or "none"
