"""Rules for any object on the node side."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from fallback_ladder.deploy.lint.field import Field
from fallback_ladder.deploy.lint.finding import Fault, rule
from fallback_ladder.deploy.lint.manifest import Inputs, Manifest
from fallback_ladder.deploy.lint.placeholders import placeholder_in
from fallback_ladder.deploy.lint.schema.gke import CAPACITY_QUOTA, COMPUTE_CLASS
from fallback_ladder.deploy.lint.schema.karpenter import EC2_NODE_CLASS, NODE_POOL
from fallback_ladder.deploy.lint.schema.shapes import Record, nearest
from fallback_ladder.deploy.lint.subjects.workloads import workloads

KNOWN_KINDS: dict[str, tuple[tuple[str, ...], Record]] = {
    "ComputeClass": (("cloud.google.com/v1",), COMPUTE_CLASS),
    "NodePool": (("karpenter.sh/v1",), NODE_POOL),
    "EC2NodeClass": (("karpenter.k8s.aws/v1",), EC2_NODE_CLASS),
    "CapacityQuota": (("autoscaling.x-k8s.io/v1beta1", "autoscaling.x-k8s.io/v1alpha1"), CAPACITY_QUOTA),
}
_BY_LOWER_CASE = {kind.lower(): kind for kind in KNOWN_KINDS}
_FREE_TEXT = frozenset({"annotations", "description", "userData", "instanceMetadata", "managedFields", "status"})


def _objects(inputs: Inputs) -> list[Manifest]:
    return inputs.all


@rule("G01", "error", _objects)
def refused_by_the_server(manifest: Manifest) -> Iterator[Fault]:
    """A document that does not parse. In a ComputeClass, NodePool, EC2NodeClass or CapacityQuota: an unknown field,
    a value of the wrong type or range, or fields that exclude each other. A key that is set twice is a warning.

    The API server refuses the object, or drops the field.
    """
    versions, shape = KNOWN_KINDS.get(manifest.kind, ((), None))
    faults = shape.faults(manifest.root) if shape and manifest.api_version in versions else _mistyped(manifest)
    for fault in faults:
        yield replace(fault, message=f"{fault.at.path} {fault.message}".lstrip())


def _mistyped(manifest: Manifest) -> Iterator[Fault]:
    """Without this, a slip in the first two lines would pass as somebody else's kind of object."""
    kind, version = manifest.root["kind"], manifest.root["apiVersion"]
    if meant := _BY_LOWER_CASE.get(manifest.kind.lower()):
        right = KNOWN_KINDS[meant][0][0]
        if manifest.group == right.partition("/")[0] and meant != manifest.kind:
            yield Fault(kind, f"`{manifest.kind}` is misspelt", f"write `{meant}`")
        elif _is_meant_for(manifest, meant):
            yield Fault(
                version, f"`{version.text}` does not serve {meant}" if version else "is missing", f"write `{right}`"
            )
    elif manifest.api_version in ("cloud.google.com/v1", "karpenter.sh/v1", "karpenter.k8s.aws/v1"):
        if not kind:
            yield Fault(kind, "is missing", "add it, as in `kind: ComputeClass` or `kind: NodePool`")
        elif manifest.spec["priorities"] or manifest.spec.at("template.spec.nodeClassRef"):
            yield Fault(kind, f"`{manifest.kind}` is not served by {version.text}", nearest(manifest.kind, KNOWN_KINDS))


def _is_meant_for(manifest: Manifest, kind: str) -> bool:
    """Several projects have a NodePool, and Karpenter's other versions are K01's."""
    if manifest.group == KNOWN_KINDS[kind][0][0].partition("/")[0]:
        return kind == "ComputeClass"
    is_marked = manifest.spec["priorities"] or manifest.spec["amiSelectorTerms"]
    return bool(is_marked or manifest.spec.at("template.spec.nodeClassRef"))


@dataclass
class _Fillable:
    manifest: Manifest
    fields: list[Field]


def _fillable(inputs: Inputs) -> list[_Fillable]:
    """Scripts and configuration elsewhere hold `${X}` on purpose."""
    found = [_Fillable(each, [each.root]) for each in inputs.all if _is_on_the_node_side(each)]
    for workload in inputs.view(workloads):
        if workload.is_on_a_ladder:
            placement = [workload.pod[key] for key in ("nodeSelector", "affinity", "tolerations")]
            found.append(_Fillable(workload.manifest, placement + [c["image"] for c in workload.pod["containers"]]))
    return found


def _is_on_the_node_side(manifest: Manifest) -> bool:
    if manifest.kind == "NodePool":
        return manifest.group == "karpenter.sh"
    return manifest.kind in (*KNOWN_KINDS, "ResourceFlavor") or manifest.kind.endswith("NodeClass")


@rule("G02", "error", _fillable)
def leftover_placeholder(subject: _Fillable) -> Iterator[Fault]:
    """A leftover `${X}`, `$x`, `<X>`, `{{ X }}` or `A | B` in a class, pool, node class, quota or flavor, or in the
    placement or image of a workload that uses one.

    The API server takes a placeholder wherever it takes free text, and the object then matches nothing.
    """
    for field in (each for top in subject.fields for each in top.walk(_FREE_TEXT)):
        if found := placeholder_in(field.text) or placeholder_in(str(field.key)):
            fix = "put the real value here, or lint the file after your template tool has run"
            yield Fault(field, f"{field.path} still holds the placeholder `{found}`", fix)
