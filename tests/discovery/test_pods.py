"""Pods on a real API server."""

import asyncio

import pytest
from discovery.stage import Relay, condition, names_in

from fallback_ladder.rungs.discovery import Member, cluster, connection, follower, mirror

GPU = "cloud.google.com/gke-accelerator"


def is_leaving(found):
    return found.members and found.members[0].leaving


async def test_the_first_report_holds_the_ready_pods_of_the_selector(stage, following, monkeypatch):
    monkeypatch.setattr(follower, "FIRST_REPORT_SECONDS", 60)
    monkeypatch.setattr(connection, "PAGE_SIZE", 2)
    stage.pod("a", "10.0.0.1")
    stage.pod("b", "fd00::2")
    stage.pod("loading", "10.0.0.3", ready=False)
    stage.pod("other", "10.0.0.4", labels={"app": "other"})
    stage.pod("z", "10.0.0.5")
    rung = following(port=9000)
    await rung.until()
    assert rung.reports[0].members == (
        Member("http://10.0.0.1:9000/v1", "a"),
        Member("http://[fd00::2]:9000/v1", "b"),
        Member("http://10.0.0.5:9000/v1", "z"),
    )


async def test_a_pod_joins_when_ready_drains_when_terminating_and_then_goes(stage, following):
    rung = following(namespace=stage.namespace)
    assert f"No pod in namespace {stage.namespace} has app=llm" in (await rung.has()).explanation
    stage.pod("a", "10.0.0.1", ready=False)
    await rung.until(lambda found: found.explanation == "1 pod is not ready.")
    stage.status("a", conditions=[condition("Ready")])
    assert (await rung.has("a")).explanation is None
    stage.terminate("a")
    stage.status("a", conditions=[condition("Ready", "False")])
    assert (await rung.until(is_leaving)).members[0].leaving == "the pod is terminating"
    stage.remove("a")
    await rung.has()


@pytest.mark.parametrize("status", [{"conditions": [condition("Ready", "False")]}, {"phase": "Failed"}])
async def test_a_pod_that_stops_being_ready_goes(stage, following, status):
    stage.pod("a", "10.0.0.1")
    rung = following()
    await rung.has("a")
    stage.status("a", **status)
    await rung.has()


async def test_a_pod_marked_for_disruption_drains(stage, following):
    stage.pod("a", "10.0.0.1")
    stage.status("a", conditions=[condition("Ready"), condition("DisruptionTarget", reason="TerminationByKubelet")])
    assert "TerminationByKubelet" in (await following().until(is_leaving)).members[0].leaving


async def test_a_pod_drains_while_its_node_is_about_to_go_but_not_while_that_is_only_considered(stage, following):
    node = stage.node()
    stage.pod("a", "10.0.0.1", node)
    rung = following()
    candidate = (
        "karpenter.sh/disrupted",
        "autoscaling.gke.io/defrag-candidate",
        "DeletionCandidateOfClusterAutoscaler",
    )
    for taint in ("ToBeDeletedByClusterAutoscaler", "cloud.google.com/impending-node-termination"):
        stage.taint(node, taint)
        assert node in (await rung.until(is_leaving)).members[0].leaving
        stage.taint(node, "node.kubernetes.io/unschedulable", *candidate)
        await rung.until(lambda found: found.members and not is_leaving(found))


async def test_the_nodes_accelerator_decides_the_rung_and_the_rungs_share_their_watches(stage, following):
    stage.pod("big", "10.0.0.1", stage.node({GPU: "nvidia-h100-80gb"}))
    stage.pod("small", "10.0.0.2", stage.node({"karpenter.k8s.aws/instance-gpu-name": "l4"}))
    h100, a100, l4 = (following(accelerator=name) for name in ("nvidia-h100-80gb", "nvidia-a100-80gb", "l4"))
    await h100.has("big")
    await l4.has("small")
    assert "(they are on l4, nvidia-h100-80gb)" in (await a100.has()).explanation
    assert len(mirror._mirrors) == 2

    await h100.stop()
    stage.pod("middle", "10.0.0.3", stage.node({GPU: "nvidia-a100-80gb"}))
    await a100.has("middle")


async def test_an_address_that_passes_to_a_new_pod_is_seen_to_go_first(stage, following, monkeypatch):
    """Otherwise the new pod would inherit the old one's health, and skip the damping."""
    stage.pod("a", "10.0.0.1")
    async with Relay(stage.kube.port) as relay:
        use(relay, stage, monkeypatch)
        rung = following()
        await rung.has("a")
        relay.set("cut")
        await rung.until(lambda found: found.problem)
        stage.remove("a")
        stage.pod("a", "10.0.0.1")
        rung.reports.clear()
        relay.set("open")
        await rung.has("a")
    assert [] in map(names_in, rung.reports)


