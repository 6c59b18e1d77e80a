"""Read YAML as people save it, keeping the line of every field.

Scalars stay text and the schema gives them their types, so `name: no` and `key: 0123` mean what they say.
"""

import codecs
import errno
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from fallback_ladder.rungs.config.problems import ConfigError, FieldPath, Problem

MAX_FILE_BYTES = 1024 * 1024
MAX_DEPTH = 32
MAX_VALUES = 100_000  # counted after aliases are expanded

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_STANDARD_TAGS = {"str", "int", "float", "bool", "null", "timestamp", "map", "seq", "merge", "value"}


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
        roots = [root for root in yaml.compose_all(text, yaml.SafeLoader) if not root.tag.endswith(":null")]
    except yaml.MarkedYAMLError as error:
        raise ConfigError([_syntax_problem(error, text, name)]) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError([Problem(name, line, (), "holds a control character", "delete it")]) from None
    except RecursionError:
        raise ConfigError([Problem(name, 1, (), f"is nested more than {MAX_DEPTH} deep")]) from None
    except (ValueError, OverflowError):
        raise ConfigError([Problem(name, 1, (), "holds an escape that is no character", "check each \\U")]) from None
    if roots[1:]:
        line = roots[1].start_mark.line + 1
        raise ConfigError([Problem(name, line, (), "starts a second document", "join the two, or delete one")])
    builder = _Builder(Document(name))
    builder.document.data = builder.build(roots[0], ()) if roots else None
    if builder.problems:
        raise ConfigError(builder.problems)
    return builder.document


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
    cause = re.sub(r"(alias|tag handle) '.*", r"\1", error.problem or "")  # a key may start with * or !
    return Problem(name, index + 1, (), f"is not valid YAML: {cause}", fix)


def _run_on_name(key: yaml.ScalarNode) -> str | None:
    """YAML reads `{name:value}` as one name with no value."""
    after = (key.end_mark.buffer or "")[key.end_mark.pointer : key.end_mark.pointer + 80].lstrip()
    match = re.match(r"([\w-]+)[:= ]", key.value)
    return match[1] if match and after.startswith((",", "}")) else None


class _Builder:
    def __init__(self, document: Document) -> None:
        self.document = document
        self.problems: list[Problem] = []
        self._values = 0

    def build(self, node: yaml.Node, path: FieldPath) -> Any:
        self.document.lines.setdefault(path, node.start_mark.line + 1)
        self._count(node, len(path))
        if node.tag.removeprefix("tag:yaml.org,2002:") not in _STANDARD_TAGS:
            self._report(node, path, "YAML tags are not supported", "put quotes around a value that starts with !")
        if isinstance(node, yaml.MappingNode):
            values = {}
            for name, (key, value) in self._fields(node, path, len(path)).items():
                self.document.lines[(*path, name)] = key.start_mark.line + 1
                values[name] = self.build(value, (*path, name))
            return values
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, (*path, index)) for index, item in enumerate(node.value)]
        if re.search("[\ud800-\udfff]", node.value):
            return node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # as JSON writes emoji
        if getattr(node, "style", None):
            return node.value
        if node.value.startswith(("\u201c", "\u2018")) and node.value.endswith(("\u201d", "\u2019")):
            self._report(node, path, "is in curly quotes, which YAML keeps as text", 'use straight quotes: "')
        return None if node.tag.endswith(":null") else Bare(node.value)

    def _fields(self, node: yaml.Node, path: FieldPath, depth: int) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        self._count(node, depth)
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                self._report(key, path, "a field's name must be plain text", "put quotes around it")
            elif key.tag.endswith(":merge"):
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if isinstance(source, yaml.MappingNode):
                        merged = self._fields(source, path, depth + 1) | merged
                    else:
                        self._report(source, path, "`<<` merges only mappings", "point it at a mapping's anchor")
            elif run_on := _run_on_name(key):
                fix = f"write `{run_on}: ` with a colon and a space"  # what follows may be a secret
                self._report(key, (*path, run_on), "runs into its value", fix)
            elif key.value in own:
                first = own[key.value][0].start_mark.line + 1
                self._report(key, (*path, key.value), f"duplicate field, first set on line {first}", "keep one of them")
            else:
                own[key.value] = (key, value)
        return merged | own

    def _count(self, node: yaml.Node, depth: int) -> None:
        self._values += 1
        if depth > MAX_DEPTH or self._values > MAX_VALUES:
            message = f"is nested more than {MAX_DEPTH} deep or expands to more than {MAX_VALUES:,} values"
            self._report(node, (), message, "look for an alias that repeats or contains itself")
            raise ConfigError(self.problems)

    def _report(self, node: yaml.Node, path: FieldPath, message: str, fix: str) -> None:
        self.problems.append(Problem(self.document.name, node.start_mark.line + 1, path, message, fix))
