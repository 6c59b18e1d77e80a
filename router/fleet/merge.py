"""One status from every replica's report: the leader's states, and everyone's load."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from fallback_ladder.router.fleet.messages import Report
from fallback_ladder.router.live.drains import Drain
from fallback_ladder.router.observe.history import History
from fallback_ladder.router.observe.view import Json

_LOADS = ("in_flight", "waiting")


def merge_status(
    reports: Sequence[Report], alerts: Collection[str], drains: Iterable[Drain], history: History, now: float
) -> Json:
    leader, ladders = reports[0], {}
    for name, ladder in leader.ladders.items():
        views = [report.ladders[name] for report in reports if name in report.ladders]
        ladders[name] = ladder | {
            "alert": name in alerts,
            "waiting": sum(view["waiting"] for view in views),
            "rungs": [_merge_rung(rung, views) for rung in ladder["rungs"]],
            "tenants": _merge_tenants(ladder["tenants"], views),
        }
        history.annotate(name, ladders[name], now)
    refusals = (report.config["refused"] for report in reports if report.config["refused"])
    refused = next(refusals, None)
    return {
        "time": now,
        "ladders": ladders,
        "config": leader.config | {"valid": refused is None, "refused": refused},
        "replicas": len(reports),
        "isolated": False,
        "draining": leader.is_draining,
        "drains": [{"ladder": d.ladder, "rung": d.rung, "endpoint": d.endpoint, "until": d.until} for d in drains],
    }


def _merge_rung(rung: Json, views: list[Json]) -> Json:
    copies = [other for view in views for other in view["rungs"] if other["name"] == rung["name"]]
    held: Counter[str] = Counter()
    for copy in copies:
        held.update({endpoint["url"]: endpoint["in_flight"] for endpoint in copy["endpoints"]})
    if evidence := rung.get("evidence"):  # replicas share what a `similar` rung has learned, but not their backlogs
        own = [copy["evidence"] for copy in copies if "evidence" in copy]
        rung = rung | {"evidence": evidence | {name: sum(one[name] for one in own) for name in ("backlog", "dropped")}}
    return rung | {
        "in_flight": sum(copy["in_flight"] for copy in copies),
        "demand": sum(copy["demand"] for copy in copies),
        "endpoints": [endpoint | {"in_flight": held[endpoint["url"]]} for endpoint in rung["endpoints"]],
    }


def _merge_tenants(tenants: list[Json], views: list[Json]) -> list[Json]:
    loads: Counter[tuple[str, str]] = Counter()
    for copy in (tenant for view in views for tenant in view["tenants"]):
        loads.update({(copy["name"], load): copy[load] for load in _LOADS})
    return [tenant | {load: loads[tenant["name"], load] for load in _LOADS} for tenant in tenants]
