"""Which endpoint takes a request now. Asking changes nothing.

The highest rung with an `up` endpoint that fits and has room; failing that, the highest with a `recovering` one.
A long prompt passes endpoints where it would evict other sessions. If that leaves none, it takes the lowest of them.
"""

import math
from collections.abc import Mapping

from msgspec import Struct, field

from fallback_ladder.router.core import priority
from fallback_ladder.router.core.affinity import best_of, welcoming
from fallback_ladder.router.core.endpoint import Endpoint
from fallback_ladder.router.core.health import Health, State
from fallback_ladder.router.core.ladder import LadderState, RungState
from fallback_ladder.router.core.need import LASTING, Need, Reason
from fallback_ladder.router.core.quota import lacks_room
from fallback_ladder.rungs.config import LocalRung, Rung

# When a rung's endpoints give different reasons, the earliest here speaks for the rung.
_TELLING_FIRST = (Reason.FULL, Reason.FAILED, Reason.TIMEOUT, Reason.REJECTED, Reason.RECOVERING, Reason.DOWN)
_UP, _DOWN = State.UP, State.DOWN  # looking up a member of an enum is slow

# Where a request has failed: the reason, and the endpoint's count of falls then. One that has since fallen and
# come back may be tried again.
Tried = dict[Health, tuple[Reason, int]]


class Placement(Struct):
    rung: RungState | None = None
    endpoint: Endpoint | None = None
    reasons: dict[str, Reason] = field(default_factory=dict)  # for each model rung that was passed
    full: list[tuple[RungState, Endpoint]] = field(default_factory=list)  # what waiting might win
    opens_after: float = math.inf  # seconds of waiting after which a held rung opens
    displaces: bool = False  # the endpoint has room only because a `low` request there can yield
    is_over_limit: bool = False  # its key is at one of its limits, so no rung was considered


def place(ladder: LadderState, need: Need, tried: Tried, now: float, waited: float = 0.0) -> Placement:
    if need.claim.tenant.limits and is_over_limit(need):
        return Placement(is_over_limit=True)
    placement = Placement()
    standby: list[tuple[RungState, list[Endpoint]]] = []
    crowded: tuple[RungState, list[Endpoint]] | None = None
    for rung in ladder.rungs:
        ready, recovering, reason = _survey(rung, need, tried, now, placement)
        if placement.full and (ready or recovering) and _is_held(rung, placement, waited):
            ready, recovering, reason = [], [], Reason.HELD
        if need.prefixes and ready:
            if crowded and waited < rung.config.overflow_after_seconds:
                ready, recovering, reason = [], [], Reason.HELD
            elif welcome := welcoming(ready, need, now):
                ready = welcome
            else:
                crowded, ready, reason = (rung, ready), [], Reason.FULL
        if ready:
            _choose(placement, rung, ready, need, now)
            return placement
        if recovering:
            standby.append((rung, recovering))
        placement.reasons[rung.name] = reason
    if crowded or standby:
        rung, endpoints = crowded or standby[0]
        above = ladder.rungs[: ladder.rungs.index(rung)]
        placement.reasons = {better.name: placement.reasons[better.name] for better in above}
        _choose(placement, rung, endpoints, need, now)
    return placement


def is_over_limit(need: Need) -> bool:
    return not need.is_admitted and lacks_room(need.claim.tenant.limits)


def without_the_full(tried: Tried) -> Tried:
    """A request that has nowhere else to go may wait for an endpoint that was only full."""
    return {health: earlier for health, earlier in tried.items() if earlier[0] is not Reason.FULL}


def exclusion(name: str, supports: frozenset[str], enabled: bool, need: Need) -> Reason | None:
    """Why a rung of any kind is closed to a request, whatever its health."""
    if not need.allows(name):
        return Reason.SKIPPED
    if not need.features <= supports:
        return Reason.UNSUPPORTED
    return None if enabled else Reason.DRAINING


def closed_to(need: Need, rung: Rung, ladder: LadderState) -> Reason | None:
    return exclusion(rung.name, rung.supports, rung.enabled and rung.name not in ladder.drained, need)


