"""A small vocabulary for saying what a field may hold."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches

from fallback_ladder.deploy.lint.field import Field
from fallback_ladder.deploy.lint.finding import Fault
from fallback_ladder.rungs.config.yaml_tree import LinedDict

Constraint = Callable[[Field], Iterable[Fault]]

_TYPE_NAMES = {dict: "a mapping", list: "a list", str: "text", bool: "a boolean", int: "a number", float: "a fraction"}


class Shape:
    """Takes any value: a field whose inside is left to the cluster."""

    def faults(self, field: Field) -> Iterator[Fault]:
        yield from ()


class Flag(Shape):
    def faults(self, field: Field) -> Iterator[Fault]:
        if not isinstance(field.value, bool):
            yield _wrong_type(field, "a boolean", "write true or false, without quotes")


@dataclass(frozen=True)
class Whole(Shape):
    least: int | None = None
    most: int | None = None

    def faults(self, field: Field) -> Iterator[Fault]:
        if field.integer is None:
            yield _wrong_type(field, "a whole number", "write digits only, without quotes or a unit")
        elif self.least is not None and field.integer < self.least:
            yield Fault(field, f"is {field.integer}, below the least allowed", f"use {self.least} or more")
        elif self.most is not None and field.integer > self.most:
            yield Fault(field, f"is {field.integer}, above the most allowed", f"use {self.most} or less")


@dataclass(frozen=True)
class Text(Shape):
    pattern: str = ""
    form: str = ""  # the pattern in words
    longest: int | None = None

    def faults(self, field: Field) -> Iterator[Fault]:
        if not isinstance(field.value, str):
            yield _wrong_type(field, "text", "write one value, in quotes")
        elif self.longest is not None and len(field.text) > self.longest:
            yield Fault(field, f"is {len(field.text)} characters long", f"shorten it to {self.longest}")
        elif self.pattern and not re.fullmatch(self.pattern, field.text, re.ASCII):
            yield Fault(field, f"`{field.text}` is not allowed", f"write {self.form}")


class Quantity(Shape):
    def faults(self, field: Field) -> Iterator[Fault]:
        number = r"[-+]?(\d+(\.\d*)?|\.\d+)"
        if field.integer is None and not re.fullmatch(rf"{number}([KMGTPE]i|[numkMGTPE]|[eE]{number})?", field.text):
            yield Fault(field, "is not a quantity", 'write a whole number, or text such as "0.5" or 64Gi')


class OneOf(Shape):
    def __init__(self, *choices: str) -> None:
        self.choices = choices

    def faults(self, field: Field) -> Iterator[Fault]:
        if not isinstance(field.value, str):
            yield _wrong_type(field, "text", f"use one of: {', '.join(self.choices)}")
        elif field.text not in self.choices:
            yield Fault(field, f"`{field.text}` is not allowed", nearest(field.text, self.choices))


@dataclass(frozen=True)
class ListOf(Shape):
    item: Shape
    fewest: int = 0
    most: int | None = None

    def faults(self, field: Field) -> Iterator[Fault]:
        if not isinstance(field.value, list):
            yield _wrong_type(field, "a list", "start each item with `- `, or write [a, b]")
            return
        if len(field.value) < self.fewest:
            yield Fault(field, "is empty", "add an item")
        if self.most is not None and len(field.value) > self.most:
            yield Fault(field, f"has {len(field.value)} items", f"keep at most {self.most}")
        for item in field:
            yield from self.item.faults(item)


@dataclass(frozen=True)
class MapOf(Shape):
    """Keys of the user's choice, such as labels."""

    item: Shape

    def faults(self, field: Field) -> Iterator[Fault]:
        if not isinstance(field.value, dict):
            yield _wrong_type(field, "a mapping", "write `key: value` lines, indented below it")
        yield from _repeats(field)
        for entry in filter(None, field.entries().values()):
            yield from self.item.faults(entry)


class Record(Shape):
    """Fixed keys. `constraints` relate several fields, as a CRD's CEL rules do."""

    def __init__(self, *constraints: Constraint, needs: str = "", opaque: str = "", **fields: Shape) -> None:
        self.constraints = constraints
        self.needs = needs.split()
        self.fields: Mapping[str, Shape] = fields | dict.fromkeys(opaque.split(), Shape())

    def faults(self, field: Field) -> Iterator[Fault]:
        if not isinstance(field.value, dict):
            yield _wrong_type(field, "a mapping", "write `key: value` lines, indented below it")
            return
        yield from _repeats(field)
        misspelt: set[str | None] = set()
        for key, entry in field.entries().items():
            if key not in self.fields:
                misspelt.add(close := _closest(key, self.fields))
                other = "remove it or check its indentation; if your cluster's CRD is newer and has it, ignore G01 here"
                yield Fault(entry, "is not a known field", f"did you mean `{close}`?" if close else other)
            elif entry:
                yield from self.fields[key].faults(entry)
        for key in self.needs:
            if not field[key] and key not in misspelt:
                yield Fault(field[key], "is missing", f"add `{key}`")
        for constraint in self.constraints:
            yield from constraint(field)


def excludes(key: str, *others: str) -> Constraint:
    def constraint(field: Field) -> Iterator[Fault]:
        for other in others:
            if field[key] and field[other]:
                yield Fault(field[other], f"cannot be set together with `{key}`", "keep one of them")

    return constraint


def needs_one_of(*keys: str) -> Constraint:
    def constraint(field: Field) -> Iterator[Fault]:
        if not any(field[key] for key in keys):
            yield Fault(field, f"sets none of: {', '.join(keys)}", "add one of them")

    return constraint


def nearest(wrong: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    close = _closest(wrong, choices)
    return f"did you mean `{close}`?" if close else f"use one of: {', '.join(choices[:20])}"


def _closest(wrong: str, choices: Iterable[str]) -> str | None:
    by_lower_case = {choice.lower(): choice for choice in choices}
    return next(
        (by_lower_case[close] for close in get_close_matches(wrong[:100].lower(), by_lower_case, 1, 0.75)), None
    )


def _wrong_type(field: Field, wanted: str, fix: str) -> Fault:
    return Fault(field, f"must be {wanted}, but is {_TYPE_NAMES.get(type(field.value), 'empty')}", fix)


def _repeats(field: Field) -> Iterator[Fault]:
    for key, _ in field.value.repeated if isinstance(field.value, LinedDict) else ():
        why = "kubectl keeps the last value and drops the other without a word."
        yield Fault(field[key], "is set twice", "keep one; a missing `---` or `- ` is the usual cause", "warning", why)


FLAG, TEXT = Flag(), Text()
TEXTS, TEXT_MAP = ListOf(TEXT), MapOf(TEXT)
