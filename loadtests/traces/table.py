"""A CSV file as spreadsheets save it, read a row at a time: any usual encoding and delimiter, titles and gaps."""

import codecs
import csv
import gzip
import io
import re
import shutil
import tempfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO

from fallback_ladder.rungs.config import ConfigError, Problem

_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 50
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_PARQUET = b"PAR1"
_MARKS = ((codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"))
# A spreadsheet's errors, such as #N/A and #REF!, are not comments.
_SUMMARY = re.compile(r"(?i)#(?!N/A$|[A-Z/0]+[!?]$|#{4,}$)|```|(grand |sub)?totals?\b|sum\b|average\b|mean\b")
_WORDS = re.compile(r"$|[^\d]*[^\W\d]")
_UNIT = re.compile(r"(?i)|-+|[(\[]\D*[)\]]|m?s|min|h|seconds|utc|tokens|count")

Row = tuple[int, list[str]]
"""A line number and its cells."""


def mistake_in(file: str, line: int | None, message: str, fix: str) -> ConfigError:
    return ConfigError([Problem(file, line, (), message, fix)])


def plain(heading: str) -> str:
    """`Prompt tokens`, `prompt_tokens` and `PromptTokens` are one name."""
    return re.sub(r"[\W_]", "", heading).lower()


@contextmanager
def opened(path: Path) -> Iterator[IO[str]]:
    """The file's text, unzipped and decoded. It can be rewound even if the file is a pipe."""
    with tempfile.TemporaryFile() as copy:
        try:
            with path.open("rb") as file:
                shutil.copyfileobj(gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file, copy)
        except (OSError, EOFError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or error
            raise mistake_in(str(path), None, f"cannot be read: {cause}", "check the path") from None
        copy.seek(0)
        start = copy.read(4)
        copy.seek(0)
        if start in _WORKBOOKS:
            raise mistake_in(str(path), None, "is a workbook or an archive", "save the sheet as CSV")
        if start == _PARQUET:
            raise mistake_in(str(path), None, "is a Parquet file", "export it as CSV or JSON Lines")
        # Every cell that matters is ASCII, so a legacy code page can only spoil text that is ignored.
        yield io.TextIOWrapper(copy, _encoding(start), errors="replace")


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    if 0 in start[:2]:
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return "utf-8-sig"


class Table(ABC):
    name: str
    headings: list[str]
    header_line: int
    delimiter: str
    decimal_points = ".,"

    @abstractmethod
    def rows(self) -> Iterator[Row]: ...

    def mistake(self, line: int | None, message: str, fix: str) -> ConfigError:
        return mistake_in(self.name, line, message, fix)

    def column(self, names: re.Pattern[str], fix: str = "rename or delete one") -> int | None:
        """`fix` is the advice for two columns that both fit."""
        found = [index for index, heading in enumerate(self.headings) if names.fullmatch(plain(heading))]
        if len(found) > 1:
            first, second = (self.headings[index] for index in found[:2])
            raise self.mistake(self.header_line, f"`{first}` and `{second}` mean the same", fix)
        return found[0] if found else None


class Csv(Table):
    def __init__(self, name: str, text: IO[str], is_header: Callable[[Sequence[str]], bool], wanted: str) -> None:
        """Where no row `is_header`, the widest row of words stands in, so that the caller can say what it lacks.

        `wanted` says what header to write, should there be no such row either.
        """
        self.name, self._text, self.headings = name, text, []
        text.seek(0)
        for number, line in enumerate(islice(text, _LINES_ABOVE_HEADER), 1):
            for delimiter in _DELIMITERS:
                headings = _cells(next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), []))
                is_known = is_header(headings)
                if is_known or (len(headings) > max(len(self.headings), 1) and all(map(_WORDS.match, headings))):
                    self.headings, self.delimiter, self.header_line = headings, delimiter, number
                if is_known:
                    return
        if not self.headings:
            raise mistake_in(name, None, "has no header row that names its columns", f"begin it with {wanted}")

    def rows(self) -> Iterator[Row]:
        """Without blank rows, comments, totals, a row of units and repeats of the header."""
        self._text.seek(0)
        reader = csv.reader(islice(self._text, self.header_line, None), delimiter=self.delimiter, skipinitialspace=True)
        width = len(self.headings)
        try:
            for raw in reader:
                cells, line = _cells(raw), self.header_line + reader.line_num
                if not cells or cells == self.headings or _SUMMARY.match(next(filter(None, cells))):
                    continue
                if reader.line_num == 1 and all(map(_UNIT.fullmatch, cells)):
                    self._check_units(line, cells)
                    continue
                if len(cells) > width:
                    fix = f"put quotes around a value that holds `{self.delimiter}`, or name every column"
                    raise self.mistake(line, f"has {len(cells)} values under {width} headings", fix)
                yield line, cells + [""] * (width - len(cells))
        except csv.Error as error:
            raise self.mistake(self.header_line + reader.line_num, f"is not CSV: {error}", "check its quotes") from None

    def _check_units(self, line: int, cells: list[str]) -> None:
        for unit in cells:
            if re.fullmatch(r"[mun]s|(milli|micro|nano)seconds|min|minutes|h|hours|days", plain(unit)):
                raise self.mistake(
                    line, f"`{unit}` is a unit", "put it in the heading, as in `time_ms`, and delete this row"
                )


def listed(headings: Sequence[str]) -> str:
    return ", ".join(f"`{heading[:40]}`" for heading in headings[:20]) + " and more" * (len(headings) > 20)


def has_column(headings: Sequence[str], names: re.Pattern[str]) -> bool:
    return any(names.fullmatch(plain(heading)) for heading in headings)


def _cells(raw: list[str]) -> list[str]:
    cells = [cell.strip().strip("\ufeff\u200b\x1a") for cell in raw]
    # A spreadsheet keeps a value as text with ="..." or a leading apostrophe.
    cells = [cell[2:-1] if cell.startswith('="') else cell.removeprefix("'") for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells
