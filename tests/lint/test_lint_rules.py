import itertools
import json
import random
import re

import pytest
from lint.examples import FAILING, PASSING
from lint.manifests import as_yaml, findings
from render.rendering import FILES, rendered
from typer.testing import CliRunner

from fallback_ladder.cli import app
from fallback_ladder.deploy.lint import RULES
from fallback_ladder.deploy.render import to_yaml
from support.tools import ROOT

REFUSING_RULES = ("G01", "C05", "K01", "C15")


def listed(objects):
    return objects if isinstance(objects, list) else [objects]


def every_example():
    return [*(case[2] for cases in FAILING.values() for case in cases), *itertools.chain(*PASSING.values())]


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_finds_each_failing_example_on_its_line(rule):
    assert RULES[rule].severity in [severity for severity, *_ in FAILING[rule]]
    for severity, words, objects in FAILING[rule]:
        text = as_yaml(objects)
        own = [each for each in findings(text) if each.rule == rule]
        assert any(each.severity == severity and words in text.split("\n")[each.line - 1] for each in own), (text, own)
        assert all(each.why and each.fix for each in own)


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_is_silent_on_its_passing_examples(rule):
    assert PASSING[rule]
    for objects in PASSING[rule]:
        assert [each for each in findings(objects) if each.rule == rule] == [], as_yaml(objects)


def test_the_api_server_refuses_just_the_examples_that_lint_says_it_refuses(kube):
    plurals = {"ComputeClass": "computeclasses", "NodePool": "nodepools", "EC2NodeClass": "ec2nodeclasses"}
    objects = {repr(one): one for example in every_example() for one in listed(example)}.values()
    verdicts = []
    for one in (one for one in objects if one["kind"] in plurals):
        path = f"/apis/{one['apiVersion']}/{plurals[one['kind']]}"
        if "openshift" in path:
            continue
        answer = kube.http.post(path, json=one, params={"dryRun": "All", "fieldValidation": "Strict"})
        said = [each for each in findings(one) if each.rule in REFUSING_RULES and "more than 3" not in each.message]
        assert answer.is_success == (not said), (one, answer.text, said)
        verdicts.append(answer.is_success)
    assert verdicts.count(False) > 10 and verdicts.count(True) > 50


def test_no_value_in_any_field_breaks_a_rule():
    chance = random.Random(6)
    odd = [None, True, -1, 1.5, "", "x", [], {}, [None], [[]], [{}], {"key": []}]

    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield value, key
            yield from places(value[key])

    for example in every_example():
        for _ in range(5):
            objects = json.loads(json.dumps(listed(example)))
            holder, key = chance.choice(list(places(objects)))
            holder[key] = chance.choice(odd)
            text = json.dumps(objects, indent=1)
            assert all(1 <= each.line <= text.count("\n") + 1 for each in findings(text))


@pytest.mark.parametrize("target", ["gke", "karpenter"])
@pytest.mark.parametrize("name", FILES)
def test_nothing_rendered_gives_an_error_and_a_starter_gives_no_warning(name, target):
    refused = ("error", "warning") if name == target else ("error",)
    for router in ("rayservice", "deployment"):
        objects = rendered(name, target, router=router).objects
        for part in (None, "nodes", "servers", "router"):
            chosen = [one for one in objects if part in (None, one["metadata"]["labels"].get("fallback-ladder/part"))]
            text = to_yaml(chosen) if name == target and not part else json.dumps(chosen)
            assert chosen and [each for each in findings(text) if each.severity in refused] == []


def test_the_manual_names_every_rule():
    assert re.findall(r"^- ([A-Z]\d\d): ", (ROOT / "docs/lint.md").read_text(), re.MULTILINE) == list(RULES)


def test_the_command_describes_every_rule():
    result = CliRunner().invoke(app, ["lint", "--rules"])
    assert result.exit_code == 0
    for rule in RULES.values():
        assert f"{rule.id} ({rule.severity}): {rule.catches}\n  why: {rule.why}\n" in result.output


def test_asking_for_the_rules_never_passes_for_a_check():
    assert CliRunner().invoke(app, ["lint", "--rules", "manifests/"]).exit_code == 2
