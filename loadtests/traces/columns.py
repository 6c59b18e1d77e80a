"""Numbers and times whose spelling depends on where the file was saved.

`1.250` and `01/02/2024` each have two readings. A column keeps those that fit every one of its cells, and if two
are left that disagree, it asks rather than guesses.
"""

import math
import re
import warnings
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from functools import partial

from dateutil import parser

from fallback_ladder.loadtests.traces.table import Row, Table, plain

Reading = Callable[[str], float]
"""Raises ValueError."""

TIME = re.compile(
    r"((arrival|request|start|event)?(timestamp|datetime|time|date)|arrival|arrivedat|created(at)?|at|t|ts|offset|elapsed)"
    r"(utc|s|sec|[mun]s|min|h)?|(time|timestamp|offset|elapsed)?((milli|micro|nano)?seconds|minutes|hours|days)"
)
UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
# As a heading states them, at its end.
_STATED_UNITS = (
    (r"milliseconds|ms", 1e-3),
    (r"microseconds|us", 1e-6),
    (r"nanoseconds|ns", 1e-9),
    (r"minutes|min", 60.0),
    (r"hours|h", 3600.0),
    (r"days", 86400.0),
    (r"seconds|sec|s", 1.0),
)
_FROM_START = r"offset|elapsed"
_SPACES = re.compile("[ '\u00a0\u202f\u2009\u2019\ufffd]")
_NUMBERS = {
    point: re.compile(
        rf"\+?([1-9]\d{{0,2}}((\{group}\d\d)*|(\{group}\d{{3}})*)\{group}\d{{3}}|\d*)(\{point}\d*)?([eE][-+]?\d+)?"
    )
    for point, group in (".,", ",.")
}
_CLOCK = re.compile(r"(?i)(\d+):(\d\d)(?::(\d\d))?([.,]\d+)?\s*(?:([ap])\.?m\.?)?")
_FIRST_DATE = datetime(2000, 1, 1, tzinfo=UTC)
_SPREADSHEET_DAYS = (36_526, 73_050)  # the years 2000 to 2099, as a spreadsheet numbers them
_WORDS = dict.fromkeys(("up", "true", "yes", "available"), 1) | dict.fromkeys(("down", "false", "no", "unavailable"), 0)


def number(cell: str, point: str) -> float:
    if cell.isdecimal():
        return float(cell)
    cell = _SPACES.sub("", cell)
    if not _NUMBERS[point].fullmatch(cell):
        raise ValueError
    value = float(cell.replace("," if point == "." else ".", "").replace(point, "."))
    if not math.isfinite(value):
        raise ValueError
    return value


def _whole(cell: str, point: str, words: bool) -> float:
    value = _WORDS[cell.lower()] if words and cell.lower() in _WORDS else number(cell, point)
    if value % 1 or value > 1e9:
        raise ValueError
    return value


def _date(cell: str, day_first: bool) -> float:
    try:
        if cell.isdecimal():
            raise ValueError
        moment = datetime.fromisoformat(cell)
    except ValueError:
        moment = _local_date(cell, day_first)
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _local_date(cell: str, day_first: bool) -> datetime:
    if not re.search(r"\d[-/.]\d+[-/.]\d|[A-Za-z]{3}", cell):
        raise ValueError
    order = re.match(r"(\d\d?)([-/.])\d\d?\2\d", cell)
    with warnings.catch_warnings(action="ignore"):  # an unknown zone's name: only differences in time matter
        try:
            moment = parser.parse(cell, default=_FIRST_DATE, dayfirst=day_first and bool(order))
        except OverflowError:
            raise ValueError from None
    if order and int(order[1]) != (moment.day if day_first else moment.month):
        raise ValueError  # the parser swapped them to make it fit
    return moment


def _clock(cell: str) -> float:
    if not (found := _CLOCK.fullmatch(cell)):
        raise ValueError
    first, second, third, fraction, half = found.groups()
    part = float((fraction or "0").replace(",", "."))
    if fraction and not third:
        return int(first) * 60 + int(second) + part
    hours = int(first) % 12 + 12 * (half.lower() == "p") if half else int(first)
    return hours * 3600 + int(second) * 60 + int(third or 0) + part


def _stated_unit(heading: str) -> float | None:
    """`time_s` and `timeMs` state one. `times` and `status` only happen to end as a unit does."""
    is_known, is_plural = TIME.fullmatch(plain(heading)), re.search(r"(?i)(^t|time|stamp|date|arrival)s$", heading)
    text, before = (plain(heading), "") if is_known and not is_plural else (heading, r"(^|[\W_])")
    return next((unit for words, unit in _STATED_UNITS if re.search(rf"(?i){before}({words})\W*$", text)), None)


class Column:
    """Show it every cell with `survey`, and then `read` them."""

    def __init__(self, table: Table, index: int, readings: Iterable[Reading], expected: str) -> None:
        self.table, self.index, self.heading = table, index, table.headings[index]
        self._readings, self._expected = list(readings), expected
        self._doubt: tuple[int, str] | None = None

    def cell(self, row: Row) -> str:
        return row[1][self.index]

    def survey(self, row: Row) -> None:
        cell, values = self.cell(row), {}
        for reading in self._readings:
            try:
                values[reading] = reading(cell)
            except ValueError:
                continue
        if not values:
            problem = f"`{cell[:60]}` under `{self.heading}` is not {self._expected}"
            problem = problem if cell else f"has nothing under `{self.heading}`"
            raise self.table.mistake(row[0], problem, "write it as in the other rows, or delete the row")
        self._readings = list(values)
        if not self._doubt and self._disagree(list(values.values())):
            self._doubt = row[0], cell

    def read(self, row: Row) -> float:
        if self._doubt and len(self._readings) > 1:
            line, cell = self._doubt
            if not (reading := self._likely(cell)):
                fix = "write dates as 2024-02-01 09:30:00, and numbers with no thousands separator"
                raise self.table.mistake(line, f"`{cell}` under `{self.heading}` can be read in two ways", fix)
            self._readings = [reading]
        return self._readings[0](self.cell(row))

    def _disagree(self, values: list[float]) -> bool:
        return len(set(values)) > 1

    def _likely(self, cell: str) -> Reading | None:
        return None


