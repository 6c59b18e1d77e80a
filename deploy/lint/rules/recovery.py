"""Rules about what keeps a rung from moving to a better node, or from coming back."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from fallback_ladder.deploy.lint.field import Field
from fallback_ladder.deploy.lint.finding import Fault, rule
from fallback_ladder.deploy.lint.manifest import Inputs, Manifest
from fallback_ladder.deploy.lint.schema.gke import SHUTDOWN_GRACE
from fallback_ladder.deploy.lint.subjects.classes import ComputeClass, Priority, classes
from fallback_ladder.deploy.lint.subjects.placement import selects
from fallback_ladder.deploy.lint.subjects.pools import pools
from fallback_ladder.deploy.lint.subjects.workloads import Workload, workloads, workloads_by_name

_PINS = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"}
_SPOT_NOTICE_SECONDS = 30
_SYSTEM_PODS_SECONDS = 15
_DEMAND = "ladder_rung_demand"
_SERVED = re.compile(r"\b(vllm[:_]|sglang[:_]|llamacpp[:_]|tgi_|ladder_(requests|tokens|first_token|rung_in_flight))")


@dataclass
class _Related:
    """A disruption budget or a scaler, and the workloads in the input that it acts on."""

    manifest: Manifest
    workloads: list[Workload]


def _workloads_and_budgets(inputs: Inputs) -> list[Workload | _Related]:
    found: list[Workload | _Related] = [each for each in inputs.view(workloads) if each.is_on_a_ladder]
    for budget in inputs.of("policy", "PodDisruptionBudget"):
        if budget.spec["maxUnavailable"].value in (0, "0", "0%") or budget.spec["minAvailable"]:
            nearby = (each for each in inputs.view(workloads) if each.manifest.shares_namespace_with(budget))
            covered = [each for each in nearby if selects(budget.spec["selector"], each.template.at("metadata.labels"))]
            if not covered or any(each.is_on_a_ladder for each in covered):
                found.append(_Related(budget, covered))
    return found


@rule("W07", "warning", _workloads_and_budgets)
def cannot_be_moved(subject: Workload | _Related) -> Iterator[Fault]:
    """A disruption budget that allows no disruption, `safe-to-evict: "false"` or `do-not-disrupt`; or a shutdown of
    more than 15 seconds on GKE Spot, which is an info if the class has other sources too.

    The pod can never be drained, which blocks the climb back and the replacement of its node.
    """
    if isinstance(subject, _Related):
        yield from _allows_no_disruption(subject)
        return
    for key, value in _PINS.items():
        annotation = subject.template.at("metadata.annotations")[key]
        if str(annotation.value).lower() == value:
            yield Fault(annotation, f"is pinned to its node by {key}", "remove it, and run two replicas under a budget")
    limits = [_spot_seconds(chosen, each) for chosen in subject.classes for each in chosen.buying("spot")]
    limits += [
        _SPOT_NOTICE_SECONDS - _SYSTEM_PODS_SECONDS for each in subject.demands if each.key.endswith("/gke-spot")
    ]
    grace = subject.pod["terminationGracePeriodSeconds"]
    if limits and (grace.integer or 0) > min(limits):
        fix = f"finish within {min(limits)} s, or raise `{SHUTDOWN_GRACE}` on the Spot rules"
        why = "GKE kills the pod when the Spot notice runs out, and its streams are cut."
        message = f"expects {grace.integer} s to shut down, but gets {min(limits)} s on Spot"
        is_mixed = len(limits) < sum(len(chosen.priorities) for chosen in subject.classes)  # the other nodes allow it
        yield Fault(grace, message, fix, "info" if is_mixed else "warning", why)


def _spot_seconds(chosen: ComputeClass, priority: Priority) -> int:
    """The part of a Spot notice that is left for ordinary pods."""
    settings = priority.field if priority.field.at(SHUTDOWN_GRACE) else chosen.spec["priorityDefaults"]
    total = settings.at(SHUTDOWN_GRACE).integer
    reserved = settings.at("nodeSystemConfig.kubeletConfig.shutdownGracePeriodCriticalPodsSeconds").integer
    return max((_SPOT_NOTICE_SECONDS if total is None else total) - (reserved or _SYSTEM_PODS_SECONDS), 0)


def _allows_no_disruption(budget: _Related) -> Iterator[Fault]:
    most, least = budget.manifest.spec["maxUnavailable"], budget.manifest.spec["minAvailable"]
    fix = "write `maxUnavailable: 1`, and run two replicas"
    counts = [each.manifest.spec["replicas"].integer for each in budget.workloads]
    replicas = 0 if None in counts else sum(filter(None, counts))
    if most or least.text == "100%":
        yield Fault(most or least, "allows no disruption", fix)
    elif replicas and _pods(least, replicas) >= replicas:
        yield Fault(least, f"allows no disruption, since replicas is {replicas}", fix)


def _pods(amount: Field, replicas: int) -> int:
    percent = re.fullmatch(r"(\d{1,3})%", amount.text)
    return -(-replicas * int(percent[1]) // 100) if percent else amount.count or 0


def _scalers(inputs: Inputs) -> list[_Related]:
    found = []
    for scaler in inputs.of("keda.sh", "ScaledObject"):
        target = scaler.spec["scaleTargetRef"]
        named = inputs.view(workloads_by_name).get((target["kind"].text or "Deployment", target["name"].text), [])
        found.append(_Related(scaler, [each for each in named if each.manifest.shares_namespace_with(scaler)]))
    return found


@rule("W08", "warning", _scalers)
def stays_at_zero(scaler: _Related) -> Iterator[Fault]:
    """A KEDA ScaledObject that takes a rung to zero on the traffic that it served, or lets the CPU floor reach zero.

    An empty rung serves nothing and queues nothing, so the metric stays at zero and the rung never comes back.
    """
    spec = scaler.manifest.spec
    if spec["minReplicaCount"].integer and spec["idleReplicaCount"].integer != 0:
        return
    queries = " ".join(field.text for field in spec["triggers"].walk())
    scales_a_rung = _DEMAND in queries or _SERVED.search(queries)
    if any(_is_a_floor(each, bool(scales_a_rung)) for each in scaler.workloads):
        why = "The floor is what answers when every GPU is gone, and from zero it needs minutes to start."
        at = spec["idleReplicaCount"] or spec["minReplicaCount"]
        yield Fault(at, "lets the CPU floor reach zero", "keep `minReplicaCount` at 1 or more", why=why)
    elif _DEMAND not in queries and (scales_a_rung or _is_a_rung_scaled_on_metrics(scaler)):
        fix = f"scale on `{_DEMAND}`, which counts what the rung was offered, or set `minReplicaCount: 1`"
        yield Fault(spec["triggers"], "scales to zero on served traffic", fix)


def _is_a_rung_scaled_on_metrics(scaler: _Related) -> bool:
    """A queue or a schedule can wake a workload from zero, so other kinds of trigger pass."""
    kinds = {trigger["type"].text for trigger in scaler.manifest.spec["triggers"]}
    return any(each.wants_an_accelerator for each in scaler.workloads) and kinds <= {"prometheus", "cpu", "memory"}


def _is_a_floor(workload: Workload, scales_a_rung: bool) -> bool:
    if workload.wants_an_accelerator or any(pool.is_accelerated for pool in workload.pools):
        return False
    if any(each.on("gpu", "tpu") for each in workload.classes):
        return False
    return scales_a_rung or (workload.is_on_a_ladder and workload.inputs.view(_has_accelerators))


def _has_accelerators(inputs: Inputs) -> bool:
    in_a_class = any(each.on("gpu", "tpu") for each in inputs.view(classes))
    return in_a_class or any(pool.is_accelerated for pool in inputs.view(pools))
