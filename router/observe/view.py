"""The ladders as one replica sees them, in the shape of the status JSON."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from fallback_ladder.router.core.endpoint import Endpoint
from fallback_ladder.router.core.health import State
from fallback_ladder.router.core.ladder import RungState
from fallback_ladder.router.core.ladders import Ladders
from fallback_ladder.router.core.need import Need
from fallback_ladder.router.live.directory import Directory
from fallback_ladder.router.live.drains import BY_OPERATOR, shown_url
from fallback_ladder.router.live.ladder import LiveLadder
from fallback_ladder.router.live.registry import Registry
from fallback_ladder.router.request.handler import OpenRequest
from fallback_ladder.rungs.config import CacheRung, Key, Rung, ServerRung, SimilarRung
from fallback_ladder.rungs.discovery import Found, Member

Json = dict[str, Any]
_TYPICAL = Need(prompt_tokens=128)
_DISABLED = "disabled in the ladder file"
_UNPROVEN = "it has yet to pass a probe and a canary"


def view_ladders(registry: Registry, keys: Sequence[Key], requests: Iterable[OpenRequest]) -> Json:
    now, real = registry.clock.now(), registry.clock.real()
    held = Counter[tuple[str, str]]()
    waits: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))  # by ladder and tenant
    for request in requests:
        if driver := request.driver:
            held[request.ladder, request.tenant] += driver.walk.lease is not None
            if driver.walk.waiter and driver.waiting_since is not None:
                waits[request.ladder][request.tenant].append(driver.waited + real - driver.waiting_since)
    return {
        name: _ladder(live, registry.directory, now)
        | {
            "waiting": sum(map(len, waits[name].values())),
            "tenants": [
                _tenant(key, held[name, key.name], waits[name][key.name])
                for key in keys
                if key.admin != "read" and (key.ladders is None or name in key.ladders)
            ],
        }
        for name, live in registry.live.items()
    }


def add_spend(view: Json, ladders: Ladders) -> None:
    """It is no part of each look, since it adds up an hour of every router's charges."""
    for name, ladder in ladders.by_name.items():
        spent = {rung.name: round(rung.spent_last_hour, 9) for rung in ladder.rungs if rung.token_price}
        for rung in view[name]["rungs"]:
            rung["spend_last_hour"] = spent.get(rung["name"])


def _tenant(key: Key, held: int, waits: list[float]) -> Json:
    settings = {"name": key.name, "priority": key.priority, "share": key.share, "max_concurrency": key.max_concurrency}
    longest = round(max(waits, default=0), 1)
    return settings | {"in_flight": held, "waiting": len(waits), "longest_wait_seconds": longest}


def _ladder(live: LiveLadder, directory: Directory, now: float) -> Json:
    ladder = live.ladder
    rungs = [_model_rung(rung, directory.found(rung.config), ladder.demand(rung, now), now) for rung in ladder.rungs]
    main = [rung for rung in rungs if rung["percent"] in (None, 100)] or rungs  # not a model that is being tried
    recovering = [rung for rung in main if rung["state"] == State.RECOVERING]
    floors = [_floor_rung(rung, live) for rung in (*ladder.stored, ladder.static) if rung]
    serving = [rung for rung in main if rung["state"] == State.UP and not rung["over_budget"]] or recovering
    serving += [rung for rung in floors if rung["state"] == State.UP]
    reference = ladder.agreement.reference if ladder.agreement else None
    return {
        "task": ladder.config.task,
        "reference": {"rung": reference.rung, "dimensions": len(reference.vectors["short"])} if reference else None,
        "rung": serving[0]["name"] if serving else None,
        "degraded": ladder.alert.since is not None,
        "degraded_below": ladder.config.last_good_rung,
        "degraded_seconds": round(ladder.alert.seconds(now), 1),
        "max_degraded_seconds": ladder.policy.max_degraded_seconds,
        "alert": ladder.alert.firing,
        "rungs": sorted(rungs + floors, key=lambda rung: ladder.names.index(rung["name"])),
    }


def _rung(config: Rung, state: State, reason: str | None) -> Json:
    blank = {"full": False, "cause": None, "notice": None, "limit": None, "promotion": None, "same_as": None}
    named = {"name": config.name, "kind": config.kind, "state": state.value, "reason": reason}
    blank |= {"spend_last_hour": None, "over_budget": False, "health": None, "problem": None, "servers": None}
    blank |= {"running": None, "waiting": None, "kv_usage": None, "percent": None}
    return named | {"enabled": config.enabled, "in_flight": 0, "demand": 0.0, "endpoints": []} | blank


def _floor_rung(config: Rung, live: LiveLadder) -> Json:
    if not config.enabled:
        return _rung(config, State.DRAINING, _DISABLED)
    if isinstance(config, SimilarRung):
        rung = _similar_rung(config, live)
    elif problem := live.cache.problem if live.cache and isinstance(config, CacheRung) else None:
        rung = _rung(config, State.DOWN, live.scrub(problem))
    else:
        rung = _rung(config, State.UP, None)
    rung |= {"health": rung["state"], "problem": rung["reason"]}
    return rung | {"state": State.DRAINING.value, "reason": BY_OPERATOR} if config.name in live.ladder.drained else rung


