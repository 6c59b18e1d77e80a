"""What a run writes, and all that stops it, on a real API server."""

import pytest
import yaml
from apply.stage import RUNG

from fallback_ladder.deploy.apply.objects import PRUNABLE_KINDS, content, key_of, with_metadata


def test_a_preview_names_the_cluster_shows_the_diff_and_writes_nothing(stage):
    first = stage.converge(write=False)
    assert first.lines[0] == f"Cluster: {stage.kube.url} (context test)"
    assert f"create NodePool {stage.pool}" in first.lines
    assert first.writes == [] and stage.get("Namespace", stage.name) is None

    stage.converge()
    stage.nodes["consolidation_minutes"] = 45
    second = stage.converge(write=False)
    changed = {line.strip() for line in second.lines if line.startswith(("  -", "  +"))}
    assert changed == {"-    consolidateAfter: 30m", "+    consolidateAfter: 45m"}
    assert second.writes == []


@pytest.mark.parametrize(("target", "router"), [("gke", "deployment"), ("karpenter", "rayservice")])
def test_a_whole_deployment_is_created_and_a_second_run_changes_nothing(stage, target, router):
    stage.target, stage.router, stage.only = target, router, ()
    stage.rungs += [{"name": "cpu", "kind": "local", "model": "org/small"}, {"name": "cached", "kind": "cache"}]
    stage.deploy["tenancy"] = {"editors": ["platform"], "admission": "audit", "quota": True, "kueue": True}
    stage.deploy["monitoring"] = {"collector": "google" if target == "gke" else "operator"}
    objects = stage.render().objects

    def stored():
        return [stage.kube.call("GET", stage.api.path(*key_of(one))) for one in objects]

    stage.converge()
    before = stored()
    second = stage.converge(prune=True)
    assert second.writes == [] and f"Plan: {len(objects)} unchanged." in second.lines
    assert stored() == before
    assert {(one["kind"], one["apiVersion"]) for one in objects[1:]} <= PRUNABLE_KINDS.items()


def test_a_field_that_leaves_the_file_leaves_the_cluster_and_other_peoples_stay(stage):
    stage.nodes["annotations"] = {"example.com/team": "search"}
    stage.converge()
    stage.patch("Deployment", stage.workload, {"metadata": {"labels": {"cost-centre": "7"}}})
    del stage.nodes["annotations"]
    stage.converge()
    live = stage.get("Deployment", stage.workload)
    assert "annotations" not in live["spec"]["template"]["metadata"]
    assert live["metadata"]["labels"]["cost-centre"] == "7"


@pytest.mark.parametrize("labels", ["none", "another ladder's", "the rendered ones"])
def test_a_strangers_object_with_the_same_name_and_equal_values_survives_unchanged(stage, labels):
    ours = stage.rendered("NodePool", stage.pool)
    rendered = ours["metadata"]["labels"]
    theirs = {"none": {}, "another ladder's": rendered | {"app.kubernetes.io/instance": "x"}}.get(labels, rendered)
    before = stage.create(with_metadata(ours, labels=theirs))

    outcome = stage.run(prune=True)
    assert not outcome.ok and outcome.writes == []
    assert f"refused NodePool {stage.pool}: conflict" in outcome.text
    assert yaml.safe_load("\n".join(outcome.lines[outcome.lines.index("---") : -1])) == ours

    stage.replace_the_rung()
    stage.converge(prune=True)
    assert stage.get("NodePool", stage.pool) == before
    stage.kube.call("DELETE", stage.url("NodePool", stage.pool))


def test_a_ladder_of_the_same_name_in_another_namespace_is_a_stranger(stage):
    stage.converge()
    stage.deploy["namespace"] += "-second"
    outcome = stage.run(prune=True)
    assert not outcome.ok and outcome.writes == [] and "conflict" in outcome.text


def test_a_namespace_that_was_there_first_is_used_as_it_is(stage):
    before = stage.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": stage.name}})
    stage.converge()
    assert stage.get("Namespace", stage.name) == before
    assert stage.get("Deployment", stage.workload)


