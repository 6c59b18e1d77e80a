"""Read a client's JSON, so that a value of the wrong type is refused with its path."""

from typing import Any, TypeVar

from fallback_ladder.router.http.errors import ApiError, invalid, quoted
from fallback_ladder.rungs.codec import count

T = TypeVar("T")
_TYPE_NAMES = {str: "text", bool: "true or false", int: "a whole number", list: "a list", dict: "an object"}


class Fields:
    """One JSON object. A null field counts as absent."""

    def __init__(self, raw: Any, path: str = "") -> None:
        if not isinstance(raw, dict):
            raise invalid(f"`{path}` must be an object.", path)
        self.raw: dict[str, Any] = raw
        self.path = path

    @property
    def tag(self) -> str | None:
        return self.get("type", str)

    def get(self, name: str, kind: type[T]) -> T | None:
        return None if self.raw.get(name) is None else self.need(name, kind)

    def need(self, name: str, kind: type[T]) -> T:
        if not isinstance(value := self.raw.get(name), kind):
            raise self.refusal(name, f"must be {_TYPE_NAMES[kind]}.")
        return value

    def limit(self, name: str) -> int | None:
        if (value := self.raw.get(name)) is not None and not count(value):
            raise self.refusal(name, "must be a whole number, 1 or more.")
        return count(value)

    def child(self, name: str) -> "Fields":
        return Fields(self.get(name, dict) or {}, self._path_to(name))

    def each(self, name: str) -> list["Fields"]:
        path = self._path_to(name)
        return [Fields(item, f"{path}[{index}]") for index, item in enumerate(self.get(name, list) or [])]

    def parts(self, name: str) -> list["Fields"]:
        """Content, where plain text is short for one part of type `text`."""
        if isinstance(text := self.raw.get(name), str):
            return [Fields({"type": "text", "text": text}, self._path_to(name))]
        if text is not None and not isinstance(text, list):
            raise self.refusal(name, "must be text or a list.")
        return self.each(name)

    def refusal(self, name: str, complaint: str) -> ApiError:
        return invalid(f"`{self._path_to(name)}` {complaint}", self._path_to(name))

    def unserved(self, name: str, served: str) -> ApiError:
        """The field holds a choice that has no counterpart in chat."""
        return self.refusal(name, f"is {quoted(self.need(name, str))}, which this router does not serve. Use {served}.")

    def _path_to(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name
