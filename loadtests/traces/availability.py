"""An availability trace: how many machines a rung could have had, over time."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from fallback_ladder.loadtests.traces.columns import TIME, Counts, Times
from fallback_ladder.loadtests.traces.table import Csv, Row, Table, has_column, listed, mistake_in, opened, plain
from fallback_ladder.rungs import codec
from fallback_ladder.rungs.config import suggest

_RUNG = re.compile(r"rung|tier|rungname")
_COUNT = re.compile(
    r"(available)?(servers|instances|machines|nodes|replicas)(available)?|count|available|up|state|status"
)
_JSON_FIX = 'write {"metadata": {"gap_seconds": 60}, "data": [1, 1, 0]}'

Level = tuple[float, int]
"""From this many seconds on, this many machines."""


@dataclass(frozen=True)
class Supply:
    file: str
    rung: str
    levels: list[Level]
    """In order of time, counted from the file's first row."""
    seconds: float
    started_at: float | None = None
    """Unix time, if the file has dates."""
    is_log: bool = False
    """It lists changes, so it goes on after its last row."""


def read_supplies(path: Path, rung: str | None, rungs: Sequence[str]) -> list[Supply]:
    """`rung` is the one that the command line gives the file to. A file that names none is the top rung's."""
    with opened(path) as text:
        if text.read(1024).lstrip().startswith(("{", "[")):
            text.seek(0)
            return [_from_samples(path, text.read(), rung or rungs[0])]
        known = {plain(name) for name in rungs}

        def is_header(headings: Sequence[str]) -> bool:
            has_counts = has_column(headings, _COUNT) or any(plain(heading) in known for heading in headings)
            return has_counts and has_column(headings, TIME)

        wanted = f"`time,rung,servers`, or with `time` and a column for each rung: `time,{','.join(rungs[:2])}`"
        table = Csv(str(path), text, is_header, wanted)
        if not is_header(table.headings):
            missing = "a count of machines or a model rung" if has_column(table.headings, TIME) else "the time"
            problem = f"has the columns {listed(table.headings)}, and none is a known name for {missing}"
            raise table.mistake(table.header_line, problem, f"begin it with {wanted}")
        return _from_table(table, rung, rungs)


def _from_samples(path: Path, text: str, rung: str) -> Supply:
    try:
        content = codec.loads(text.rstrip("\x1a").encode())
    except ValueError as error:
        raise mistake_in(str(path), getattr(error, "lineno", None), f"is not valid JSON: {error}", _JSON_FIX) from None
    gap, samples = codec.dig(content, "metadata", "gap_seconds"), codec.dig(content, "data")
    if type(gap) not in (int, float) or not 0 < gap <= 366 * 86400:
        raise mistake_in(str(path), None, "`metadata.gap_seconds` must be a number above 0", _JSON_FIX)
    if not isinstance(samples, list) or not samples:
        raise mistake_in(str(path), None, "`data` must be a list of counts", _JSON_FIX)
    for index, sample in enumerate(samples):
        if not isinstance(sample, int | float) or not 0 <= sample <= 1e9 or sample % 1:
            raise mistake_in(str(path), None, f"`data[{index}]` is not a whole number of machines", _JSON_FIX)
    levels = _steps((index * gap, int(sample)) for index, sample in enumerate(samples))
    return Supply(path.name, rung, levels, len(samples) * gap)


def _from_table(table: Table, only: str | None, rungs: Sequence[str]) -> list[Supply]:
    times = Times(table)
    by_plain_name = {plain(name): name for name in rungs}
    names = [name if name in rungs else by_plain_name.get(plain(name)) for name in table.headings]
    own = {name: Counts(table, index, words=True) for index, name in enumerate(names) if name}
    rung_index = table.column(_RUNG)
    shared = None if own else Counts(table, table.column(_COUNT) or 0, words=True)

    def cells(row: Row) -> Iterator[tuple[str, Counts]]:
        if shared is None:  # a blank cell means no change
            yield from ((name, column) for name, column in own.items() if column.cell(row))
        elif rung_index is None:
            yield only or rungs[0], shared
        elif (name := row[1][rung_index]) in rungs or plain(name) in by_plain_name:
            yield name if name in rungs else by_plain_name[plain(name)], shared
        else:
            raise table.mistake(row[0], f"the ladder has no model rung `{name[:60]}`", suggest(name, rungs))

    for row in table.rows():
        for column in (times, *(column for _, column in cells(row))):
            column.survey(row)
    found: defaultdict[str, dict[float, int]] = defaultdict(dict)
    for row in table.rows():
        at = times.read(row)
        for name, column in cells(row):
            if only in (None, name):
                found[name][at] = int(column.read(row))
    if not found:
        raise table.mistake(None, f"has no rows{f' for `{only}`' if only else ''}", "add one for each change")
    first, last = min(min(each) for each in found.values()), max(max(each) for each in found.values())
    started_at, file = first if times.is_dated else None, Path(table.name).name
    origin = 0 if times.is_offset else first
    return [
        Supply(file, name, _steps((at - origin, each[at]) for at in sorted(each)), last - origin, started_at, True)
        for name, each in found.items()
    ]


def _steps(samples: Iterator[Level]) -> list[Level]:
    return [next(run) for _, run in groupby(samples, lambda sample: sample[1])]
