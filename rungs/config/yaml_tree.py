"""The one YAML reader that keeps positions, for ladder files, scenarios and Kubernetes manifests.

The tree is built from a stream of events with no recursion, so deep nesting and aliases that multiply meet a limit.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import yaml

_MERGE = object()  # the key `<<`
_MERGE_TAG = "tag:yaml.org,2002:merge"


@dataclass(frozen=True)
class Dialect:
    """What differs between the programs that read YAML."""

    loader: Any
    key: Callable[[yaml.ScalarEvent], str]
    scalar: Callable[[yaml.ScalarEvent], Any]
    merges_replace: bool  # whether a `<<` replaces the keys written above it
    max_depth: int
    max_aliased_values: int
    check_collection: Callable[[yaml.CollectionStartEvent], None] = lambda event: None


class Unreadable(Exception):
    def __init__(self, line: int, reason: str, syntax: yaml.MarkedYAMLError | None = None) -> None:
        super().__init__(reason)
        self.line, self.reason, self.syntax = line, reason, syntax


class LinedDict(dict[str, Any]):
    """A mapping that knows the line of each key, and the keys that were written twice, with their first lines."""

    __slots__ = ("lines", "repeated")

    def __init__(self) -> None:
        self.lines: dict[str, int] = {}
        self.repeated: tuple[tuple[str, int], ...] = ()


class LinedList(list[Any]):
    __slots__ = ("lines",)

    def __init__(self) -> None:
        self.lines: list[int] = []


@dataclass(slots=True)
class _Open:
    """A mapping or list whose end has not been read yet."""

    value: LinedDict | LinedList
    line: int
    anchor: str | None
    values_before: int
    key: Any = None
    key_line: int = 0  # 0 while a mapping waits for its next key
    height: int = 1
    merged: frozenset[str] = frozenset()  # the keys whose values came from a `<<`


class TreeBuilder:
    """Takes a parser's events in order. `roots` gets the value and the line of each document."""

    def __init__(self, dialect: Dialect) -> None:
        self.roots: list[tuple[Any, int]] = []
        self._dialect = dialect
        self._open: list[_Open] = []
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        self._values = 0
        self._aliased = 0

    @property
    def wants_a_key(self) -> bool:
        return bool(self._open) and isinstance(self._open[-1].value, LinedDict) and not self._open[-1].key_line

    def start(self, value: LinedDict | LinedList, line: int, anchor: str | None = None) -> None:
        self._check_depth(1, line)
        self._open.append(_Open(value, line, anchor, self._values))

    def end(self) -> None:
        done = self._open.pop()
        if done.anchor:
            self._anchors[done.anchor] = (done.value, self._values - done.values_before + 1, done.height)
        self._place(done.value, done.line, done.height)

    def scalar(self, value: Any, line: int, anchor: str | None = None) -> None:
        if anchor:
            self._anchors[anchor] = (value, 1, 0)
        self._place(value, line, 0)

    def alias(self, anchor: str, line: int) -> None:
        if anchor not in self._anchors:
            if any(anchor == outer.anchor for outer in self._open):  # it contains itself, and so has no end
                self._check_depth(self._dialect.max_depth, line)
            raise Unreadable(line, f"the alias *{anchor} has no anchor before it")
        value, size, height = self._anchors[anchor]
        self._values += size - 1  # placing it counts one more
        self._aliased += size
        if self._aliased > self._dialect.max_aliased_values:
            raise Unreadable(line, f"aliases expand to more than {self._dialect.max_aliased_values:,} values")
        self._check_depth(height, line)
        self._place(value, line, height)

    def _check_depth(self, height: int, line: int) -> None:
        if len(self._open) + height > self._dialect.max_depth:
            raise Unreadable(line, f"values are nested more than {self._dialect.max_depth} deep")

    def _place(self, value: Any, line: int, height: int) -> None:
        if not self._open:
            self.roots.append((value, line))
            return
        top = self._open[-1]
        if height >= top.height:
            top.height = height + 1
        if isinstance(top.value, LinedList):
            self._values += 1
            top.value.append(value)
            top.value.lines.append(line)
        elif not top.key_line:
            if isinstance(value, dict | list):
                raise Unreadable(line, "a field's name must be plain text")
            top.key, top.key_line = value if value is _MERGE or isinstance(value, str) else str(value), line
        else:
            self._values += 1
            if top.key is _MERGE:
                _merge(top, top.value, value, self._dialect.merges_replace)
            else:
                _set(top, top.value, value)
            top.key_line = 0


def _set(top: _Open, mapping: LinedDict, value: Any) -> None:
    if top.key in top.merged:
        top.merged -= {top.key}
    elif top.key in mapping:
        mapping.repeated += ((top.key, mapping.lines[top.key]),)
    mapping[top.key] = value
    mapping.lines[top.key] = top.key_line


def _merge(top: _Open, mapping: LinedDict, sources: Any, replaces: bool) -> None:
    """Of several sources, the earlier one wins."""
    kept = {} if replaces else {key: (value, mapping.lines[key]) for key, value in mapping.items()}
    for key in kept:
        del mapping[key]  # and put back below, so that merged keys come first
    for source in reversed(sources) if isinstance(sources, list) else [sources]:
        if not isinstance(source, LinedDict):
            raise Unreadable(top.key_line, "`<<` merges only mappings")
        mapping.update(source)
        mapping.lines.update(source.lines)
        top.merged |= source.keys() - kept.keys()
    for key, (value, line) in kept.items():
        mapping[key], mapping.lines[key] = value, line


def parse_yaml(text: str, dialect: Dialect, first_line: int = 1) -> list[tuple[Any, int]]:
    """The value and the line of each document. Raises Unreadable."""
    builder = TreeBuilder(dialect)
    for event in _events(text, dialect.loader, first_line):
        line = first_line + event.start_mark.line
        if isinstance(event, yaml.ScalarEvent):
            if not builder.wants_a_key:
                value = dialect.scalar(event)
            elif event.tag == _MERGE_TAG or (event.value == "<<" and not (event.style or event.tag)):
                value = _MERGE
            else:
                value = dialect.key(event)
            builder.scalar(value, line, event.anchor)
        elif isinstance(event, yaml.CollectionStartEvent):
            dialect.check_collection(event)
            builder.start(LinedDict() if isinstance(event, yaml.MappingStartEvent) else LinedList(), line, event.anchor)
        elif isinstance(event, yaml.CollectionEndEvent):
            builder.end()
        elif isinstance(event, yaml.AliasEvent):
            builder.alias(event.anchor or "", line)
    return builder.roots


def _events(text: str, loader: Any, first_line: int) -> Iterator[Any]:
    try:
        yield from yaml.parse(text, loader)
    except yaml.MarkedYAMLError as error:
        line = min(error.problem_mark.line if error.problem_mark else 0, text.rstrip().count("\n"))
        raise Unreadable(first_line + line, " ".join(filter(None, (error.problem, error.context))), error) from None
    except yaml.YAMLError:
        control = re.search("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ufffe\uffff]", text)
        line = text.count("\n", 0, control.start() if control else 0)
        raise Unreadable(first_line + line, "it holds a control character") from None
    except (ValueError, OverflowError):
        raise Unreadable(first_line, "it holds an escape that is no character") from None