def writers_for(ladder: LadderState, need: Need, stored: str, is_in_place: bool) -> frozenset[str] | None:
    """Whose stored answers will do; None allows any. In its place above a model, only what better rungs wrote."""
    return frozenset(filter(need.allows, ladder.above(stored))) if is_in_place else need.allowed


def is_too_long(model_reasons: Mapping[str, Reason]) -> bool:
    """Whether the prompt fits no rung, up or down. The client must hear that, so the static answer is not used."""
    return LASTING.issuperset(model_reasons.values()) and Reason.TOO_LONG in model_reasons.values()


def best_rung(ladder: LadderState, need: Need) -> RungState | None:
    """The highest model rung that the request may use, up or not. Its 400 is the client's."""
    return next((rung for rung in ladder.rungs if not _exclusion(rung, need)), None)


def may_return(ladder: LadderState, need: Need) -> bool:
    """Whether a rung that could take the request is out of use, in whole or in part, but not disabled in the file."""
    for rung in ladder.rungs:
        if rung.config.enabled and _exclusion(rung, need) in (None, Reason.DRAINING):
            out = [one for one in rung.endpoints if rung.drained or one.state in (State.DOWN, State.DRAINING)]
            is_awaited = not rung.endpoints and (isinstance(rung.config, LocalRung) or rung.config.discover)
            if is_awaited or any(not endpoint.misfit(need) for endpoint in out):
                return True
    return False


def could_take(ladder: LadderState, need: Need, tried: Tried, now: float) -> bool:
    """Whether a working endpoint could take the request, now or when it has room."""
    placement = place(ladder, need, without_the_full(tried), now)
    return bool(placement.endpoint or placement.full)


def _exclusion(rung: RungState, need: Need) -> Reason | None:
    if need.claim.is_low and rung.token_price:
        return Reason.SKIPPED
    excluded = exclusion(rung.name, rung.supports, rung.is_enabled and not rung.drained, need)
    if rung.token_price and not excluded and lacks_room(rung.budget.limits_on(need.claim)):
        return Reason.OVER_BUDGET
    return excluded


def _survey(
    rung: RungState, need: Need, tried: Tried, now: float, placement: Placement
) -> tuple[list[Endpoint], list[Endpoint], Reason]:
    """The rung's up and recovering endpoints that can take the request, and the reason to give if it is passed."""
    ready: list[Endpoint] = []
    recovering: list[Endpoint] = []
    if excluded := _exclusion(rung, need):
        return ready, recovering, excluded
    reasons = []
    for endpoint in rung.endpoints:
        health, earlier = endpoint.health, tried.get(endpoint.health)
        if earlier and (earlier[1] == health.falls or health.state is State.DOWN):
            reasons.append(earlier[0])
            if earlier[0] is Reason.FULL and endpoint.state in (State.UP, State.RECOVERING):
                placement.full.append((rung, endpoint))
        elif misfit := endpoint.misfit(need):
            reasons.append(misfit)
        elif endpoint.leaving:
            reasons.append(Reason.DRAINING)
        elif health.state is _DOWN:
            reasons.append(Reason.DOWN)
        elif not priority.admits(endpoint, need, now):
            reasons.append(Reason.FULL)
            placement.full.append((rung, endpoint))
        elif health.state is _UP:
            ready.append(endpoint)
        else:
            recovering.append(endpoint)
            reasons.append(Reason.RECOVERING)
    if len(reasons) > 1:
        reasons = [reason for reason in _TELLING_FIRST if reason in reasons] or reasons
    return ready, recovering, reasons[0] if reasons else Reason.DOWN


def _is_held(rung: RungState, placement: Placement, waited: float) -> bool:
    delay = rung.config.overflow_after_seconds
    if waited >= delay or not any(better is not rung for better, _ in placement.full):
        return False
    placement.opens_after = min(placement.opens_after, delay)
    return True


def _choose(placement: Placement, rung: RungState, endpoints: list[Endpoint], need: Need, now: float) -> None:
    if len(endpoints) > 1:
        endpoints = [endpoint for endpoint in endpoints if priority.is_free(endpoint, need, now)] or endpoints
    chosen = endpoints[0] if len(endpoints) == 1 else best_of(endpoints, need, now)
    placement.rung, placement.endpoint = rung, chosen
    placement.displaces = bool(chosen.server.low) and not chosen.has_room(need, now)
