"""The router's own lines, picked out of whatever else a log holds."""

import codecs
import gzip
import io
import sys
import zlib
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import IO, Annotated

import msgspec
from msgspec import Meta, Struct, field

from fallback_ladder.router.observe.losses import Loss, loss_of
from fallback_ladder.router.observe.request_line import LOG_FORMAT
from fallback_ladder.rungs.config import ConfigError, Problem

MAX_LINE_CHARACTERS = 2**20
_START = '{"time":'  # how the router begins each line

Tokens = Annotated[int, Meta(ge=0, le=2**53)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Cost = Annotated[float, Meta(ge=0, le=1e30)]


def unix(time: datetime) -> float:
    return (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()


class _Entry(Struct, kw_only=True):
    time: datetime
    format: int = 1

    def __post_init__(self) -> None:
        if not 2000 <= self.time.year < 3000:
            raise ValueError("its time is impossible")


class Use(Struct):
    """What one attempt took from one rung."""

    rung: str
    prompt_tokens: Tokens
    completion_tokens: Tokens
    estimated: bool = False
    cost: Cost | None = None
    failure: str | None = None


class RequestEntry(_Entry, kw_only=True):
    id: str
    ladder: str
    tenant: str
    rung: str
    outcome: str
    status: int | None = None
    stream: bool = True
    degraded: bool | None = None  # format 1 does not say
    reasons: dict[str, str] = field(default_factory=dict)
    seconds: Seconds
    first_token_seconds: float | None = None
    waited_seconds: Seconds = 0
    prompt_tokens: Tokens
    completion_tokens: Tokens
    estimated: bool = False
    cost: Cost | None = None
    priority: str | None = None
    failures: list[str] = field(default_factory=list)
    resumed_from: list[str] = field(default_factory=list)
    attempts: list[Use] = field(default_factory=list)  # only after trouble, and never in format 1

    @property
    def uses(self) -> list[Use]:
        return self.attempts or [Use(self.rung, self.prompt_tokens, self.completion_tokens, self.estimated, self.cost)]

    @property
    def loss(self) -> Loss | None:
        has_begun, has_failed = self.first_token_seconds is not None, self.uses[-1].failure is not None
        return loss_of(self.outcome, self.status, self.seconds, self.waited_seconds, has_begun, has_failed)


class Change(_Entry, kw_only=True):
    """Of a rung's state, of one of its endpoints, or of what Kubernetes says of its missing pods."""

    event: str
    ladder: str
    rung: str
    was: str | None = field(name="from", default=None)
    to: str | None = None
    cause: str | None = None
    reason: str | None = None


class HourlyCost(_Entry, kw_only=True):
    ladder: str
    rung: str
    minute: datetime
    cost: Cost
    per_hour: Cost | None = None
    busy: bool = False
    shared_with: list[str] = field(default_factory=list)


class HourlyRate(_Entry, kw_only=True):
    ladder: str
    rung: str
    per_hour: Cost
    shared_with: list[str] = field(default_factory=list)


class _Overflow(_Entry, kw_only=True):
    lines_dropped: Tokens


class _Head(Struct):
    event: str = ""
    format: object = None
    log: str = ""  # Docker's log files and Fluent Bit wrap each line in an object of their own


Entry = RequestEntry | Change | HourlyCost | HourlyRate
_read_head = msgspec.json.Decoder(_Head).decode
_KINDS: dict[str, type[Entry | _Overflow]] = {
    **dict.fromkeys(("rung", "endpoint", "cause"), Change),
    "request": RequestEntry,
    "hourly_cost": HourlyCost,
    "hourly_rate": HourlyRate,
    "log_overflow": _Overflow,
}
# Not strict, since log shippers may turn 7 into 7.0 or "7".
_DECODERS = {event: msgspec.json.Decoder(kind, strict=False).decode for event, kind in _KINDS.items()}


class Reader:
    """It reads one line at a time. What it has to leave out, other than other programs' lines, is told in `notes`."""

    def __init__(self) -> None:
        self._notes: list[str] = []
        self._damaged: Counter[str] = Counter()
        self._first_damaged: dict[str, int] = {}
        self._dropped = self._merged = 0

    @property
    def notes(self) -> list[str]:
        notes = [
            f"{name}: {count:,} of the router's lines are torn or damaged, and were left out "
            f"(the first is line {self._first_damaged[name]:,})."
            for name, count in self._damaged.items()
        ]
        if self._dropped:
            notes.append(f"The router dropped {self._dropped:,} lines that were not read in time, so figures are low.")
        if self._merged:
            notes.append("Ray has merged lines that look alike, so figures are low. Set RAY_DEDUP_LOGS=0.")
        return [*self._notes, *notes]

    def file(self, name: str) -> Iterator[Entry]:
        """`-` is standard input. Raises ConfigError."""
        count = 0
        try:
            with open(sys.stdin.fileno() if name == "-" else name, "rb", closefd=name != "-") as file:
                raw = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
                encoding = "utf-16" if raw.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8"
                for entry in self.text(name, io.TextIOWrapper(raw, encoding, errors="replace")):
                    count += 1
                    yield entry
        except (EOFError, zlib.error, gzip.BadGzipFile):
            self._notes.append(f"{name} is cut short or damaged, and was read as far as it goes.")
        except OSError as error:
            raise mistake_in(name, None, f"cannot be read: {error.strerror}", "name the log's files") from None
        if not count:
            self._notes.append(f"{name} holds none of the router's requests or changes.")

    def text(self, name: str, text: IO[str]) -> Iterator[Entry]:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS), ""), 1):
            # A process that dies in the middle of a line leaves the next one's first line joined to it.
            _, *parts = line.split(_START)
            for part in [_START + part for part in parts] or [line[max(line.find("{"), 0) :]]:
                try:
                    entry = self._entry(part, name, number)
                except (msgspec.MsgspecError, RecursionError):
                    if '"event"' in part and ('"ladder"' in part or parts):
                        self._damaged[name] += 1
                        self._first_damaged.setdefault(name, number)
                    continue
                if isinstance(entry, _Overflow):
                    self._dropped += entry.lines_dropped
                elif entry:
                    self._merged += part.rstrip().endswith(("across cluster]", "across cluster]\x1b[0m"))
                    yield entry

    def _entry(self, part: str, name: str, number: int) -> Entry | _Overflow | None:
        whole = part[: part.rfind("}") + 1]
        head = _read_head(whole)
        if not head.event and _START in head.log:
            return self._entry(head.log[head.log.rfind(_START) :], name, number)
        if head.event not in _DECODERS or not ('"ladder"' in whole or '"lines_dropped"' in whole):
            return None
        if isinstance(head.format, int) and head.format > LOG_FORMAT:
            problem = f"is of log format {head.format}, and this release reads up to {LOG_FORMAT}"
            raise mistake_in(name, number, problem, "upgrade to the release that wrote it")
        return _DECODERS[head.event](whole)


def mistake_in(name: str, line: int | None, message: str, fix: str) -> ConfigError:
    return ConfigError([Problem(name, line, (), message, fix)])
