"""Read what GKE and Karpenter say when they cannot provide a node. No I/O.

A signal gets a cause only when its source is unambiguous: a wrong "stockout" tells an operator to wait for something
that only they can fix.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

from fallback_ladder.rungs.discovery.objects import ACCELERATOR_LABELS, Object, Pod, condition

STOCKOUT, QUOTA, MISCONFIGURATION = "stockout", "quota", "misconfiguration"

POD_EVENT_SECONDS = 35 * 60  # GKE rests a failed node pool for up to 30 minutes before it tries again
CLAIM_EVENT_SECONDS = 10 * 60  # Karpenter tries an offering again after 3

_RULE_REASONS = {
    "OutOfResources": STOCKOUT,
    "ReservationCapacityExceeded": STOCKOUT,
    "QuotaExceeded": QUOTA,
    "IpSpaceExhausted": MISCONFIGURATION,
    "InvalidReservation": MISCONFIGURATION,
    "VmExternalIpAccessPolicyConstraint": MISCONFIGURATION,
}
_SCALE_UP_WORDS = {
    MISCONFIGURATION: "invalid|unsupported|not found|incompatible|was deleted|ip space exhausted",
    QUOTA: "quota exceeded",
    STOCKOUT: "out of resources|reservation capacity exceeded",
}
# Karpenter files an exhausted EC2 quota, a full subnet and a type that a zone lacks under insufficient capacity too.
_FLEET_ERRORS = {
    MISCONFIGURATION: r"InsufficientFreeAddressesInSubnet|\bUnsupported\b",
    QUOTA: "VcpuLimitExceeded|MaxSpotInstanceCountExceeded|MaxFleetCountExceeded",
}
_POOL_LIMIT = re.compile(r"(exceed limits|limits have been exhausted) for nodepool")
_CLASS_FAULTS = {
    "CrdMisconfigured": "True",
    "RuleMisconfigured": "True",
    "NodepoolMisconfigured": "True",
    "Health": "False",
}
_POOL_FAULTS = dict.fromkeys(("ValidationSucceeded", "NodeClassReady", "NodeRegistrationHealthy"), "False")


@dataclass(frozen=True, slots=True)
class Signal:
    cause: str | None
    text: str


@dataclass(frozen=True, slots=True)
class Signals:
    found: tuple[Signal, ...] = ()
    forbidden: tuple[str, ...] = ()  # what the router may not read


def of_missing_class(name: str) -> list[Signal]:
    is_built_in = name != name.lower() or name.startswith(("autopilot", "gke"))
    return [] if is_built_in else [Signal(MISCONFIGURATION, f"ComputeClass {name} does not exist")]


def of_class(compute_class: Object, accelerator: str | None) -> list[Signal]:
    title, status = f"ComputeClass {compute_class['metadata']['name']}", compute_class.get("status", {})
    rules = {str(number): rule for number, rule in enumerate(compute_class.get("spec", {}).get("priorities", []))}
    found = _faults(title, status, _CLASS_FAULTS)
    for rule_status in status.get("priorityStatuses") or []:
        number = rule_status.get("identifier", "?")
        rule = rules.get(number, {})
        hardware = (rule.get("gpu") or rule.get("tpu") or {}).get("type")
        if accelerator and hardware and hardware != accelerator.lower():
            continue
        where = f"{title} priorities[{number}]"
        found += _faults(where, rule_status, _CLASS_FAULTS)
        for kind in ("ProvisioningSuspended", "ProvisioningConstrained"):
            if reason := condition(rule_status, kind, "True").get("reason"):
                found.append(Signal(_RULE_REASONS.get(reason), f"{where} is backing off after {reason}"))
    return found


def pools_for(pods: Iterable[Pod], pools: Iterable[Object], accelerator: str | None) -> list[Object]:
    """The NodePools that some pod's node selector picks out, less those for another accelerator."""

    def is_wanted(pool: Object) -> bool:
        template = pool["spec"]["template"]
        labels = template.get("metadata", {}).get("labels", {}) | {"karpenter.sh/nodepool": pool["metadata"]["name"]}
        offered = {key: [value] for key, value in labels.items()}
        offered |= {r["key"]: r.get("values", []) for r in template["spec"]["requirements"] if r["operator"] == "In"}
        hardware = {name.lower() for key in ACCELERATOR_LABELS for name in offered.get(key, [])}
        if accelerator and hardware and accelerator.lower() not in hardware:
            return False
        # Every pool would match a selector such as kubernetes.io/os, so one of the pool's own labels must be named.
        return any(
            pod.node_selector.keys() & {*labels, *ACCELERATOR_LABELS} & offered.keys()
            and all(value in offered.get(key, [value]) for key, value in pod.node_selector.items())
            for pod in pods
        )

    return [pool for pool in pools if is_wanted(pool)]


def of_pools(pools: Iterable[Object], claim_events: Sequence[Object], now: float) -> list[Signal]:
    found = []
    for pool in pools:
        name = pool["metadata"]["name"]
        found += _faults(f"NodePool {name}", pool.get("status", {}), _POOL_FAULTS)
        # A claim is named after its pool, and is deleted as soon as it fails.
        own = [event for event in claim_events if event["involvedObject"].get("name", "").rpartition("-")[0] == name]
        if message := _latest(own, now - CLAIM_EVENT_SECONDS):
            detail = message.rpartition("fleet error(s), ")[2]
            found.append(Signal(_cause(message, _FLEET_ERRORS) or STOCKOUT, f"NodePool {name}: {detail}"))
    return found


def of_pod_events(pods: Iterable[Pod], events: Iterable[Object], pools: Iterable[Object], now: float) -> list[Signal]:
    uids = {pod.uid for pod in pods}
    own = [event for event in events if event["involvedObject"].get("uid") in uids]

    def latest(reason: str, start: str = "") -> str:
        alike = (event for event in own if event.get("reason") == reason and event.get("message", "").startswith(start))
        return _latest(alike, now - POD_EVENT_SECONDS)

    found = []
    if message := latest("FailedScaleUp"):
        found.append(Signal(_cause(message, _SCALE_UP_WORDS), message.partition(". Pod is at risk")[0]))
    if message := latest("FailedScheduling", start="Failed to schedule pod"):  # Karpenter's, with a part for each pool
        names = {pool["metadata"]["name"] for pool in pools}
        limits = [p for p in message.split("; ") if _POOL_LIMIT.search(p) and names & set(re.findall(r"[\w.-]+", p))]
        found.append(Signal(QUOTA, limits[0]) if limits else Signal(None, message))
    if message := latest("NotTriggerScaleUp"):
        found.append(Signal(None, message))
    return found


def _faults(title: str, status: Object, bad_values: dict[str, str]) -> list[Signal]:
    faults = filter(None, (condition(status, kind, value) for kind, value in bad_values.items()))
    return [Signal(MISCONFIGURATION, f"{title}: {f.get('message') or f.get('reason') or f['type']}") for f in faults]


def _cause(message: str, patterns: dict[str, str]) -> str | None:
    return next((cause for cause, pattern in patterns.items() if re.search(pattern, message, re.IGNORECASE)), None)


def _latest(events: Iterable[Object], since: float) -> str:
    """The newest event's message, unless it is too old to describe the present."""
    seen, message = max(((_seen_at(event), event.get("message", "")) for event in events), default=(0, ""))
    return str(message) if seen >= since else ""


def _seen_at(event: Object) -> float:
    stamp = (event.get("series") or {}).get("lastObservedTime") or event.get("lastTimestamp") or event.get("eventTime")
    return datetime.fromisoformat(stamp or event["metadata"]["creationTimestamp"]).timestamp()
