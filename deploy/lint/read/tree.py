"""Parse YAML and JSON as kubectl does, into plain values that keep their lines."""

import json
import re
from typing import Any

import yaml

from fallback_ladder.deploy.lint.field import Field
from fallback_ladder.deploy.lint.read.scalars import resolve
from fallback_ladder.rungs.config.yaml_tree import Dialect, LinedDict, LinedList, TreeBuilder, parse_yaml

MAX_DEPTH = 100
MAX_ALIASED_VALUES = 1_000_000

_TYPED_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool", "null")}
_JSON_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|[{}\[\]\n]|[^\s{}\[\],:"]+')
_SPACE = re.compile(r"\s*")


def _scalar(event: yaml.ScalarEvent) -> Any:
    is_plain = not event.style and event.tag is None
    return resolve(event.value) if is_plain or event.tag in _TYPED_TAGS else event.value


_KUBECTL = Dialect(
    loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader),
    key=lambda event: event.value,
    scalar=_scalar,
    merges_replace=True,
    max_depth=MAX_DEPTH,
    max_aliased_values=MAX_ALIASED_VALUES,
)


def parse(text: str, first_line: int) -> list[Field]:
    """The root of each value in one document. Only JSON, as `jq` prints it, has more than one. Raises Unreadable."""
    if not _is_json(text):
        return [Field(*root) for root in parse_yaml(text, _KUBECTL, first_line)]
    _feed_json(builder := TreeBuilder(_KUBECTL), text, first_line)
    return [Field(*root) for root in builder.roots]


def _is_json(text: str) -> bool:
    if not text.lstrip().startswith(("{", "[")):
        return False
    decoder, position = json.JSONDecoder(parse_int=str), 0
    try:
        while (space := _SPACE.match(text, position)) and space.end() < len(text):
            _, position = decoder.raw_decode(text, space.end())
    except (ValueError, RecursionError):
        return False
    return True


def _feed_json(builder: TreeBuilder, text: str, line: int) -> None:
    """YAML parsers refuse some valid JSON: surrogate pairs, several values in a row, tabs in places."""
    for match in _JSON_TOKEN.finditer(text):
        token = match[0]
        if token == "\n":
            line += 1
        elif token[0] == '"':
            builder.scalar(json.loads(token) if "\\" in token else token[1:-1], line)
        elif token in "{[":
            builder.start(LinedDict() if token == "{" else LinedList(), line)
        elif token in "}]":
            builder.end()
        else:
            builder.scalar(resolve(token), line)