class Counts(Column):
    def __init__(self, table: Table, index: int, *, words: bool = False) -> None:
        readings = (partial(_whole, point=point, words=words) for point in table.decimal_points)
        super().__init__(table, index, readings, "a whole number, `up` or `down`" if words else "a whole number")
        self._has_bare_digits = False

    def survey(self, row: Row) -> None:
        super().survey(row)
        self._has_bare_digits |= self.cell(row).isdecimal()

    def _likely(self, cell: str) -> Reading | None:
        """Beside 374, 1.000 is a thousand: a column with three decimals would show them everywhere."""
        return max(self._readings, key=lambda reading: reading(cell)) if self._has_bare_digits else None


class Times(Column):
    """Seconds, from dates, times of day or plain numbers. `read` takes the rows in the file's order."""

    def __init__(self, table: Table, index: int | None = None, unit: float | None = None, fix: str = "") -> None:
        """`unit` is the seconds in one of a plain number. `fix` is other advice for two columns of times."""
        names = [plain(heading) for heading in table.headings]
        is_split = "date" in names and "time" in names and index in (None, names.index("time"))
        self._date_index = names.index("date") if is_split else None
        if index is None:
            index = names.index("time") if is_split else table.column(TIME, f"rename or delete one{fix}")
        assert index is not None
        super().__init__(table, index, (), "a date, a time or a number of seconds")
        self.is_dated = False
        self.is_offset = False  # plain numbers that count from the start
        self.lacks_seconds = True
        self.lacks_hours = False
        self.is_whole = True
        self.unit = unit or _stated_unit(self.heading)
        """None for plain numbers that do not show theirs. They are read as seconds unless it is set."""
        self._period = math.inf  # after which a clock with no date starts again
        self._maybe_days: tuple[int, str] | None = None
        self._first: list[float] = []
        self._last = self._carried = 0.0

    def cell(self, row: Row) -> str:
        time = row[1][self.index]
        return time if self._date_index is None or not time else f"{row[1][self._date_index]} {time}".strip()

    def survey(self, row: Row) -> None:
        cell = self.cell(row)
        if not self._readings:
            self._recognise(row[0], cell)
        self.lacks_seconds &= cell.count(":") == 1 and not self.lacks_hours
        self.is_whole = self.is_whole and not re.search(r"\.\d*[1-9]\d*$|,(?!\d{3}$)\d*[1-9]\d*$", cell)
        super().survey(row)

    def read(self, row: Row) -> float:
        if self._maybe_days and self.unit is None:
            line, cell = self._maybe_days
            problem = f"`{cell}` under `{self.heading}` may be seconds, or a spreadsheet's number for a date"
            raise self.table.mistake(line, problem, "name the column `seconds` or `days`")
        value = super().read(row) * (self.unit or 1)
        if value < self._last - self._period / 2:
            self._carried += self._period
        self._last = value
        return value + self._carried

    def _recognise(self, line: int, cell: str) -> None:
        if clock := _CLOCK.fullmatch(cell):
            self.lacks_hours = bool(clock[4] and not clock[3])  # how Excel saves a time that has a fraction
            self._readings, self.unit, self._period = [_clock], 1, 3600 if self.lacks_hours else 86400
        elif re.fullmatch(r"\+?[\d.,]+([eE][-+]?\d+)?", _SPACES.sub("", cell)) and not re.match(r"\d+\.\d\d?\.", cell):
            self._readings = [partial(number, point=point) for point in self.table.decimal_points]
            self._choose_unit(line, cell)
        else:
            self._readings, self.unit = [partial(_date, day_first=order) for order in (False, True)], 1
            self.is_dated = True

    def _choose_unit(self, line: int, cell: str) -> None:
        if re.search(r"[eE]\+?(09|[1-9]\d)", cell) and len(cell) < 14:
            fix = "format the column as a number with all its digits, and save again"
            raise self.table.mistake(line, f"`{cell}` is a time that a spreadsheet has rounded away", fix)
        try:
            value = number(cell, "." if _NUMBERS["."].fullmatch(_SPACES.sub("", cell)) else ",")
        except ValueError:
            return
        if _SPREADSHEET_DAYS[0] <= value < _SPREADSHEET_DAYS[1] and not re.search(_FROM_START, plain(self.heading)):
            self._maybe_days = line, cell
        # A Unix time shows its unit by its size.
        self.unit = self.unit or next((unit for unit in (1e-9, 1e-6, 1e-3, 1) if value * unit > 1e9), None)
        self.is_offset = value * (self.unit or 1) <= 1e9
        self.is_dated = not self.is_offset and (self.unit or 1) <= 1

    def _disagree(self, values: list[float]) -> bool:
        """Only the time between rows matters, so a file that covers one day needs no order of day and month."""
        self._first = self._first or values
        return len({round(value - first, 4) for value, first in zip(values, self._first, strict=False)}) > 1

    def _likely(self, cell: str) -> Reading | None:
        has_decimal_point = self.table.delimiter != ";" and "," not in cell
        return self._readings[0] if has_decimal_point and not self.is_dated else None
