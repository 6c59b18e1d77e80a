"""Ladders that share servers get one Deployment, scaled on all of their demand."""

import json
import subprocess

import pytest

from fallback_ladder.rungs.config import Source
from support.tools import program

from .rendering import Output

H100 = "{name: h100, model: org/m, nodes: {accelerator: nvidia-h100-80gb, count: 8, replicas: {min: 1, max: 4}GROUP}}"
L4 = "{name: l4, model: org/m, nodes: {accelerator: nvidia-l4, count: 8, group: gpus}}"


def two_ladders(chat, agents):
    ladders = f"ladders:\n  chat: {{rungs: [{chat}]}}\n  agents: {{rungs: [{agents}]}}\n"
    return Output(f"version: 1\nallow_anonymous: true\ndeploy: {{monitoring: {{match: {{}}}}}}\n{ladders}")


def test_shared_rungs_are_rendered_once_and_repeated_ones_get_a_warning():
    rungs = f"{H100.replace('GROUP', '')}, {{name: cpu, kind: local}}"
    shared = two_ladders(rungs, "{name: big, same_as: chat/h100}, {name: cpu, same_as: chat/cpu}")
    assert [name for name in shared.names("Deployment") if "chat" in name] == ["ladder-chat-h100", "ladder-chat-cpu"]
    assert not [one for one in shared.objects if "agents" in one["metadata"]["name"]] and "repeats" not in shared.notes
    chat, agents = Source("ladder.yaml", shared.ladder_text).settings(secrets=False).ladders.values()
    assert [(rung.discover, rung.supports) for rung in agents.rungs] == [(r.discover, r.supports) for r in chat.rungs]
    notes = two_ladders(rungs, rungs).notes
    assert "repeats `chat/h100`, so each gets its own Deployment" in notes and "same_as: chat/cpu" in notes


@pytest.mark.parametrize(
    ("chat", "agents", "demand"),
    [
        (H100.replace("GROUP", ""), "{name: big, same_as: chat/h100}", 1 + 2 + 10),
        (
            f"{H100.replace('GROUP', ', group: gpus')}, {L4}",
            "{name: big, same_as: chat/h100}, {name: small, same_as: chat/l4}",
            4 + 10,
        ),
    ],
    ids=["one rung", "a group"],
)
def test_prometheus_sums_their_demand(tmp_path, chat, agents, demand):
    query = two_ladders(chat, agents).one("ScaledObject")["spec"]["triggers"][0]["metadata"]["query"]
    seen = [("chat", "h100", 1), ("chat", "h100", 2), ("chat", "l4", 4), ("agents", "big", 10), ("agents", "small", 5)]
    series = [
        {"series": f'ladder_rung_demand{{ladder="{ladder}",rung="{rung}",pod="{pod}"}}', "values": str(value)}
        for pod, (ladder, rung, value) in enumerate([*seen, ("agents", "h100", 100)])
    ]
    check = {"expr": query, "eval_time": "0m", "exp_samples": [{"labels": "{}", "value": demand}]}
    path = tmp_path / "test.yaml"
    path.write_text(json.dumps({"tests": [{"interval": "1m", "input_series": series, "promql_expr_test": [check]}]}))
    result = subprocess.run([program("promtool"), "test", "rules", path], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
