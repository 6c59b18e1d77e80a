"""Read YAML as people save it, keeping the line of every field.

Scalars stay text and the schema gives them their types, so `name: no` and `key: 0123` mean what they say.
"""

import codecs
import errno
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from fallback_ladder.rungs.config.problems import ConfigError, FieldPath, Problem
from fallback_ladder.rungs.config.yaml_tree import Dialect, LinedDict, LinedList, Unreadable, parse_yaml

MAX_FILE_BYTES = 1024 * 1024
MAX_DEPTH = 32
MAX_ALIASED_VALUES = 100_000

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_STANDARD_TYPES = ("str", "int", "float", "bool", "null", "timestamp", "map", "seq", "merge", "value")
_STANDARD_TAGS = {None, "!", *(f"tag:yaml.org,2002:{name}" for name in _STANDARD_TYPES)}
_NULLS = {"", "~", "null", "Null", "NULL"}
_NO_TAGS = "YAML tags are not supported"
_FIXES = {  # by words in the reader's reason
    _NO_TAGS: "put quotes around a value that starts with !",
    "no anchor": "define it above with &, or put quotes around a value that starts with *",
    "more than": "look for an alias that repeats or contains itself",
    "plain text": "put quotes around it",
    "merges only": "point it at a mapping's anchor",
    "control character": "delete it",
    "escape": "check each \\U",
}


class Bare(str):
    """A scalar that was written without quotes, and so may stand for a number or a boolean."""


@dataclass
class Document:
    name: str
    data: Any = None
    lines: dict[FieldPath, int] = field(default_factory=dict)

    def problem(self, path: FieldPath, message: str, fix: str = "") -> Problem:
        """A problem at `path`, or at the nearest enclosing field that the file has."""
        known = path
        while known and known not in self.lines:
            known = known[:-1]
        return Problem(self.name, self.lines.get(known, 1), path, message, fix)


def read_document(path: str | Path) -> Document:
    return parse_document(read_text(path), str(path))


