"""An operator's order to take a rung, or one of its endpoints, out of service."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fallback_ladder.router.core.ladder import LadderState
from fallback_ladder.rungs.config import LocalRung, ServerRung
from fallback_ladder.rungs.discovery import Found

BY_OPERATOR = "drained by an operator"
Target = tuple[str, str, str | None]


@dataclass(frozen=True, slots=True)
class Drain:
    ladder: str
    rung: str
    endpoint: str | None = None  # its URL, as status shows it
    until: float | None = None  # Unix time

    @property
    def target(self) -> Target:
        return self.ladder, self.rung, self.endpoint


@dataclass(frozen=True, slots=True)
class DrainChange:
    """The start or end of a drain. An end is kept, so that an older start from elsewhere cannot bring it back."""

    drain: Drain
    at: float  # Unix time
    is_ended: bool = False

    def holds(self, now: float) -> bool:
        return not self.is_ended and (self.drain.until is None or now < self.drain.until)


DrainChanges = dict[Target, DrainChange]


def latest(known: DrainChanges, others: DrainChanges) -> DrainChanges:
    return known | {key: other for key, other in others.items() if key not in known or other.at > known[key].at}


def shown_url(url: str) -> str:
    """A query may hold a key."""
    return url.partition("?")[0]


def apply_drains(
    ladder: LadderState, drains: Sequence[Drain], found: Callable[[ServerRung | LocalRung], Found]
) -> None:
    targets = {drain.target for drain in drains}
    for rung in ladder.rungs:  # a drain of the servers that it shares is its own too
        shared = (drain for drain in drains if f"{drain.ladder}/{drain.rung}" == rung.config.same_as)
        targets.update((ladder.name, rung.name, drain.endpoint) for drain in shared)
    ladder.drain(frozenset(name for name in ladder.names if (ladder.name, name, None) in targets))
    for rung in ladder.rungs:
        leaving = {member.url: member.leaving for member in found(rung.config).members}
        for endpoint in rung.endpoints:
            is_drained = (ladder.name, rung.name, shown_url(endpoint.url)) in targets
            endpoint.leaving = BY_OPERATOR if is_drained else leaving[endpoint.url]
