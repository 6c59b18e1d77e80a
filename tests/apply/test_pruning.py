"""Only what is ours, unwanted and unselected is deleted."""

import pytest
from apply.stage import RUNG

from fallback_ladder.deploy.apply import cluster
from fallback_ladder.deploy.apply.objects import content, with_metadata
from support.daemon import eventually


@pytest.fixture
def dropped(stage):
    """A ladder whose one rung with nodes has just left the file."""
    stage.converge()
    stage.replace_the_rung()
    return stage


def test_nothing_is_deleted_without_both_prune_and_write(dropped):
    unasked, preview = dropped.converge(), dropped.converge(write=False, prune=True)
    assert f"keep NodePool {dropped.pool}: no longer in the file; --prune deletes it" in unasked.lines
    assert f"delete NodePool {dropped.pool}" in preview.lines
    assert unasked.writes == preview.writes == []


def test_steering_stops_before_the_pools_go_and_each_waits_for_three_polls(dropped):
    outcome = dropped.converge(prune=True)
    assert [path.split("/")[-2] for _, path in outcome.writes] == [
        *("scaledobjects", "deployments", "poddisruptionbudgets", "priorityclasses", "networkpolicies"),
        *("nodepools", "nodepools", "ec2nodeclasses"),
    ]
    assert outcome.waits == [5] * 4
    assert dropped.get("NodePool", dropped.pool) is None
    assert "deletionTimestamp" not in dropped.get("Namespace", dropped.name)["metadata"]


@pytest.mark.parametrize(
    ("target", "kind", "label"),
    [("karpenter", "NodePool", RUNG), ("gke", "ComputeClass", "cloud.google.com/compute-class")],
)
def test_a_pool_or_class_that_a_pending_pod_selects_is_not_pruned(stage, target, kind, label, monkeypatch):
    monkeypatch.setattr(cluster, "_PAGE", "2")
    stage.target, name = target, stage.pool if kind == "NodePool" else stage.workload
    stage.converge()
    stage.replace_the_rung()
    *_, pod = stage.pod(), stage.pod(), stage.pod(nodeSelector={label: stage.workload})
    assert stage.kube.call("GET", pod)["status"]["phase"] == "Pending"

    outcome = stage.converge(prune=True)
    assert stage.get(kind, name) and "/guest selects it" in outcome.text
    assert stage.get("Deployment", stage.workload) is None
    assert bool(stage.get("EC2NodeClass", stage.workload)) == (kind == "NodePool")

    stage.kube.call("PATCH", f"{pod}/status", {"status": {"phase": "Succeeded"}})
    stage.converge(prune=True)
    assert stage.get(kind, name) is None


def test_a_pod_that_appears_before_the_last_poll_keeps_just_the_pool_that_it_selects(dropped):
    term = {"matchExpressions": [{"key": "karpenter.sh/nodepool", "operator": "In", "values": [dropped.pool]}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}
    dropped.converge(prune=True, waiting=lambda count: count == 4 and dropped.pod(affinity=affinity))
    assert dropped.get("NodePool", dropped.pool) and dropped.get("EC2NodeClass", dropped.workload)
    assert dropped.get("NodePool", dropped.spot_pool) is None


def test_a_pod_on_a_pools_node_keeps_it_unless_every_node_gets_that_pod(dropped):
    owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "agent", "uid": "1"}
    for pool, metadata in ((dropped.pool, {}), (dropped.spot_pool, {"ownerReferences": [owner]})):
        labels = {"karpenter.sh/nodepool": pool}
        dropped.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": pool, "labels": labels}})
        dropped.pod("Running", metadata, nodeName=pool)
    assert "runs on one of its nodes" in dropped.converge(prune=True).text
    assert dropped.get("NodePool", dropped.pool) and not dropped.get("NodePool", dropped.spot_pool)
    for pool in (dropped.pool, dropped.spot_pool):
        dropped.kube.call("DELETE", f"/api/v1/nodes/{pool}")


def test_only_prunes_within_its_part_and_a_workload_with_no_pods_still_keeps_its_pools(dropped):
    dropped.only = ("nodes",)
    outcome = dropped.converge(prune=True)
    assert outcome.writes == []
    assert f"keep NodePool {dropped.pool}: Deployment {dropped.name}/{dropped.workload} selects it" in outcome.lines


def test_a_renamed_copy_with_all_our_labels_is_not_ours(dropped):
    copy = dropped.create(with_metadata(content(dropped.get("NodePool", dropped.pool)), name=f"{dropped.name}-copy"))
    dropped.converge(prune=True)
    assert dropped.get("NodePool", copy["metadata"]["name"]) == copy
    assert dropped.get("EC2NodeClass", dropped.workload)


def test_an_object_that_is_replaced_just_before_its_deletion_survives(dropped):
    def replace(count):
        if count == 0:
            copy = content(dropped.get("ScaledObject", dropped.workload))
            dropped.kube.call("DELETE", dropped.url("ScaledObject", dropped.workload))
            dropped.create(copy)

    assert not dropped.run(prune=True, before_write=replace).ok
    assert dropped.get("ScaledObject", dropped.workload)


def test_a_pause_of_nodes_keeps_the_pools(dropped):
    dropped.annotate("Namespace", dropped.name, "pause", "nodes")
    assert f"keep NodePool {dropped.pool}: paused" in dropped.converge(prune=True).lines
    assert dropped.get("NodePool", dropped.pool) and not dropped.get("Deployment", dropped.workload)


def test_credentials_that_cannot_see_pods_delete_nothing(stage):
    stage.only = ("nodes",)
    stage.converge()
    stage.replace_the_rung()
    rbac, labels = "rbac.authorization.k8s.io", {"app.kubernetes.io/instance": stage.name}
    common = {"apiVersion": f"{rbac}/v1", "metadata": {"name": f"{stage.name}-editor", "labels": labels}}
    rules = [
        {"apiGroups": ["karpenter.sh", "karpenter.k8s.aws", "cloud.google.com"], "resources": ["*"], "verbs": ["*"]},
        {"apiGroups": [""], "resources": ["namespaces"], "verbs": ["get"]},
    ]
    role = {"apiGroup": rbac, "kind": "ClusterRole", "name": f"{stage.name}-editor"}
    subjects = [{"kind": "ServiceAccount", "name": stage.name, "namespace": "default"}]
    stage.create(common | {"kind": "ClusterRole", "rules": rules})
    stage.create(common | {"kind": "ClusterRoleBinding", "roleRef": role, "subjects": subjects})
    kubeconfig = stage.kube.as_service_account("default", stage.name)

    eventually(lambda: stage.run(kubeconfig=kubeconfig).ok, "the role to take effect", 10)
    outcome = stage.run(prune=True, kubeconfig=kubeconfig)
    assert not outcome.ok and outcome.writes == [] and 'cannot list resource "pods"' in outcome.text
