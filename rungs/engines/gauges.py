"""Read a few series from a Prometheus page. A page has a thousand lines, so only the wanted ones are parsed."""

import math
import re
from collections import defaultdict
from itertools import islice
from typing import NamedTuple

MAX_SERIES = 4096
_LABEL = re.compile(rb'(?<!\w)(\w++)\s*+=\s*+"((?:[^"\\]|\\.)*+)"')


class Series(NamedTuple):
    labels: bytes
    value: float

    def by_label(self) -> dict[str, str]:
        return {name.decode(): value.decode(errors="replace") for name, value in _LABEL.findall(self.labels)}

    def label(self, name: str) -> str:
        return self.by_label().get(name, "")


class Gauges:
    def __init__(self, *names: str) -> None:
        wanted = b"|".join(re.escape(name.encode()) for name in names)
        labels = rb'\{(?:[^"}\n]|"(?:[^"\\\n]|\\.)*+")*+\}'
        self._line = re.compile(rb"\n(%b)(?:(%b)[ \t]*+|[ \t]++)(\S++)" % (wanted, labels))

    def read(self, page: bytes) -> dict[str, list[Series]]:
        found = defaultdict(list)
        for match in islice(self._line.finditer(b"\n" + page), MAX_SERIES):
            name, labels, text = match.groups(b"")
            try:
                value = float(text)
            except ValueError:
                continue
            if 0 <= value < 1e18:
                found[name.decode()].append(Series(labels, value))
        return found


def total(series: list[Series]) -> float | None:
    return sum(one.value for one in series) if series else None


def whole(series: list[Series]) -> int | None:
    return math.ceil(sum(one.value for one in series)) if series else None


def highest(series: list[Series]) -> float | None:
    return max((one.value for one in series), default=None)
