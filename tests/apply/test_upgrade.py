"""From the objects of version 0.1.0 to today's. `released/` holds its starter files and what it rendered from them."""

import json
from pathlib import Path

import pytest

from fallback_ladder.deploy.apply.objects import key_of
from fallback_ladder.deploy.render import Options, Rendered, render
from fallback_ladder.rungs.config import Source


def holds(live, wanted):
    """Whether the live object has all that is wanted, besides the server's defaults."""
    if isinstance(wanted, dict):
        return all(holds(live.get(name), value) for name, value in wanted.items() if value is not False)
    return len(live) == len(wanted) and all(map(holds, live, wanted)) if isinstance(wanted, list) else live == wanted


@pytest.mark.parametrize(("target", "router"), [("gke", "rayservice"), ("karpenter", "deployment")])
def test_one_run_upgrades_every_object_in_place(stage, target, router, monkeypatch):
    def released(suffix):
        return (Path(__file__).parent / "released" / f"{target}.{suffix}").read_text().replace("released", stage.name)

    def live(one):
        return stage.kube.call("GET", stage.api.path(*key_of(one)))

    for name in ("LADDER_IMAGE", "CLUSTER_NAME"):
        monkeypatch.delenv(name, raising=False)
    stage.only = ()
    old = [json.loads(line) for line in released("jsonl").splitlines()]
    stage.converge(rendered=Rendered(old, [], stage.name, stage.name))
    stage.patch("Deployment", f"{stage.name}-chat-l4", {"spec": {"replicas": 5}}, "/scale")  # as KEDA does
    identities = [live(one)["metadata"]["uid"] for one in old]

    new = render(Source("ladder.yaml", released("yaml")), Options(target, router=router))
    outcome = stage.converge(rendered=new, prune=True)
    assert not any(method == "DELETE" for method, _ in outcome.writes)
    assert [live(one)["metadata"]["uid"] for one in old] == identities
    assert [str(key_of(one)) for one in new.objects if not holds(live(one), one)] == []
    assert stage.get("Deployment", f"{stage.name}-chat-l4")["spec"]["replicas"] == 5
    assert stage.converge(rendered=new).writes == []