@pytest.mark.parametrize("is_first_run", [True, False])
def test_one_invalid_object_means_that_nothing_is_written(stage, is_first_run):
    if not is_first_run:
        stage.converge()
    stage.nodes.update(consolidation_minutes=45, pod={"dnsPolicy": "Sometimes"})
    outcome = stage.run()
    assert not outcome.ok and outcome.writes == []
    assert 'Unsupported value: "Sometimes"' in outcome.text and "dnsPolicy: Sometimes" in outcome.text


def test_an_unknown_field_is_refused_rather_than_dropped(stage):
    rendered = stage.render()
    next(one for one in rendered.objects if one["kind"] == "NodePool")["spec"]["wieght"] = 1
    outcome = stage.run(rendered=rendered)
    assert not outcome.ok and outcome.writes == [] and 'unknown field "spec.wieght"' in outcome.text


def test_a_version_that_the_cluster_does_not_serve_is_printed_as_yaml(stage):
    rendered = stage.render()
    next(one for one in rendered.objects if one["kind"] == "NodePool")["apiVersion"] = "karpenter.sh/v9"
    outcome = stage.run(rendered=rendered)
    assert not outcome.ok and outcome.writes == []
    assert "does not serve NodePool in karpenter.sh/v9" in outcome.text and "kind: NodePool" in outcome.lines


def test_a_field_that_someone_else_set_is_never_forced_and_the_offered_way_back_works(stage):
    stage.converge()
    stage.patch("NodePool", stage.pool, {"spec": {"weight": 7}})
    outcome = stage.run()
    assert not outcome.ok and outcome.writes == [] and '"someone"' in outcome.text and ".spec.weight" in outcome.text

    command = outcome.lines[1].split("`")[1].split()[1:]
    stage.kube.kubectl(*command, "-f", "-", input="\n".join(outcome.lines[2:-1]))
    assert stage.converge().writes == []


def test_the_replica_count_is_left_to_the_autoscaler(stage):
    stage.nodes["replicas"] = 3
    stage.converge()
    stage.nodes["replicas"] = {"min": 0, "max": 8}
    stage.converge()
    assert stage.get("Deployment", stage.workload)["spec"]["replicas"] == 3
    stage.patch("Deployment", stage.workload, {"spec": {"replicas": 6}}, "/scale")
    stage.nodes["args"] = ["--seed=1"]
    stage.converge()
    assert stage.get("Deployment", stage.workload)["spec"]["replicas"] == 6


def test_a_name_that_is_taken_during_the_run_stays_the_strangers(stage):
    stage.only, theirs = ("nodes",), []
    node_class = stage.rendered("EC2NodeClass", stage.workload)
    outcome = stage.run(before_write=lambda count: theirs.append(stage.create(node_class)))
    assert not outcome.ok and "already exists" in outcome.text
    assert [stage.get("EC2NodeClass", stage.workload)] == theirs


@pytest.mark.parametrize("what", ["status", "labels", "identity"])
def test_an_update_loses_a_race_unless_only_the_status_changed(stage, what):
    stage.only, stage.nodes["sources"] = ("nodes",), ["on_demand"]
    stage.converge()
    stage.nodes["consolidation_minutes"] = 45

    def interfere(count):
        if count == 0 and what == "status":
            stage.patch("NodePool", stage.pool, {"status": {"resources": {"cpu": "4"}}}, "/status")
        elif count == 0 and what == "labels":
            stage.patch("NodePool", stage.pool, {"metadata": {"labels": {"app.kubernetes.io/managed-by": "helm"}}})
        elif count == 0:
            copy = content(stage.get("NodePool", stage.pool))
            stage.kube.call("DELETE", stage.url("NodePool", stage.pool))
            stage.create(copy)

    outcome = stage.run(before_write=interfere)
    delay = stage.get("NodePool", stage.pool)["spec"]["disruption"]["consolidateAfter"]
    assert (outcome.ok, delay) == ((True, "45m") if what == "status" else (False, "30m"))
    assert ("someone else changed it" in outcome.text) == (what != "status")


