"""A place in a manifest. Reading through one never fails, whatever the manifest holds, so rules need no guards."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fallback_ladder.rungs.config.yaml_tree import LinedDict, LinedList


@dataclass(slots=True, eq=False)
class Field:
    """A value and where it stands. An absent field has the value None and the line of its nearest parent."""

    value: Any
    line: int
    key: str | int = ""
    parent: "Field | None" = None

    def __getitem__(self, key: str) -> "Field":
        if not isinstance(self.value, dict) or key not in self.value:
            return Field(None, self.line, key, self)
        line = self.value.lines[key] if isinstance(self.value, LinedDict) else self.line
        return Field(self.value[key], line, key, self)

    def __bool__(self) -> bool:
        """Whether the field is set. As in Kubernetes, null means that it is not."""
        return self.value is not None

    def __iter__(self) -> Iterator["Field"]:
        """The items of a list."""
        if isinstance(self.value, list):
            for index, item in enumerate(self.value):
                line = self.value.lines[index] if isinstance(self.value, LinedList) else self.line
                yield Field(item, line, index, self)

    def at(self, path: str) -> "Field":
        field = self
        for key in path.split("."):
            field = field[key]
        return field

    def entries(self) -> dict[str, "Field"]:
        return {key: self[key] for key in self.value} if isinstance(self.value, dict) else {}

    def walk(self, skipping: frozenset[str] = frozenset()) -> Iterator["Field"]:
        """This field and all below it, but for the keys in `skipping`."""
        yield self
        for child in self.entries().values() or self:
            if child.key not in skipping:
                yield from child.walk(skipping)

    def ancestry(self) -> list["Field"]:
        """From the object's root down to this field."""
        return [*self.parent.ancestry(), self] if self.parent is not None else [self]

    @property
    def path(self) -> str:
        keys = [field.key for field in self.ancestry()[1:]]
        return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).removeprefix(".")

    @property
    def text(self) -> str:
        return self.value if isinstance(self.value, str) else ""

    @property
    def texts(self) -> list[str]:
        return [item.text for item in self if item.text]

    @property
    def integer(self) -> int | None:
        return self.value if type(self.value) is int else None

    @property
    def count(self) -> int | None:
        """A whole number, in a field where Kubernetes also takes it in quotes."""
        return int(self.text) if self.text.isdecimal() and len(self.text) < 19 else self.integer

    @property
    def is_true(self) -> bool:
        return self.value is True
