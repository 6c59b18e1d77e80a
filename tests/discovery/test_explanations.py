"""Why a rung is down. The tests write the signals that GKE's autoscaler and Karpenter would."""

import time

import pytest
from discovery.stage import condition, stamp

from fallback_ladder.rungs.config.discover import Discover
from fallback_ladder.rungs.discovery import signals
from fallback_ladder.rungs.discovery.explain import explain
from fallback_ladder.rungs.discovery.objects import Pod
from fallback_ladder.rungs.discovery.signals import Signal, Signals

CLASS = "cloud.google.com/compute-class"
CLASSES = "/apis/cloud.google.com/v1/computeclasses"
WAITING = Pod("a", "uid-a", unschedulable="0/3 nodes are available.")


def compute_class(name, *accelerators):
    rules = [{"gpu": {"type": accelerator, "count": 1}} for accelerator in accelerators]
    head = {"apiVersion": "cloud.google.com/v1", "kind": "ComputeClass", "metadata": {"name": name}}
    return head | {"spec": {"priorities": rules}}


def backing_off(*reasons):
    conditions = [[condition("ProvisioningSuspended", reason=reason)] for reason in reasons]
    return {"priorityStatuses": [{"identifier": str(n), "conditions": c} for n, c in enumerate(conditions)]}


def about(pod):
    return {"kind": "Pod", **{field: pod["metadata"][field] for field in ("name", "namespace", "uid")}}


def scale_up(words):
    return (
        f"Node scale up in zones a, b associated with this pod failed: {words}. Pod is at risk of not being scheduled."
    )


async def test_a_class_explains_until_the_pod_is_placed(stage, following):
    name = stage.namespace
    stage.pending("a", nodeSelector={CLASS: name})
    rung = following()
    assert "does not exist" in (await rung.until(lambda found: found.cause == "misconfiguration")).explanation
    stage.create(CLASSES, compute_class(name, "nvidia-l4"), backing_off("OutOfResources"))
    assert (await rung.until(lambda found: found.cause == "stockout")).explanation == (
        f"1 pod is waiting for a node: ComputeClass {name} priorities[0] is backing off after OutOfResources."
    )
    stage.kube.call("POST", f"{stage.pods}/a/binding", {"metadata": {"name": "a"}, "target": {"name": "new"}})
    await rung.until(lambda found: (found.cause, found.explanation) == (None, "1 pod is not ready."))


async def test_rungs_that_share_a_class_each_get_their_own_rules_cause(stage, following):
    name, hardware = stage.namespace, ["nvidia-h100-80gb", "nvidia-a100-80gb", "nvidia-l4"]
    stage.create(CLASSES, compute_class(name, *hardware), backing_off("OutOfResources", "QuotaExceeded"))
    stage.pending(
        "a", nodeSelector={CLASS: name}, nodeName=stage.node({"cloud.google.com/gke-accelerator": hardware[2]})
    )
    h100, a100 = following(accelerator=hardware[0]), following(accelerator=hardware[1])
    await h100.until(lambda found: found.cause == "stockout")
    await a100.until(lambda found: found.cause == "quota")


async def test_only_the_rungs_own_pod_events_count(stage, following):
    stage.event(about(stage.pending("other", {"app": "other"})), "FailedScaleUp", scale_up("GCE quota exceeded"))
    stage.event(about(stage.pending("a")), "FailedScaleUp", scale_up("GCE out of resources"))
    found = await following().until(lambda found: found.cause)
    assert (found.cause, found.explanation[-22:]) == ("stockout", " GCE out of resources.")


async def test_karpenter_explains_through_the_pools_that_the_pod_selects(stage, following):
    name = stage.namespace
    for pool in (name, f"{name}-other"):
        node_class = {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "x"}
        template = {"metadata": {"labels": {"rung": pool}}, "spec": {"nodeClassRef": node_class, "requirements": []}}
        head = {"apiVersion": "karpenter.sh/v1", "kind": "NodePool", "metadata": {"name": pool}}
        stage.create("/apis/karpenter.sh/v1/nodepools", head | {"spec": {"template": template}})
    refusal = "NodeClaim x event: creating instance, insufficient capacity, with fleet error(s), "
    for claim, error in (
        (f"{name}-other-x7k2q", "VcpuLimitExceeded"),
        (f"{name}-x7k2q", "InsufficientInstanceCapacity"),
    ):
        stage.event({"kind": "NodeClaim", "name": claim}, "InsufficientCapacityError", refusal + error)
    stage.pending("a", nodeSelector={"rung": name, "kubernetes.io/os": "linux"})
    stage.pending("b", {"app": "other"}, nodeSelector={"rung": f"{name}-other"})
    rung, other = following(), following(selector={"app": "other"})
    assert (await rung.until(lambda found: found.cause)).cause == "stockout"
    assert (await other.until(lambda found: found.cause)).cause == "quota"

    status = {"conditions": [condition("NodeClassReady", "False", message="NodeClass not found")]}
    stage.kube.call("PATCH", f"/apis/karpenter.sh/v1/nodepools/{name}/status", {"status": status})
    assert "NodeClass not found" in (await rung.until(lambda found: found.cause == "misconfiguration")).explanation


