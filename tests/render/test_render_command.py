import os
import subprocess

import pytest
import yaml
from render.rendering import FILES, Output, ladder, rendered
from typer.testing import CliRunner

from fallback_ladder.cli import app
from support.tools import LADDER, ROOT

PARTS = ("nodes", "servers", "router")


def run(*arguments, **environment):
    command = [*LADDER, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=60)


@pytest.mark.parametrize("target", ["gke", "karpenter"])
def test_the_examples_are_the_starter_and_its_output(target):
    folder = ROOT / "deploy" / "examples" / target
    assert (folder / "ladder.yaml").read_text() == FILES[target].read_text(), "run deploy/examples/update.sh"
    done = run("render", folder / "ladder.yaml", "--target", target, APP_KEY="s3cret-of-the-app")
    assert done.returncode == 0, done.stderr
    assert done.stdout == (folder / "rendered.yaml").read_text(), "run deploy/examples/update.sh"
    assert "APP_KEY, LADDER_CACHE_PASSWORD, OPS_KEY" in done.stderr
    assert "s3cret" not in done.stdout + done.stderr


def test_eks_is_another_name_for_karpenter():
    starter = CliRunner().invoke(app, ["init", "--target", "eks"]).stdout
    assert starter == FILES["karpenter"].read_text()
    assert "kind: NodePool" in CliRunner().invoke(app, ["render", str(FILES["karpenter"]), "--target", "EKS"]).stdout


def test_output_does_not_depend_on_the_hash_seed_and_reads_back_the_same():
    first, second = (run("render", FILES["everything"], "--target=gke", PYTHONHASHSEED=seed) for seed in "12")
    assert (first.stdout, first.stderr) == (second.stdout, second.stderr)
    assert list(yaml.safe_load_all(first.stdout)) == rendered("everything").objects


def test_a_mistake_prints_no_object_and_exits_with_2(tmp_path):
    file = tmp_path / "ladder.yaml"
    file.write_text(ladder("{name: a, url: 'http://a', api_key: hunter2}"))
    done = run("render", file, "--target", "gke")
    assert (done.returncode, done.stdout) == (2, "")
    assert "ladder.yaml:5" in done.stderr and "${NAME}" in done.stderr and "hunter2" not in done.stderr


@pytest.mark.parametrize("target", ["gke", "karpenter"])
def test_the_parts_add_up_to_the_whole(target):
    whole = rendered("everything", target).objects
    parts = [one for part in PARTS for one in rendered("everything", target, only=(part,)).objects]
    assert [one for one in parts if one["kind"] != "Namespace"] == [one for one in whole if one["kind"] != "Namespace"]
    identities = [(one["kind"], one["metadata"].get("namespace"), one["metadata"]["name"]) for one in whole]
    assert len(set(identities)) == len(whole)
    for one in whole:
        assert one["metadata"]["labels"]["app.kubernetes.io/managed-by"] == "fallback-ladder"
        assert one["metadata"]["labels"]["app.kubernetes.io/instance"] == "all"


def test_only_nodes_needs_no_keys_or_models():
    text = "version: 1\nladders: {chat: {rungs: [{name: l4, nodes: {accelerator: nvidia-l4}}]}}"
    assert {one["kind"] for one in Output(text, only=("nodes",)).objects} == {"ComputeClass"}
