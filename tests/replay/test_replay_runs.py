"""Scenarios and traces through the routing core, in virtual time."""

import gc
import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from fallback_ladder.cli import app
from fallback_ladder.loadtests.replay import run
from fallback_ladder.loadtests.replay.router import Router
from fallback_ladder.loadtests.scenario.rehearsal import Subject
from fallback_ladder.loadtests.scenario.schema import find, read_scenario, shipped
from fallback_ladder.loadtests.traces.plan import Traces, plan_traces
from support.tools import shared


def replay(*arguments, status=0):
    """Each run by its name."""
    result = CliRunner().invoke(app, ["replay", "--json", *map(str, arguments)])
    assert result.exit_code == status, result.output
    return {each["name"]: each for each in json.loads(result.stdout)["runs"]}


@pytest.fixture
def outage(tmp_path):
    (file := tmp_path / "outage.csv").write_text("seconds,h100\n0,1\n60,0\n120,1\n")
    return file


@pytest.mark.parametrize("scenario", [name for name in shipped() if not read_scenario(find(name)).tenants])
def test_every_shipped_scenario_meets_its_targets(scenario):
    """Those with tenants, where a flood must be refused, are in tests/tenants."""
    ladder = replay(scenario)["ladder"]
    assert ladder["unanswered"] == 0 and all(verdict["passed"] for verdict in ladder["verdicts"])


def test_it_says_when_it_leaves_out_the_ladder_file_in_this_folder(tmp_path, monkeypatch):
    def said(*flags):
        return CliRunner().invoke(app, ["replay", "short.yaml", *flags]).stderr

    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.yaml").write_text("version: 1\nseconds: 2\ntimeline: [{at: 0, rate: 1}]")
    assert said() == ""
    (tmp_path / "ladder.yaml").write_text("version: 1\nladders: {chat: {rungs: [{name: h100, url: []}]}}")
    assert "add --config ladder.yaml" in said()
    assert said("--config", "ladder.yaml") == ""


@pytest.mark.parametrize("scenario", ["stockout", "cascade", "preemption", "hang", "partial", "surge"])
def test_one_rung_fails_them(tmp_path, scenario):
    (file := tmp_path / "ladder.yaml").write_text("version: 1\nladders: {chat: {rungs: [{name: h100, url: []}]}}")
    ladder = replay(scenario, "--config", file, status=1)["ladder"]
    assert not all(verdict["passed"] for verdict in ladder["verdicts"])


def test_a_probe_that_waits_for_a_hung_engine_ends_as_soon_as_that_wakes():
    (back,) = (each for each in replay("hang")["ladder"]["verdicts"] if each["measure"] == "back_after")
    assert back["value"] == pytest.approx(3, abs=0.5)  # the streak alone, as in a live drill


def test_damping_leaves_a_fifth_of_the_moves():
    runs = replay("flapping", "--hysteresis", "0")
    assert runs["hysteresis 0"]["moves"] == runs["oracle"]["moves"] == 30
    assert runs["hysteresis 3"]["moves"] <= 6


@pytest.mark.parametrize(("option", "seconds"), [([], 60 + 341), (["--startup-seconds", "30"], 60 + 30)])
def test_a_node_serves_only_after_it_has_started(outage, option, seconds):
    runs = replay("--availability", outage, "--hours", 0.15, "--rate", 1, *option)
    ladder, bare, oracle = runs.values()
    assert oracle["degraded_minutes"] * 60 == pytest.approx(seconds, abs=1)
    assert seconds < ladder["degraded_minutes"] * 60 < seconds + 6
    assert bare["unanswered"] == pytest.approx(seconds, rel=0.25)
    assert (ladder["unanswered"], ladder["moves"]) == (0, 2)


def test_a_larger_floor_leaves_fewer_unanswered(outage):
    fleet = ("--fleet", "a100=0", "--fleet", "cpu=0", "--floor", "l4=1,2,8")
    runs = replay("--availability", outage, "--hours", 0.04, "--rate", 3, *fleet)
    assert runs["l4=1"]["unanswered"] > runs["l4=2"]["unanswered"] > runs["l4=8"]["unanswered"]


def test_processes_give_the_same_result_as_one(outage, tmp_path, monkeypatch):
    (requests := tmp_path / "requests.csv").write_text("seconds,prompt_tokens,answer_tokens\n0,900,50\n1,40,300\n")
    arguments = ("--availability", outage, "--requests", requests, "--hours", 0.05)
    alone = replay(*arguments)
    monkeypatch.setattr(run, "_WORTH_PROCESSES_SECONDS", 0)
    assert replay(*arguments) == alone


def test_memory_does_not_grow_with_the_trace(tmp_path):
    (file := tmp_path / "spot.json").write_text(json.dumps({"metadata": {"gap_seconds": 120}, "data": [1, 0] * 20}))
    plan = plan_traces(Traces(None, [str(file)], 30, rate=2), Subject())
    counts = {}

    def counting():
        for number, request in enumerate(plan.requests()):
            if number in (1000, 9000):
                gc.collect()
                counts[number] = len(gc.get_objects())
            yield request

    run.play(replace(plan, requests=counting), Router)
    assert counts[9000] - counts[1000] < 1000


@pytest.mark.parametrize("zone", ["aws-04-22-2023/us-west-2c_v100_1.json", "gcp-a100/us-east1-b_a100_40gb_8.json"])
def test_the_published_traces_are_read(zone):
    requests = shared("traces", "requests", "AzureLLMInferenceTrace_conv.csv")
    runs = replay("--requests", requests, "--availability", shared("traces", "availability", zone), "--hours", 0.02)
    assert runs["ladder"]["requests"] == runs["no ladder"]["requests"] > 200
    assert runs["ladder"]["unanswered"] < runs["no ladder"]["unanswered"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["hang", "--requests", "r.csv"], "not both"),
        (["--hours", "2"], "applies to a trace"),
        (["--hysteresis", "1,x"], "whole numbers"),
        (["--floor", "l5=1"], "no model rung `l5`"),
        (["--requests", "absent.csv"], "cannot be read"),
        (["--availability", "h10=absent.csv"], "did you mean `h100`"),
    ],
)
def test_bad_usage_is_named(arguments, words):
    result = CliRunner().invoke(app, ["replay", *arguments])
    assert result.exit_code == 2 and words in result.stderr


def test_a_cache_above_a_model_rung_answers_first_and_similar_is_left_out(tmp_path):
    (scenario := tmp_path / "repeats.yaml").write_text(
        "version: 1\nabout: An outage.\nseconds: 30\ntraffic: {prompt_tokens: 40, answer_tokens: 16, prompts: 30}\n"
        "timeline: [{at: 0, rate: 6}, {at: 10, rung: top, fault: vanish}]"
    )

    def shares(*rungs):
        listed = ", ".join(["{name: h100, url: []}", *rungs])
        (file := tmp_path / "ladder.yaml").write_text(f"version: 1\nladders: {{chat: {{rungs: [{listed}]}}}}")
        result = json.loads(CliRunner().invoke(app, ["replay", "--json", str(scenario), "--config", str(file)]).stdout)
        assert any("like answers nothing here" in note for note in result["notes"])
        return [rung["name"] for rung in result["rungs"]], result["runs"][0]["shares"]

    cache, similar, lesser = "{name: cached, kind: cache}", "{name: like, kind: similar}", "{name: l4, url: []}"
    (order, above), (_, below) = shares(cache, similar, lesser), shares(lesser, cache, similar)
    assert order == ["h100", "cached", "like", "l4"]
    assert above["cached"] > above["l4"] > 0
    assert below["cached"] == above["like"] == 0