@pytest.mark.parametrize(("reason", "cause"), [("ImagePullBackOff", "misconfiguration"), ("CrashLoopBackOff", None)])
async def test_a_container_that_cannot_start_is_named(stage, following, reason, cause):
    stage.pod("a", "10.0.0.1", ready=False)
    state = {"name": "server", "image": "server", "imageID": "", "ready": False, "restartCount": 0}
    stage.status("a", containerStatuses=[state | {"state": {"waiting": {"reason": reason}}}])
    found = await following().until(lambda found: found.explanation)
    assert (found.cause, found.explanation) == (cause, f"1 pod is not ready: a is in {reason}.")


def verdict(found):
    return explain(Discover(selector={"app": "llm"}), "llm", [WAITING], {}, Signals(tuple(found)))


def from_events(*events):
    """Each event is a reason, a message and an age in seconds."""
    bodies = [
        {"involvedObject": {"uid": WAITING.uid}, "reason": reason, "message": message, "lastTimestamp": stamp(age)}
        for reason, message, age in events
    ]
    return verdict(signals.of_pod_events([WAITING], bodies, [{"metadata": {"name": "h100"}}], time.time()))


@pytest.mark.parametrize(
    ("reason", "message", "cause"),
    [
        ("FailedScaleUp", scale_up("GCE out of resources"), "stockout"),
        ("FailedScaleUp", scale_up("Reservation capacity exceeded: r"), "stockout"),
        ("FailedScaleUp", scale_up("GCE out of resources, GCE quota exceeded"), "quota"),
        ("FailedScaleUp", scale_up("Reservation not found or incorrectly shared: r"), "misconfiguration"),
        ("FailedScaleUp", scale_up("IP space exhausted"), "misconfiguration"),
        ("FailedScaleUp", scale_up("Internal error"), None),
        ("NotTriggerScaleUp", "pod didn't trigger scale-up: 2 in backoff after failed scale-up", None),
        ("FailedScheduling", 'Failed to schedule pod, all instance types exceed limits for nodepool: "h100"', "quota"),
        ("FailedScheduling", "Failed to schedule pod, all types exceed limits for nodepool (NodePool=h100-b)", None),
    ],
)
def test_an_event_gives_a_cause_only_when_it_is_unambiguous(reason, message, cause):
    found_cause, explanation = from_events((reason, message, 10))
    assert found_cause == cause
    assert message[:60] in explanation


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("InsufficientInstanceCapacity", "stockout"),
        ("MaxFleetCountExceeded", "quota"),
        ("Unsupported: p5.48xlarge is not supported in your requested Availability Zone", "misconfiguration"),
    ],
)
def test_only_a_lack_of_machines_on_ec2_is_a_stockout(error, cause):
    message = f"creating instance, insufficient capacity, with fleet error(s), {error}"
    event = {"involvedObject": {"name": "h100-x7k2q"}, "message": message, "lastTimestamp": stamp()}
    assert verdict(signals.of_pools([{"metadata": {"name": "h100"}}], [event], time.time()))[0] == cause


def test_the_newest_event_counts_and_an_old_one_does_not():
    quota, stockout = scale_up("GCE quota exceeded"), scale_up("GCE out of resources")
    assert from_events(("FailedScaleUp", stockout, 10), ("FailedScaleUp", quota, 600))[0] == "stockout"
    assert from_events(("FailedScaleUp", stockout, 3000)) == (
        None,
        "1 pod is waiting for a node: 0/3 nodes are available.",
    )


@pytest.mark.parametrize(
    ("conditions", "cause"),
    [
        ([condition("CrdMisconfigured")], "misconfiguration"),
        ([condition("Health", "False")], "misconfiguration"),
        ([condition("Health"), condition("CrdMisconfigured", "False")], "stockout"),
    ],
)
def test_what_can_be_fixed_comes_before_a_stockout_and_both_are_told(conditions, cause):
    status = backing_off("OutOfResources") | {"conditions": conditions}
    found_cause, explanation = verdict(signals.of_class(compute_class("c", "nvidia-l4") | {"status": status}, None))
    assert found_cause == cause
    assert "OutOfResources" in explanation


def test_a_class_that_gke_provides_itself_is_not_reported_missing():
    assert signals.of_missing_class("Accelerator") == signals.of_missing_class("autopilot-spot") == []


def test_the_clusters_words_become_one_short_line():
    _, explanation = verdict([Signal(None, "one\ntwo\x1b[31m " + "word " * 500)])
    assert explanation.isprintable()
    assert len(explanation) < 300
