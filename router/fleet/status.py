"""One status for the fleet: this router's view of the servers, everyone's load, and a verdict on each ladder."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from fallback_ladder.router.core.tenants import Tenants
from fallback_ladder.router.fleet.member import Member
from fallback_ladder.router.fleet.messages import Phase, Report
from fallback_ladder.router.fleet.peers import Peer
from fallback_ladder.router.live.drains import Drain
from fallback_ladder.router.observe.forecast import forecast
from fallback_ladder.router.observe.history import RecentActivity
from fallback_ladder.router.observe.verdict import judge, judge_file, judge_unrouted
from fallback_ladder.router.observe.view import Json
from fallback_ladder.router.observe.words import drain_command, duration

LOST_SECONDS = 600.0  # how long a router that went without a word stays in the list
_LONGEST = "longest_wait_seconds"


def loads_of(ladders: Json) -> dict[str, float]:
    return {name: part[field] for name, part, field in _loads(ladders) if part[field]}


def merge(own: Report, ladders: Json, others: Sequence[Peer], drains: Sequence[Drain], history: RecentActivity) -> Json:
    now, elsewhere = time.time(), defaultdict[str, list[float]](list)
    for peer in others:
        for name, value in peer.whole().tables.loads.items():
            elsewhere[name].append(value)
    for name, part, field in _loads(ladders):
        combine = max if field == _LONGEST else sum
        part[field] = type(part[field])(combine([part[field], *elsewhere[name]])) if name in elsewhere else part[field]
    for name, ladder in ladders.items():
        history.annotate(name, ladder, now)
    _annotate_drains(ladders, drains)
    config = merge_config(own.config, others)
    for ladder in ladders.values():
        ladder |= {"verdict": judge(ladder, judge_file(config)), "forecast": forecast(ladder, now)}
    return {
        "time": now,
        "ladders": ladders,
        "config": config,
        "warning": judge_unrouted(history.unrouted(now)),
        "replicas": 1 + sum(peer.report.is_ready for peer in others),
        "draining": own.phase is not Phase.SERVING,
        "drains": [drain.shown() for drain in drains if drain.ladder in ladders],
    }


def merge_config(own: Json, others: Sequence[Peer]) -> Json:
    configs = [own, *(peer.report.config for peer in others)]
    refused = min((config["refused"] for config in configs if config.get("refused")), default=None)
    keys_off = sorted({text for config in configs for text in config.get("keys_off", ())})
    return own | {"valid": refused is None, "refused": refused, "keys_off": keys_off}


def view_limits(tenants: Tenants) -> Json:
    """By tenant and setting, across the fleet."""
    limits: Json = defaultdict(dict)
    for name, tenant in tenants.by_name.items():
        for setting, quota in tenant.quotas.items():
            if quota.is_set:
                left = round(quota.left, 9) if quota is tenant.spend else int(quota.left)
                limits[name][setting] = {"limit": quota.size, "left": left}
    return dict(limits)


def view_fleet(own: Report, member: Member, store: Json, scrub: Callable[[str], str]) -> Json:
    peers, away = member.peers, member.away_seconds
    routers = [_router(own, 0, is_live=True) | {"is_this": True}]
    for peer in peers:
        if peer.report.phase is not Phase.LEFT and (silence := peers.silence(peer)) < LOST_SECONDS:
            routers.append(_router(peer.report, silence + (away or 0), peer.is_live))
    routers.sort(key=lambda router: router["started"])
    problem = (why := member.problem or member.unsaved) and scrub(why)
    warnings = [
        f"The router {router['name']} has been silent for {duration(router['silent_seconds'])}, and counts as lost."
        for router in routers
        if router["state"] == "lost"
    ]
    if away is not None:
        part = "its last part of each limit" if member.has_joined else "a quarter of each key's and spend limit"
        keeps = f"keeps to {part}, and " if member.has_joined or store["kind"] == "valkey" else ""
        whose = f"This router {keeps}shows only its own load"
        warnings.append(f"The store has been out of reach for {duration(away)} ({problem}). {whose}.")
    elif problem and store["place"]:
        warnings.append(f"Drains, spend and usage are not being saved ({problem}).")
    if len({router["version"] for router in routers if router["state"] == "serving"}) > 1:
        warnings.append("The routers have different ladder files.")
    store |= {"problem": problem, "away_seconds": away and round(away, 1)}
    return {"store": store, "routers": routers, "warnings": warnings}


def _router(report: Report, silent_seconds: float, is_live: bool) -> Json:
    state = "draining" if report.phase is not Phase.SERVING else "serving" if report.is_ready else "starting"
    return {
        "name": report.name,
        "state": state if is_live else "lost",
        "is_this": False,
        "started": report.started,
        "silent_seconds": round(silent_seconds, 1),
        "open": report.open if is_live else 0,
        "version": report.config.get("version"),
    }


def _loads(ladders: Json) -> Iterator[tuple[str, Json, str]]:
    """Each figure of a router's view that is its own: a name for it, the object that holds it, and its field there."""
    for name, ladder in ladders.items():
        yield name, ladder, "waiting"
        for tenant in ladder["tenants"]:
            for field in ("in_flight", "waiting", _LONGEST):
                yield f"{name}\t{field}\t{tenant['name']}", tenant, field
        for rung in ladder["rungs"]:
            place = f"{name}/{rung['name']}"
            for field in ("in_flight", "demand"):
                yield f"{place}\t{field}", rung, field
            for field in ("backlog", "dropped") if "evidence" in rung else ():
                yield f"{place}\t{field}", rung["evidence"], field
            for endpoint in rung["endpoints"]:
                yield f"{place}\t{endpoint['url']}", endpoint, "in_flight"


def _annotate_drains(ladders: Json, drains: Sequence[Drain]) -> None:
    """Give each rung its drain, the other rungs that a drain would take with it, and the commands."""
    users: dict[str, dict[str, Json]] = defaultdict(dict)  # of each set of servers, by LADDER/RUNG
    for name, ladder in ladders.items():
        for rung in ladder["rungs"]:
            target = f"{name}/{rung['name']}"
            users[rung["same_as"] or target][target] = rung
    for source, rungs in users.items():
        for target, rung in rungs.items():
            own = [drain for drain in drains if f"{drain.ladder}/{drain.rung}" in (source, target)]
            is_whole, ends = any(drain.endpoint is None for drain in own), [drain.until for drain in own]
            rung["shared_with"] = [other for other in rungs if other != target]
            rung["drain"] = {"until": max(filter(None, ends)) if all(ends) else None} if own else None
            rung["drain_command"] = drain_command(target) if rung["enabled"] and not is_whole else None
            rung["undo_command"] = drain_command(target, "--undo") if own else None
