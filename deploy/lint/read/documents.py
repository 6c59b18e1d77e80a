"""Split a file into documents, and documents into Kubernetes objects."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from fallback_ladder.deploy.lint.field import Field
from fallback_ladder.deploy.lint.finding import Finding
from fallback_ladder.deploy.lint.manifest import Manifest
from fallback_ladder.deploy.lint.read.silence import Comment, Silences, find_comments
from fallback_ladder.deploy.lint.read.tree import parse
from fallback_ladder.rungs.config.yaml_tree import Unreadable

_START = re.compile(r"^---(?=\s|$)", re.MULTILINE)
_NOT_CONTENT = re.compile(r"^(?:\ufeff|%(?:YAML|TAG) .*|\.\.\.[ \t]*$|[ \t]+$)", re.MULTILINE)
_CONTENT = re.compile(r"^[ \t]*[^#\s]", re.MULTILINE)
_UNCHECKED = "Nothing in this document was checked, and kubectl refuses it too."


@dataclass
class Contents:
    manifests: list[Manifest] = field(default_factory=list)
    unreadable: list[Finding] = field(default_factory=list)
    comments: list[Comment] = field(default_factory=list)
    is_ladder_file: bool = False


def read_contents(text: str, file: str) -> Contents:
    """Each document is parsed alone, so a broken one hides no other."""
    contents = Contents()
    header: list[Comment] = []
    for index, (first_line, document) in enumerate(_documents(_NOT_CONTENT.sub("", text))):
        comments = list(find_comments(document, first_line))
        contents.comments += comments
        if not _CONTENT.search(document):
            header += comments if index == 0 else []
            continue
        try:
            roots = parse(document, first_line)
        except Unreadable as error:
            contents.unreadable.append(_explain(error, file, document, first_line))
            continue
        silences = Silences.from_comments(header + comments)
        for root in roots:
            contents.manifests += [Manifest(file, each, silences) for each in _objects(root)]
            contents.is_ladder_file |= bool(root["ladders"])
    return contents


def _documents(text: str) -> Iterator[tuple[int, str]]:
    line = 1
    for document in _START.split(text):
        yield line, document
        line += document.count("\n")


def _objects(node: Field) -> Iterator[Field]:
    kind = node["kind"].text
    if isinstance(node.value, list):
        for item in node:
            yield from _objects(item)
    elif kind.endswith("List") and "items" in node.value:
        for item in node["items"]:
            if kind != "List" and isinstance(item.value, dict):
                _inherit_type(item, node)
            yield from _objects(item)
    elif kind or node["apiVersion"]:
        yield Field(node.value, node.line)


def _inherit_type(item: Field, listing: Field) -> None:
    """The API's own lists, such as a PodList, state the type once for all items."""
    for key, value in (("apiVersion", listing["apiVersion"].text), ("kind", listing["kind"].text[: -len("List")])):
        item.value.setdefault(key, value)
        item.value.lines.setdefault(key, item.line)


def _explain(error: Unreadable, file: str, document: str, first_line: int) -> Finding:
    lines = document.split("\n")
    index = error.line - first_line
    nearby = "\n".join(lines[max(index - 1, 0) : index + 1])
    if "{{" in nearby:
        fix = "lint the rendered output, as in `helm template CHART | ladder lint -`"
        return Finding("G02", "error", file, error.line, "is a template that has not been rendered", _UNCHECKED, fix)
    fix = "check the indentation, brackets and quotes here and on the lines above"
    if "\t" in nearby:
        fix = "indent with spaces, not tabs"
    elif "\xa0" in nearby:
        fix = "replace the no-break spaces with plain ones"
    return unreadable(file, error.line, f"is not valid YAML or JSON: {error.reason}", fix)


def unreadable(file: str, line: int, message: str, fix: str) -> Finding:
    return Finding("G01", "error", file, line, message, _UNCHECKED, fix)
