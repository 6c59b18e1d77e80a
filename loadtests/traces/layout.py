"""Which columns of a request trace to read, and in what unit its times are, under the names that public traces use."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from fallback_ladder.loadtests.traces.columns import TIME, UNITS, Times
from fallback_ladder.loadtests.traces.table import Table, has_column, listed, plain
from fallback_ladder.rungs.config import suggest

# What each column holds, and its names. The later names count only where the earlier ones are absent.
_NAMES = {
    "the time": (TIME,),
    "the prompt's length": (
        re.compile(r"(num)?(context|prompt|input|request)(tokens?|length|len)|tokensin"),
        re.compile(r"(num)?prefill(tokens|length|len)|promptsize|isl"),
    ),
    "the answer's length": (
        re.compile(r"(num)?(generated|answer|completion|output|response)(tokens?|length|len)|tokensout"),
        re.compile(r"(num)?decode(tokens|length|len)|tokensize|osl"),
    ),
}
_COLUMNS_FIX = "say which to read with `--columns TIME,PROMPT,ANSWER`"
# Traces that count in seconds, by a column that only they have.
_IN_SECONDS = {"logtype": "BurstGPT", "parentchatid": "Bailian", "tokensize": "Splitwise", "arrivedat": "Vidur"}


@dataclass(frozen=True)
class Layout:
    """What the user has said of a trace. The rest is worked out from its headings."""

    columns: Sequence[str] = ()
    """The headings of the time, the prompt's length and the answer's length."""
    time_unit: str | None = None

    def is_header(self, headings: Sequence[str]) -> bool:
        if self.columns:
            return {*map(plain, self.columns)} <= {*map(plain, headings)}
        return all(any(has_column(headings, each) for each in names) for names in _NAMES.values())

    def indexes(self, table: Table) -> Sequence[int | None]:
        """In the order of `columns`. The time is None where `Times` is to find it, since it may fill two columns."""
        if self.columns:
            return [_named(table, name) for name in self.columns]
        if not self.is_header(table.headings):
            missing = [what for what, names in _NAMES.items() if not any(has_column(table.headings, n) for n in names)]
            problem = f"has the columns {listed(table.headings)}, and none is a known name for {' or '.join(missing)}"
            raise table.mistake(table.header_line, problem, _COLUMNS_FIX)
        _, *lengths = _NAMES.values()
        known = (next(each for each in names if has_column(table.headings, each)) for names in lengths)
        return [None, *(table.column(names, _COLUMNS_FIX) for names in known)]


def _named(table: Table, name: str) -> int:
    if name in table.headings:
        return table.headings.index(name)
    if (index := table.column(re.compile(plain(name)))) is None:
        raise table.mistake(table.header_line, f"has no column `{name[:60]}`", suggest(name, table.headings))
    return index


def settle_unit(table: Table, times: Times) -> str:
    """Choose a unit for times that count from the start and state none. Returns a note that says what was chosen."""
    names, unit, source = {*map(plain, table.headings)}, "s", None
    if known := names & _IN_SECONDS.keys():
        source = _IN_SECONDS[min(known)]
    elif {"inputlength", "outputlength"} <= names:  # Mooncake and Bailian share these names, but not their unit
        if "hashids" in names and times.is_whole:
            unit, source = "ms", "Mooncake"
        elif "hashids" in names or times.is_whole:
            problem = f"`{times.heading}` may be in milliseconds, as in Mooncake's traces, or seconds, as in Bailian's"
            raise table.mistake(table.header_line, problem, "add `--time-unit ms` or `--time-unit s`")
    if source:  # without one, `Times` still asks about a number that may be a spreadsheet's date
        times.unit = UNITS[unit]
    read = f"`{times.heading}` is read as {'milliseconds' if unit == 'ms' else 'seconds'}"
    if source:
        return f"{read}, as in {source}'s traces. `--time-unit` overrides that."
    return f"{read}, since it states no unit. If it is in milliseconds, add `--time-unit ms`."
