"""The JSON Schema and the reference page say what the reader does. `UPDATE=1 uv run pytest` rewrites them."""

import json
import os
import re

import pytest
import yaml
from jsonschema import Draft202012Validator

from fallback_ladder.rungs.config.json_schema import json_schema
from support.tools import ROOT

from .files import VERSION_1, ladder, read, refusal
from .reference import listed, sections, with_lists

SCHEMA, PAGE = ROOT / "docs" / "ladder.schema.json", ROOT / "docs" / "ladder-file.md"
STALE = "is out of date; run: UPDATE=1 uv run pytest tests/config/test_reference.py"


@pytest.fixture(scope="module")
def editor():
    schema = json.loads(json_schema())
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


def test_the_committed_schema_and_lists_are_current():
    for path, text in {SCHEMA: f"{json_schema()}\n", PAGE: with_lists(PAGE.read_text())}.items():
        if os.environ.get("UPDATE"):
            path.write_text(text)
        assert path.read_text() == text, f"{path.name} {STALE}"


def test_every_section_is_listed():
    assert set(sections()) <= listed(PAGE.read_text())


def test_the_pages_whole_examples_are_valid(editor):
    examples = re.findall(r"```yaml\n(version: 1\n.*?)```", PAGE.read_text(), re.DOTALL)
    assert examples
    for example in examples:
        read(example, secrets=False)
        editor.validate(yaml.safe_load(example))


@pytest.mark.parametrize(
    "text",
    [
        *(path.read_text() for path in [VERSION_1, *ROOT.glob("rungs/config/*.yaml"), *ROOT.glob("deploy/starters/*")]),
        ladder("{name: 4090, url: gpu, supports: json, max_concurrency: '${N:-4}', enabled: '${ON:-true}'}", policy=""),
        ladder("{name: a, nodes: {accelerator: nvidia-l4, replicas: 2, sources: spot, zones: us-east1-b}}"),
        ladder(top="keys: [{name: a, key: j, ladders: [chat]}, {name: b, key: k, ladders: {chat: }}]"),
    ],
    ids=lambda text: "",
)
def test_an_editor_accepts_what_the_reader_does(editor, text):
    read(text, secrets=False)
    editor.validate(yaml.safe_load(text))


@pytest.mark.parametrize(
    "text",
    [
        ladder("{name: a, url: a, max_concurency: 4}"),
        ladder("{name: a, url: a, max_concurrency: 0}"),
        ladder("{name: a, url: a, engine: vlm}"),
        ladder("{name: a, url: a, overflow_after_seconds: soon}"),
        ladder("{name: a, text: Sorry}"),
        ladder("{name: a, kind: static}"),
        ladder(policy="{probe_interval_seconds: 1s}"),
        ladder(policy="{probe_interval_seconds: 0}"),
        ladder().replace("version: 1", "version: 2"),
    ],
    ids=lambda text: "",
)
def test_an_editor_marks_what_the_reader_refuses(editor, text):
    refusal(text)
    assert not editor.is_valid(yaml.safe_load(text))
