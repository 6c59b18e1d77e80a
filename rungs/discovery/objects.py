"""The little that discovery keeps of a pod or a node, and which pods are a rung's members. No I/O."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fallback_ladder.rungs.config.discover import Discover
from fallback_ladder.rungs.discovery.found import Member, base_url

Object = dict[str, Any]

ACCELERATOR_LABELS = (
    "fallback-ladder/accelerator",  # for what a cloud's own label cannot tell apart, such as two sizes of A100
    "cloud.google.com/gke-accelerator",
    "cloud.google.com/gke-tpu-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
    "nvidia.com/gpu.product",
)
# A cordoned node may serve for days. `karpenter.sh/disrupted` and `autoscaling.gke.io/defrag-candidate` go on before a
# replacement is tried, and come off if none is found, so in a stockout they mark the only node there is.
_LEAVING_TAINTS = {
    "cloud.google.com/impending-node-termination": "is about to be terminated",
    "ToBeDeletedByClusterAutoscaler": "is being removed by the autoscaler",
}
_STARTING = ("ContainerCreating", "PodInitializing")


@dataclass(frozen=True, slots=True)
class Node:
    accelerators: frozenset[str] = frozenset()
    leaving: str | None = None


@dataclass(frozen=True, slots=True)
class Pod:
    name: str
    uid: str
    node: str | None = None
    address: str | None = None
    started: str = ""
    is_ready: bool = False
    is_finished: bool = False
    leaving: str | None = None
    unschedulable: str | None = None  # the scheduler's words
    stuck: tuple[str, str] | None = None  # a waiting container's reason and message
    node_selector: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_wanted(self) -> bool:
        return not (self.is_finished or self.leaving)

    @property
    def needs_node(self) -> bool:
        return self.is_wanted and not self.node


def read_node(node: Object) -> Node:
    metadata = node["metadata"]
    labels = metadata.get("labels") or {}
    taints = {taint["key"] for taint in node.get("spec", {}).get("taints") or []}
    reasons = [reason for key, reason in _LEAVING_TAINTS.items() if key in taints]
    reasons += ["is being deleted"] if metadata.get("deletionTimestamp") else []
    return Node(
        frozenset(labels[key].lower() for key in ACCELERATOR_LABELS if key in labels),
        f"node {metadata['name']} {reasons[0]}" if reasons else None,
    )


def read_pod(pod: Object) -> Pod:
    metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status", {})
    disruption = condition(status, "DisruptionTarget", "True")
    leaving = "the pod is terminating" if metadata.get("deletionTimestamp") else None
    if disruption:
        leaving = f"the pod is being disrupted ({disruption.get('reason', 'no reason given')})"
    containers = [*(status.get("initContainerStatuses") or []), *(status.get("containerStatuses") or [])]
    waits = [container.get("state", {}).get("waiting", {}) for container in containers]
    stuck = [(w["reason"], w.get("message", "")) for w in waits if w.get("reason") and w["reason"] not in _STARTING]
    return Pod(
        name=metadata["name"],
        uid=metadata["uid"],
        node=spec.get("nodeName"),
        address=status.get("podIP"),
        started=status.get("startTime") or metadata["creationTimestamp"],
        is_ready=bool(condition(status, "Ready", "True")),
        is_finished=status.get("phase") in ("Succeeded", "Failed"),
        leaving=leaving,
        unschedulable=condition(status, "PodScheduled", "False").get("message"),
        stuck=stuck[0] if stuck else None,
        node_selector=spec.get("nodeSelector") or {},
    )


def condition(status: Object, kind: str, value: str) -> Object:
    """That condition if it has that value, or else an empty one."""
    return next((c for c in status.get("conditions") or [] if (c["type"], c["status"]) == (kind, value)), {})


def is_on_rung(pod: Pod, nodes: Mapping[str, Node], accelerator: str | None) -> bool:
    return not accelerator or accelerator.lower() in nodes.get(pod.node or "", Node()).accelerators


def members(config: Discover, pods: Iterable[Pod], nodes: Mapping[str, Node]) -> dict[str, Member]:
    """The pods that may get work and those that are finishing theirs, by UID."""
    # An address can pass to a new pod while the old one is still listed. The later entry wins.
    by_claim = sorted(pods, key=lambda pod: (not pod.leaving, pod.started, pod.name))
    holders = {pod.address: pod for pod in by_claim if pod.address and not pod.is_finished}
    return {
        pod.uid: Member(
            base_url(address, config.port), pod.name, pod.leaving or nodes.get(pod.node or "", Node()).leaving
        )
        for address, pod in sorted(holders.items(), key=lambda holder: holder[1].name)
        if (pod.is_ready or pod.leaving) and is_on_rung(pod, nodes, config.accelerator)
    }