@pytest.mark.parametrize(("kind", "value"), [("Namespace", "all"), ("Namespace", "yse"), ("NodePool", "true")])
def test_a_pause_stops_every_write_until_it_is_lifted(stage, kind, value):
    stage.converge()
    name = stage.name if kind == "Namespace" else stage.pool
    stage.annotate(kind, name, "pause", value)
    stage.nodes.update(sources=["on_demand"], args=["--seed=1"])
    outcome = stage.run(prune=True)
    assert not outcome.ok and outcome.writes == [] and f"all writes are paused on {kind} {name}" in outcome.text
    stage.annotate(kind, name, "pause", None)
    assert stage.converge().writes


def test_a_pause_of_nodes_lets_workloads_change_but_steers_none_to_a_missing_pool(stage):
    stage.converge()
    stage.annotate("Namespace", stage.name, "pause", "nodes")
    stage.nodes.update(consolidation_minutes=45, args=["--seed=1"])
    stage.rungs.append({"name": "more", "model": "org/model", "nodes": {"accelerator": "nvidia-l4"}})
    outcome = stage.run()
    assert not outcome.ok and not any("karpenter" in path for _, path in outcome.writes)
    assert "--seed=1" in str(stage.get("Deployment", stage.workload))
    assert stage.get("Deployment", f"{stage.name}-chat-more") is None
    assert f"select {RUNG}={stage.name}-chat-more, which no class or pool provides" in outcome.text


def test_a_pause_stops_a_run_that_is_under_way(stage):
    stage.converge()
    stage.nodes["consolidation_minutes"] = 45
    outcome = stage.run(before_write=lambda count: stage.annotate("Namespace", stage.name, "pause", "all"))
    assert not outcome.ok and len(outcome.writes) == 1 and "Stopped: all writes are paused" in outcome.text


def test_runs_that_are_cut_after_every_single_write_still_finish_the_job(stage):
    """Each run gets one write through, so a run starts from every state that an interruption can leave."""

    def cut(count):
        if count == 1:
            raise KeyboardInterrupt

    def limp(**options):
        for runs in range(40):
            try:
                return runs, stage.converge(before_write=cut, **options)
            except KeyboardInterrupt:
                assert stage.get("NodePool", stage.pool) or not stage.get("Deployment", stage.workload)
        raise AssertionError("the runs make no progress")

    stage.nodes["sources"] = ["on_demand"]
    assert limp()[0] == 2 * len(stage.render().objects) - 1
    stage.nodes.update(zones=["us-east-1a"], disk_gb=400, args=["--seed=1"])
    assert limp()[0] == 2
    stage.replace_the_rung()
    assert limp(prune=True)[0] == 6
    assert stage.get("EC2NodeClass", stage.workload) is None
    assert stage.converge(prune=True).writes == []


def test_an_object_whose_creation_was_cut_short_can_still_change(stage):
    def cut(count):
        if count == 1:
            raise KeyboardInterrupt

    stage.only = ("nodes",)
    with pytest.raises(KeyboardInterrupt):
        stage.run(before_write=cut)
    stage.nodes["disk_gb"] = 400
    assert stage.converge(write=False).writes == []
    stage.converge()
    assert "400Gi" in str(stage.get("EC2NodeClass", stage.workload)["spec"])


def test_a_class_reports_its_own_conditions_and_only_a_misconfiguration_fails_the_run(stage):
    def report(**status):
        stage.patch("ComputeClass", stage.workload, {"status": status}, "/status")
        return stage.run()

    def condition(kind, reason, **more):
        when = "2030-01-01T00:00:00Z"
        return [
            {
                "type": kind,
                "status": "True",
                "reason": reason,
                "message": "a\x1b[2J",
                "lastTransitionTime": when,
                **more,
            }
        ]

    stage.target, stage.only = "gke", ("nodes",)
    assert "No conditions yet on 2" in stage.converge().text
    rule = {"identifier": "0", "conditions": condition("ProvisioningSuspended", "OutOfResources")}
    stockout = report(priorityStatuses=[rule])
    assert stockout.ok and r"rule 0: ProvisioningSuspended=True (OutOfResources: a\x1b[2J)" in stockout.text
    fault = report(conditions=condition("CrdMisconfigured", "NoZone", observedGeneration=1))
    assert not fault.ok and f"fault ComputeClass {stage.workload}: CrdMisconfigured=True" in fault.text
    stage.nodes["consolidation_minutes"] = 45
    assert "before the last change" in stage.converge().text