def read_text(path: str | Path) -> str:
    """Raises ConfigError, or OSError if this process can open no more files, which is not this file's fault."""
    name = str(path)
    try:
        with open(path, "rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE):
            raise
        cause = getattr(error, "strerror", None) or error
        raise ConfigError([Problem(name, None, (), f"cannot be read: {cause}", "check the path")]) from None
    if len(raw) > MAX_FILE_BYTES:
        raise ConfigError([Problem(name, None, (), "is over the limit of 1 MiB", "check that this is the right file")])
    return decode(raw, name)


def decode(raw: bytes, name: str) -> str:
    encoding = next((encoding for mark, encoding in _MARKS if raw.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and 0 in raw[:2]:
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError([Problem(name, line, (), "is not UTF-8 or UTF-16 text", "save it as UTF-8")]) from None
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def parse_document(text: str, name: str) -> Document:
    text = re.sub(r"(?m)(?<![ \t])[ \t]*\t[ \t]*$", "", text)  # YAML refuses a tab that ends a line
    try:
        roots = [(value, line) for value, line in parse_yaml(text, _DIALECT) if value is not None]
    except Unreadable as error:
        problem = _syntax_problem(error.syntax, text, name) if error.syntax else _structure_problem(error, name)
        raise ConfigError([problem]) from None
    if roots[1:]:
        raise ConfigError([Problem(name, roots[1][1], (), "starts a second document", "join the two, or delete one")])
    document = Document(name)
    problems: list[Problem] = []
    for value, line in roots:
        document.data = _flatten(value, (), line, document, problems)
    if problems:
        raise ConfigError(problems)
    return document


def _flatten(value: Any, path: FieldPath, line: int, document: Document, problems: list[Problem]) -> Any:
    """A plain copy of `value`. Its lines go into the document, and its mistakes into `problems`."""
    document.lines[path] = line
    if isinstance(value, _Mistake):
        problems.append(document.problem(path, *value))
    if isinstance(value, LinedList):
        return [_flatten(item, (*path, at), value.lines[at], document, problems) for at, item in enumerate(value)]
    if not isinstance(value, LinedDict):
        return value
    copy = {str(key): _flatten(value[key], (*path, str(key)), value.lines[key], document, problems) for key in value}
    for key, first in value.repeated:
        problems.append(
            document.problem((*path, key), f"duplicate field, first set on line {first}", "keep one of them")
        )
    for key in value:
        if isinstance(key, _RunOnName):
            fix = f"write `{key} ` with a colon and a space"
            problems.append(Problem(document.name, value.lines[key], (*path, key[:-1]), "runs into its value", fix))
    return copy


def _structure_problem(error: Unreadable, name: str) -> Problem:
    message = re.sub(r"^it |\*\S+ ", "", error.reason)  # an alias's name may be a secret that starts with *
    return Problem(name, error.line, (), message, next((fix for word, fix in _FIXES.items() if word in message), ""))


def _syntax_problem(error: yaml.MarkedYAMLError, text: str, name: str) -> Problem:
    index = error.problem_mark.line if error.problem_mark else 0
    source = "".join(text.split("\n")[index : index + 1])
    fix = "check the indentation, brackets and quotes here and on the line above"
    if fence := re.search(r"(?m)^```", text):
        index, fix = text.count("\n", 0, fence.start()), "delete the ``` lines around it"
    elif "\t" in source:
        fix = "use spaces, not tabs"
    elif "\xa0" in source or re.search(r"(?m)^ *\xa0|[:-]\xa0", text):  # YAML may stumble only lines later
        fix = "replace the no-break spaces, here or above, with plain ones"
    elif re.search(r"""[^"']\$\{""", source):
        fix = 'put quotes around a variable, as in "${NAME}"'
    elif re.search(r"[\[ ,]\*", source):
        fix = 'put quotes around a star: "*"'
    elif error.context and error.context_mark and error.context_mark.line != index:
        fix = f"check the indentation, brackets and quotes from line {error.context_mark.line + 1} on"
    cause = re.sub(r"(tag handle) '.*", r"\1", error.problem or "")  # what it quotes may be a secret that starts with !
    return Problem(name, index + 1, (), f"is not valid YAML: {cause}", fix)


class _Mistake(NamedTuple):
    """Stands for a value until `_flatten` knows which field it is in."""

    message: str
    fix: str


class _RunOnName(str):
    """The `name:` of `{name:value}`, which YAML reads as one key. The rest is dropped, since it may be a secret."""


def _key(event: yaml.ScalarEvent) -> str:
    end: Any = event.end_mark
    match = re.match(r"([\w-]+)[:= ]", event.value)
    is_run_on = match and (end.buffer or "")[end.pointer : end.pointer + 80].lstrip().startswith((",", "}"))
    return _RunOnName(f"{match[1]}:") if match and is_run_on else event.value


def _scalar(event: yaml.ScalarEvent) -> Any:
    text = event.value
    if event.tag not in _STANDARD_TAGS:
        return _Mistake(_NO_TAGS, _FIXES[_NO_TAGS])
    if re.search("[\ud800-\udfff]", text):
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # as JSON writes emoji
    if event.style:
        return text
    if text.startswith(("\u201c", "\u2018")) and text.endswith(("\u201d", "\u2019")):
        return _Mistake("is in curly quotes, which YAML keeps as text", 'use straight quotes: "')
    is_null = text in _NULLS if event.tag in (None, "!") else event.tag.endswith(":null")
    return None if is_null else Bare(text)


def _check_collection(event: yaml.CollectionStartEvent) -> None:
    if event.tag not in _STANDARD_TAGS:
        start: Any = event.start_mark
        raise Unreadable(start.line + 1, _NO_TAGS)


# PyYAML's own parser is slower than its C one, but keeps the text around each position, which `_key` needs.
_DIALECT = Dialect(
    loader=yaml.SafeLoader,
    key=_key,
    scalar=_scalar,
    merges_replace=False,
    max_depth=MAX_DEPTH,
    max_aliased_values=MAX_ALIASED_VALUES,
    check_collection=_check_collection,
)