def _similar_rung(config: SimilarRung, live: LiveLadder) -> Json:
    cache, similar = live.ladder.cache, live.similar
    if similar is None or (cache and cache.name in live.ladder.drained):
        return _rung(config, State.DRAINING, "the cache that it draws on is drained")
    problem, measured = similar.status.problem, similar.status.measured
    evidence = {
        "entries": measured.entries,
        "trials": measured.trials,
        "answerable": measured.answerable / measured.trials if measured.trials else 0.0,
        "disagreement": measured.disagreed / measured.answerable if measured.answerable else None,
        "max_wrong": config.max_wrong,
        "backlog": similar.backlog,
        "dropped": similar.dropped,
    }
    if problem:
        return _rung(config, State.DOWN, live.scrub(problem)) | {"evidence": evidence}
    notice = (
        f"it could answer {evidence['answerable']:.0%} of the last {measured.trials:,} new questions, "
        f"and {evidence['disagreement']:.1%} of those answers differed from the live one"
        if measured.answerable
        else f"it answers nothing: {measured.trials:,} new questions are too little evidence "
        f"that at most {config.max_wrong:.1%} of its answers would be wrong"
    )
    return _rung(config, State.UP, None) | {"notice": notice, "evidence": evidence}


def _model_rung(rung: RungState, found: Found, demand: float, now: float) -> Json:
    members = {member.url: member for member in found.members}
    endpoints = [_endpoint(each, members.get(each.url) or Member(each.url), now) for each in rung.endpoints]
    up = [endpoint for endpoint in endpoints if endpoint["state"] == State.UP]
    limits = [endpoint["limit"] for endpoint in up or endpoints]
    budget = None
    if rung.is_over_budget:
        spent, limit = rung.spent_last_hour, rung.config.max_spend_per_hour
        budget = f"passed by: it has cost {spent:g} in the last hour, and its max_spend_per_hour is {limit:g}"
    return _rung(rung.config, rung.state, _reason(rung, found)) | {
        "full": bool(up) and all(endpoint["full"] for endpoint in up),
        "same_as": rung.config.same_as,
        "percent": rung.config.percent,
        "cause": found.cause,
        "over_budget": rung.is_over_budget,
        "notice": budget or found.problem or (found.explanation if rung.state is not State.DOWN else None),
        "in_flight": rung.in_flight,
        "limit": sum(limits) if limits and all(limits) else None,
        "demand": round(demand, 6),
        "promotion": _promotion(rung, now),
        "endpoints": endpoints,
        **_health(rung, endpoints, found),
        **_reported_load(endpoints),
    }


def _health(rung: RungState, endpoints: list[Json], found: Found) -> Json:
    """How the rung would stand with no operator's drain, which must not hide a failure."""
    healths = [endpoint["health"] for endpoint in endpoints]
    wanted = len(healths) - healths.count(State.DRAINING) + found.missing
    servers = {"up": healths.count(State.UP), "wanted": wanted}
    if not rung.config.enabled:
        return {"servers": servers}
    health = next((state for state in State if state in healths), State.DOWN)
    problem = _why_down(rung, found) if health is State.DOWN else None
    return {"servers": servers, "health": health.value, "problem": problem}


def _reported_load(endpoints: list[Json]) -> Json:
    """What the servers say of themselves, which covers their other clients too."""

    def known(field: str) -> list[float]:
        return [endpoint[field] for endpoint in endpoints if endpoint[field] is not None]

    counts = {field: sum(values) if (values := known(field)) else None for field in ("running", "waiting")}
    return counts | {"kv_usage": max(known("kv_usage"), default=None)}


def _reason(rung: RungState, found: Found) -> str | None:
    config, state = rung.config, rung.state
    if state is State.UP:
        return next((e.problem for e in rung.endpoints if e.state is State.UP and e.problem), None)
    if not config.enabled or rung.drained:
        return BY_OPERATOR if config.enabled else _DISABLED
    if state is State.RECOVERING:
        return "it answers again, and is serving its streak of good probes"
    if state is State.DRAINING:
        leaving = [endpoint.leaving for endpoint in rung.endpoints if endpoint.leaving]
        return BY_OPERATOR if BY_OPERATOR in leaving else found.explanation or leaving[0]
    return _why_down(rung, found)


def _why_down(rung: RungState, found: Found) -> str:
    config = rung.config
    if found.explanation:
        return found.explanation
    if rung.endpoints:
        return rung.endpoints[0].problem or _UNPROVEN
    if isinstance(config, ServerRung):
        return (found.problem or "no server was found") if config.discover else "no URL is set"
    return "the model is starting"


def _promotion(rung: RungState, now: float) -> Json | None:
    if rung.state is not State.RECOVERING:
        return None
    best = max((e for e in rung.endpoints if e.state is State.RECOVERING), key=lambda e: e.health.streak)
    streak, needed = best.health.streak, rung.damper.streak_owed(now)
    seconds = max(needed - streak, 0) * best.timings.probe_interval_seconds
    return {"streak": streak, "needed": needed, "seconds": round(seconds, 1)}


def _endpoint(endpoint: Endpoint, member: Member, now: float) -> Json:
    description, load = endpoint.description, endpoint.server.load
    health = endpoint.health.state if endpoint.config.enabled and not member.leaving else State.DRAINING
    return {
        "url": shown_url(endpoint.url),
        "name": member.name,
        "state": endpoint.state.value,
        "reason": endpoint.leaving or endpoint.problem,
        "health": health.value,
        "problem": member.leaving or endpoint.problem,
        "full": endpoint.state is State.UP and not endpoint.has_room(_TYPICAL, now),
        "in_flight": endpoint.in_flight,
        "limit": endpoint.limit,
        "engine": description and description.engine,
        "model": endpoint.model,
        "context_tokens": endpoint.context_tokens,
        "adapted": endpoint.lessons.summary(now),
        "simulated": bool(description and description.simulated),
        "running": load.running,
        "waiting": load.waiting,
        "kv_usage": load.kv_usage,
    }
