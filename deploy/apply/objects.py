"""How an object is named, and what part of it counts as its content."""

from typing import NamedTuple

from fallback_ladder.deploy.lint.field import Field
from fallback_ladder.deploy.render.objects import RBAC, Object

CLASS, POOL, NODE_CLASS = "ComputeClass", "NodePool", "EC2NodeClass"
NODE_KINDS = {CLASS: "cloud.google.com/v1", POOL: "karpenter.sh/v1", NODE_CLASS: "karpenter.k8s.aws/v1"}

# All that `render` can give but a Namespace, whose deletion would take other people's objects with it.
# In the order of deletion: each kind comes before what it depends on.
PRUNABLE_KINDS = {
    "ScaledObject": "keda.sh/v1alpha1",
    "Deployment": "apps/v1",
    "RayService": "ray.io/v1",
    "PodDisruptionBudget": "policy/v1",
    "PodMonitor": "monitoring.coreos.com/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
    "PodMonitoring": "monitoring.googleapis.com/v1",
    **dict.fromkeys(("Service", "ConfigMap", "PersistentVolumeClaim", "ServiceAccount"), "v1"),
    "PriorityClass": "scheduling.k8s.io/v1",
    **dict.fromkeys(("RoleBinding", "Role", "ClusterRoleBinding", "ClusterRole"), f"{RBAC}/v1"),
    "NetworkPolicy": "networking.k8s.io/v1",
    "ValidatingAdmissionPolicyBinding": "admissionregistration.k8s.io/v1",
    "ValidatingAdmissionPolicy": "admissionregistration.k8s.io/v1",
    "ResourceFlavor": "kueue.x-k8s.io/v1beta2",
    "CapacityQuota": "autoscaling.x-k8s.io/v1beta1",
    **NODE_KINDS,
}

_BOOKKEEPING = ("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields")


class Key(NamedTuple):
    api_version: str
    kind: str
    namespace: str | None
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.namespace}/{self.name}" if self.namespace else f"{self.kind} {self.name}"

    @property
    def for_kubectl(self) -> str:
        return f"{self.kind.lower()} {self.name}" + (f" -n {self.namespace}" if self.namespace else "")


def key_of(one: Object) -> Key:
    return Key(one["apiVersion"], one["kind"], one["metadata"].get("namespace"), one["metadata"]["name"])


def namespace_key(name: str) -> Key:
    return Key("v1", "Namespace", None, name)


def fields(one: Object | None) -> Field:
    """For reading deep into an object that may lack any level."""
    return Field(one, 0)


def label(one: Object | None, name: str) -> str:
    return fields(one).at("metadata.labels")[name].text


def annotation(one: Object | None, name: str) -> str:
    return fields(one).at("metadata.annotations")[name].text


def with_metadata(one: Object, **metadata: object) -> Object:
    return one | {"metadata": one["metadata"] | metadata}


def annotated(one: Object, name: str, value: str) -> Object:
    return with_metadata(one, annotations=one["metadata"].get("annotations", {}) | {name: value})


def is_leaving(one: Object) -> bool:
    return "deletionTimestamp" in one["metadata"]


def content(one: Object) -> Object:
    """Without what the server and controllers keep changing."""
    metadata = {name: value for name, value in one["metadata"].items() if name not in _BOOKKEEPING}
    return {name: value for name, value in one.items() if name != "status"} | {"metadata": metadata}
