"""Rules about how a pod selects its nodes."""

from collections.abc import Callable, Iterable, Iterator

from fallback_ladder.deploy.lint.finding import Fault, rule
from fallback_ladder.deploy.lint.placeholders import placeholder_in
from fallback_ladder.deploy.lint.schema.shapes import nearest
from fallback_ladder.deploy.lint.subjects.classes import (
    CLASS_GROUP,
    CLASS_LABEL,
    CURATED_CLASSES,
    classes,
    is_reserved_name,
)
from fallback_ladder.deploy.lint.subjects.placement import Demand, tolerates
from fallback_ladder.deploy.lint.subjects.pools import POOL_GROUP, POOL_LABEL
from fallback_ladder.deploy.lint.subjects.workloads import GPU, Workload, workloads

_SPOT = "cloud.google.com/gke-spot"
_FLEX_START = "cloud.google.com/gke-flex-start"
_CHOSEN_BY_THE_CLASS = {
    _SPOT,
    "cloud.google.com/gke-accelerator",
    "cloud.google.com/machine-family",
    "node.kubernetes.io/instance-type",
    "beta.kubernetes.io/instance-type",
}


def _in_every_alternative(workload: Workload, check: Callable[[list[Demand]], Iterable[Fault]]) -> list[Fault]:
    """A pod with one sound affinity term can still run."""
    found = [list(check(demands)) for demands in workload.alternatives]
    return found[0] if all(found) else []


@rule("W01", "error", workloads)
def selects_nothing(workload: Workload) -> Iterable[Fault]:
    """A selector that names a class missing from the input, or uses the other cloud's labels (`karpenter.*` or a
    bare `machine-family` on GKE). If the input has no class at all, the first is an info; a missing NodePool is a
    warning.

    No node ever gets that label, so the pod stays Pending for ever.
    """
    return _in_every_alternative(workload, lambda demands: [*_missing(workload, demands), *_foreign(workload, demands)])


def _missing(workload: Workload, demands: list[Demand]) -> Iterator[Fault]:
    for demand in demands:
        if demand.key not in (CLASS_LABEL, POOL_LABEL) or not demand.values or any(map(placeholder_in, demand.values)):
            continue
        group, kind = (CLASS_GROUP, "ComputeClass") if demand.key == CLASS_LABEL else (POOL_GROUP, "NodePool")
        if any(
            _is_built_in(name) or workload.inputs.find(group, kind, name, workload.manifest) for name in demand.values
        ):
            continue
        message = f"selects the {kind} `{demand.values[0]}`, which is not in the input"
        if not (present := workload.inputs.of(group, kind)):
            why = "If the cluster does not have it either, the pod stays Pending for ever."
            yield Fault(demand.field, message, f"lint this file together with the {kind}", "info", why)
        else:
            fix = f"add the file that defines it, or {nearest(demand.values[0], (each.name for each in present))}"
            yield Fault(demand.field, message, fix, "error" if demand.key == CLASS_LABEL else "warning")


def _is_built_in(name: str) -> bool:
    return name in CURATED_CLASSES or is_reserved_name(name) or name == "default"


def _foreign(workload: Workload, demands: list[Demand]) -> Iterator[Fault]:
    has_classes = bool(workload.inputs.of(CLASS_GROUP, "ComputeClass"))
    has_pools = bool(workload.inputs.of(POOL_GROUP, "NodePool"))
    selects_a_class = any(demand.key == CLASS_LABEL for demand in demands)
    if not (selects_a_class or (has_classes and not has_pools)):
        return
    for demand in demands:
        if demand.key.startswith("karpenter."):
            fix = f"select a class with `{CLASS_LABEL}` alone, and put the machine choice in its rules"
            yield Fault(demand.field, f"selects Karpenter's label {demand.key} on GKE", fix)
        elif demand.key == "machine-family" and not _is_set_by_a_class(workload, demand.key):
            fix = "GKE's label is `cloud.google.com/machine-family`; with a class, put the family in its rules"
            yield Fault(demand.field, "selects `machine-family`, which GKE does not set", fix)


def _is_set_by_a_class(workload: Workload, key: str) -> bool:
    return any(place["nodeLabels"][key] for each in workload.inputs.view(classes) for place in each.node_settings)


@rule("W02", "error", workloads)
def class_plus_machine_selector(workload: Workload) -> Iterable[Fault]:
    """A class selector together with a `gke-spot`, `gke-accelerator`, `machine-family` or `instance-type` selector.

    The class chooses those, so GKE refuses the pod.
    """

    def check(demands: list[Demand]) -> Iterator[Fault]:
        if any(each.key == CLASS_LABEL and set(each.values) - CURATED_CLASSES for each in demands):
            for demand in (each for each in demands if each.key in _CHOSEN_BY_THE_CLASS):
                fix = "remove this selector, and say it in the class's rules"
                yield Fault(demand.field, f"selects both a class and {demand.key}", fix)

    return _in_every_alternative(workload, check)


@rule("W04", "info", workloads)
def no_gpu_toleration(workload: Workload) -> Iterator[Fault]:
    """No `nvidia.com/gpu` toleration on a pod for GPU nodes. If the pod requests no GPU, this is a warning.

    GKE adds the toleration to a pod that requests a GPU, but a cluster without that admission plugin does not.
    """
    if tolerates(workload.pod, GPU):
        return
    at, fix = workload.pod["tolerations"], f"add the toleration `{{key: {GPU}, operator: Exists, effect: NoSchedule}}`"
    on_gpu_class = any(each.on("gpu") and not each.on("cpu") for each in workload.classes)
    tainted = [any(taint["key"].text == GPU for taint in pool.node["taints"]) for pool in workload.pools]
    if workload.requested(GPU):
        yield Fault(at, f"does not tolerate {GPU}", fix)
    elif on_gpu_class or (tainted and all(tainted)):
        why = "The toleration is added only to pods that request a GPU, so this one stays Pending."
        yield Fault(at, f"selects GPU nodes, but neither requests nor tolerates {GPU}", fix, "warning", why)


@rule("W05", "info", workloads)
def no_spot_toleration(workload: Workload) -> Iterator[Fault]:
    """No `gke-spot` toleration on a pod whose class has a Spot rule.

    Google's guidance says that such nodes are tainted, though its open autoscaler source adds no taint. The toleration
    is safe either way.
    """
    if any(each.buying("spot") for each in workload.classes) and not tolerates(workload.pod, _SPOT):
        fix = f"add the toleration `{{key: {_SPOT}, operator: Exists, effect: NoSchedule}}`"
        yield Fault(workload.pod["tolerations"], f"its class has a Spot rule, but it does not tolerate {_SPOT}", fix)


@rule("W06", "warning", workloads)
def flex_start_toleration_on_a_mixed_class(workload: Workload) -> Iterator[Fault]:
    """A `gke-flex-start` toleration with the value `true`, on a pod whose class has other kinds of rule.

    The autoscaler can read it as a demand for flex-start, and stop creating pools for the other rules.
    """
    if any(len(each.buying("flex-start")) < len(each.priorities) for each in workload.classes):
        for toleration in workload.pod["tolerations"]:
            if toleration["key"].text == _FLEX_START and toleration["value"].value in ("true", True):
                fix = "use `operator: Exists` with no value, or remove the toleration"
                yield Fault(toleration, f"tolerates {_FLEX_START}=true on a class with other sources", fix)
