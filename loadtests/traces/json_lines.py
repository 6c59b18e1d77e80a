"""A JSON Lines file read as a table: each line is a row, and the first line's fields are the headings."""

from collections.abc import Iterator
from typing import IO, Any

from fallback_ladder.loadtests.traces.table import Row, Table
from fallback_ladder.rungs import codec

_COMMENTS = ("#", "//", "```")
_FIX = "write one JSON object on each line, as `jq -c` does"


def is_json(text: IO[str]) -> bool:
    text.seek(0)
    start = "".join(line for line in text.read(10_000).splitlines() if not line.lstrip().startswith(_COMMENTS))
    return start.lstrip().removeprefix("[").lstrip().startswith("{")


class JsonLines(Table):
    delimiter, decimal_points = ",", "."

    def __init__(self, name: str, text: IO[str]) -> None:
        self.name, self._text = name, text
        self.header_line, first = next(self._objects())
        self.headings = list(first)

    def rows(self) -> Iterator[Row]:
        for line, fields in self._objects():
            yield line, [_cell(fields.get(heading)) for heading in self.headings]

    def _objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        self._text.seek(0)
        for line, written in enumerate(self._text, 1):
            if not (written := written.strip().strip("\ufeff\x1a")) or written.startswith(_COMMENTS):
                continue
            try:
                fields = codec.loads(written.encode())
            except ValueError:
                fields = None
            if not isinstance(fields, dict):
                raise self.mistake(line, "is not a whole JSON object", _FIX)
            yield line, fields


def _cell(value: Any) -> str:
    return "" if value is None else str(value).strip()