async def test_a_terminating_pod_does_not_drain_the_new_holder_of_its_address(stage, following):
    stage.pod("new", "10.0.0.1")
    stage.pod("old", "10.0.0.1")
    stage.terminate("old")
    assert not is_leaving(await following().has("new"))


def use(relay, stage, monkeypatch):
    kubeconfig = stage.kube.write_kubeconfig({"token": stage.kube.token}, stage.namespace, relay.url)
    monkeypatch.setenv("KUBECONFIG", str(kubeconfig))


@pytest.mark.parametrize(("outage", "words"), [("cut", "cannot reach"), ("silent", "does not answer")])
async def test_losing_the_api_server_keeps_the_last_known_pods(stage, following, monkeypatch, outage, words):
    monkeypatch.setattr(connection, "WATCH_SECONDS", 1)
    monkeypatch.setattr(connection, "PATIENCE_SECONDS", 1.5)
    node = stage.node({GPU: "nvidia-l4"})
    stage.pod("a", "10.0.0.1", node)
    async with Relay(stage.kube.port) as relay:
        use(relay, stage, monkeypatch)
        rung = following(accelerator="nvidia-l4")
        await rung.has("a")
        rung.reports.clear()
        relay.set(outage)
        await rung.until(lambda found: words in (found.problem or ""))
        assert all(names_in(found) == ["a"] for found in rung.reports)
        stage.remove("a")
        stage.pod("b", "10.0.0.2", node)
        relay.set("open")
        await rung.has("b")


async def test_a_server_that_is_silent_from_the_start_still_gets_a_first_report(stage, following, monkeypatch):
    monkeypatch.setattr(follower, "FIRST_REPORT_SECONDS", 0.1)
    async with Relay(stage.kube.port) as relay:
        relay.set("silent")
        use(relay, stage, monkeypatch)
        assert (await following().until()).problem == "still waiting for the Kubernetes API server"


async def test_an_ended_watch_resumes_and_an_expired_one_lists_again_with_no_alarm(stage, monkeypatch, caplog):
    monkeypatch.setattr(connection, "WATCH_SECONDS", 1)
    real_watch, real_pages, calls = connection.Connection.watch, connection.Connection.pages, asyncio.Queue()

    def watch(self, path, params, since):
        calls.put_nowait("watch")
        return real_watch(self, path, params, next(versions, None) or since)

    def pages(self, path, params):
        calls.put_nowait("list")
        return real_pages(self, path, params)

    # The server's memory of a custom kind begins with its CRD, so it answers version 1 with a real 410.
    versions = iter([None, "1"])
    monkeypatch.setattr(connection.Connection, "watch", watch)
    monkeypatch.setattr(connection.Connection, "pages", pages)
    async with mirror.mirrored(mirror.Collection("/apis/karpenter.sh/v1/nodeclaims", dict), asyncio.Event()):
        assert [await calls.get() for _ in range(5)] == ["list", "watch", "watch", "list", "watch"]
    assert "cannot watch" not in caplog.text


async def test_permission_for_pods_alone_is_enough(stage, following, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(stage.account("pods")))
    stage.pod("a", "10.0.0.1")
    stage.pending("b", nodeSelector={"cloud.google.com/compute-class": "h100"})
    found = await following().until(lambda found: "may not read" in (found.explanation or ""))
    assert (names_in(found), found.cause, found.problem) == (["a"], None, None)
    assert "ComputeClass h100 or events" in found.explanation


@pytest.mark.parametrize(("allowed", "missing"), [("pods", "nodes"), ("nodes", "pods")])
async def test_a_missing_permission_is_named(stage, following, monkeypatch, allowed, missing):
    monkeypatch.setenv("KUBECONFIG", str(stage.account(allowed)))
    await following(accelerator="l4").until(lambda found: f'cannot list resource "{missing}"' in found.problem)


async def test_credentials_that_arrive_later_are_used(stage, following, monkeypatch, tmp_path):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    stage.pod("a", "10.0.0.1")
    rung = following(namespace=stage.namespace)
    await rung.until(lambda found: "no Kubernetes credentials" in found.problem)
    (tmp_path / "config").write_bytes(stage.kube.kubeconfig.read_bytes())
    await rung.has("a")


async def test_a_fault_in_discovery_itself_keeps_the_members(stage, following, monkeypatch):
    monkeypatch.setattr(follower, "RESTART_SECONDS", 0.05)
    stage.pod("a", "10.0.0.1")
    rung = following()
    await rung.has("a")
    with monkeypatch.context() as broken:
        broken.setattr(cluster, "explain", None)
        stage.pod("b", "10.0.0.2")
        assert names_in(await rung.until(lambda found: found.problem)) == ["a"]
    await rung.has("a", "b")
