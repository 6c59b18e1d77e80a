"""The router as it is rendered, with only its rendered RBAC, on a real API server. The model servers are simulated."""

import asyncio
import itertools
import json
import math
import sys
from functools import partial

import pytest
from discovery.stage import condition
from render.deployed import SECRET, Deployed, soon

from support.prometheus import prometheus

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the pods need all of 127.0.0.0/8")


@pytest.fixture
def deploy(kube, valkey, tmp_path):
    return partial(Deployed, kube, valkey, tmp_path)


async def reaches(endings, rung):
    before = endings[rung]
    await soon(lambda: endings[rung] >= before + 3, f"{rung} to answer")


async def explained(site, rung, cause):
    async def found():
        status = await site.rung(rung)
        return status["cause"] == cause and status["reason"]

    return await soon(found, f"a {cause} on {rung}")


async def test_the_router_follows_pods_as_they_come_and_go_and_no_request_fails(deploy):
    async with deploy("gke", "gke", "deployment") as site:
        stage = site.stage
        await site.pod("cpu", "floor")
        first = await site.pod("h100", "first")
        await site.has("cpu", floor="up")
        async with site.traffic() as endings:
            await site.has("h100", first="up")
            second = await site.pod("h100", "second", node := stage.node())
            await site.has("h100", first="up", second="up")

            # A rollout: the old pod finishes what it has, and gets nothing new.
            stage.terminate("first")
            await site.has("h100", first="draining", second="up")
            await soon(lambda: not first.engine.running, "the old pod to finish")
            served = first.requests_total
            await reaches(endings, "h100")
            assert first.requests_total == served
            await first.stop()
            stage.remove("first")
            await site.has("h100", second="up")

            # The last node is taken away, and there is no other to be had.
            stage.taint(node, "cloud.google.com/impending-node-termination")
            await site.has("h100", second="draining")
            await reaches(endings, "cpu")
            await soon(lambda: not second.engine.running, "the last pod to finish")
            await second.stop()
            stage.remove("second")
            rule = {"identifier": "0", "conditions": [condition("ProvisioningSuspended", reason="OutOfResources")]}
            classes = "/apis/cloud.google.com/v1/computeclasses"
            site.kube.call("PATCH", f"{classes}/{site.name}-chat-h100/status", {"status": {"priorityStatuses": [rule]}})
            site.pending("h100", "waiting")
            assert "OutOfResources" in await explained(site, "h100", "stockout")

            # The rung returns as a new pod, which owes a longer streak since the rung fell soon after it climbed.
            stage.remove("waiting")
            await site.pod("h100", "third")

            async def promotion():
                return (await site.rung("h100"))["promotion"]

            assert (await soon(promotion, "the rung to recover"))["needed"] > 3
            await site.has("h100", third="up")
            await reaches(endings, "h100")
        assert endings.keys() == {"h100", "cpu"}
    assert not any(secret in site.router.log.read_text() for secret in SECRET.values())


@pytest.mark.parametrize("target", ["gke", "karpenter"])
async def test_a_starter_takes_tools_on_every_gpu_rung_and_finishes_a_broken_stream_below(deploy, target):
    tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
    async with deploy(target, target, "deployment") as site:
        rungs = ("h100", "a100", "l4", "cpu")
        servers = {rung: await site.pod(rung, rung) for rung in rungs}
        for rung in rungs:
            await site.has(rung, **{rung: "up"})
        for rung, below in itertools.pairwise(rungs):
            assert (await site.ask(tools=tools)).headers["x-ladder-rung"] == rung
            await servers[rung].apply("slow", factor=5)
            async with site.stream(max_tokens=40) as answer:
                events = answer.aiter_lines()
                while '"content":"' not in (line := await anext(events)) or '"content":""' in line:
                    pass
                await servers[rung].stop()
                *_, last, done = [line async for line in events if line]
            label = json.loads(last.removeprefix("data: "))["ladder"]
            assert (label["resumed_from"], label["rung"], done) == (rung, below, "data: [DONE]")


def replicas_wanted(scaler, monitor):
    """What KEDA and the HPA make of an `AverageValue` trigger. None if the query has no single answer."""
    trigger = scaler["spec"]["triggers"][0]["metadata"]
    series = monitor.query(trigger["query"])
    return math.ceil(series[0][1] / float(trigger["threshold"])) if len(series) == 1 else None


async def test_the_serve_config_starts_the_router_on_ray_and_empty_rungs_ask_for_replicas(deploy, tmp_path):
    async with deploy("gke", "gke", "rayservice") as site:
        # The labels that the Prometheus operator gives the targets of a PodMonitor.
        job = f"{site.namespace}/{site.output.one('PodMonitor', 'router')['metadata']['name']}"
        with prometheus(tmp_path, site.url, labels={"namespace": site.namespace, "job": job}) as monitor:
            scalers = [site.output.one("ScaledObject", rung) for rung in ("h100", "a100", "l4", "cpu")]

            async def wants(*replicas):
                return await asyncio.to_thread(lambda: tuple(replicas_wanted(s, monitor) for s in scalers) == replicas)

            await soon(partial(wants, 0, 0, 0, 0), "a series for each idle rung")
            await site.pod("cpu", "floor")
            await site.has("cpu", floor="up")
            async with site.traffic(clients=2) as endings:
                await soon(partial(wants, 1, 1, 1, 1), "demand on every rung")
            assert endings.keys() == {"cpu"}

        status = await site.status()
        assert status["replicas"] == 2
        assert [rung["state"] for rung in status["ladders"]["chat"]["rungs"]] == ["down"] * 3 + ["up"] * 3

        async def is_from_h100():
            return (await site.ask()).headers["x-ladder-rung"] == "h100"

        await site.pod("h100", "back")
        await soon(is_from_h100, "the climb back")


async def test_rungs_that_share_a_deployment_scale_it_once_and_part_its_pods_by_gpu(deploy, tmp_path):
    async with deploy("cross-gpu", "karpenter", "deployment") as site:
        # The labels that Google's collector gives the targets of a PodMonitoring.
        labels = {"namespace": site.namespace, "job": site.output.one("PodMonitoring", "router")["metadata"]["name"]}
        with prometheus(tmp_path, site.url, labels=labels) as monitor:
            scaler = site.output.one("ScaledObject", "gpu")
            async with site.traffic(clients=1) as endings:
                assert await soon(lambda: replicas_wanted(scaler, monitor), "demand with nothing to answer it")
            assert endings.keys() == {503}
            query = scaler["spec"]["triggers"][0]["metadata"]["query"]
            assert monitor.query(f'{query} == on() ladder_rung_demand{{rung="h100"}}')

        await site.pod("gpu", "small", site.stage.node({"karpenter.k8s.aws/instance-gpu-name": "l4"}))
        await site.has("l4", small="up")
        await site.has("h100")
        assert (await site.ask()).headers["x-ladder-reason"] == "h100=down, a100=down"

        claim = {"kind": "NodeClaim", "name": f"{site.name}-chat-h100-spot-x7k2p"}
        site.stage.event(claim, "InsufficientCapacityError", "with fleet error(s), InsufficientInstanceCapacity")
        site.pending("gpu", "waiting")
        assert "InsufficientInstanceCapacity" in await explained(site, "h100", "stockout")
