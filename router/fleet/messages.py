"""The one message that routers share, version 1, as MessagePack. A reader ignores fields that it does not know."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from enum import IntEnum
from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from fallback_ladder.router.core.pooling import Events, Figures
from fallback_ladder.router.fleet.leases import Claims
from fallback_ladder.router.observe.usage import Usage
from fallback_ladder.router.observe.view import Json

VERSION = 1
_ON_DEMAND = {"usage", "counts", "loads"}  # tables that are read only when someone asks for them
Counted = list[tuple[float, dict[tuple[str | int, ...], float]]]  # how many seconds ago, and what was counted then


class Phase(IntEnum):
    SERVING = 0
    DRAINING = 1
    CUTTING = 2  # open requests get an error
    LEFT = 3


class Tables(Figures, kw_only=True, omit_defaults=True):
    """A router's own figures. Only it changes them, so its latest report is right, and the fleet's are their sums."""

    usage: Usage = field(default_factory=dict)
    counts: dict[tuple[str | int, ...], float] = field(default_factory=dict)  # for its group's /metrics
    loads: dict[str, float] = field(default_factory=dict)  # for status
    degraded: dict[str, bool] = field(default_factory=dict)  # the ladders that it finds degraded
    leases: Claims = field(default_factory=dict)


class History(Struct):
    """What happened before some routers joined."""

    counted: Counted
    events: list[Json]


class News(Events, omit_defaults=True):
    """What has happened since its last report. Missing some of it does no lasting harm."""

    counted: Counted = field(default_factory=list)
    history: bytes = b""  # a History, which only those that it is for need to decode
    history_for: list[str] = field(default_factory=list)


class Report(Struct, kw_only=True):
    version: int = VERSION
    id: str = ""  # new for each start of a router
    number: int = 1
    time: float  # by its own clock, as all its tables' times are
    late: float = 0.0  # how old it was when another router wrote it again
    is_whole: bool = True  # otherwise `tables` has only what has changed, and `gone` what has been removed
    tables: Tables
    gone: dict[str, list[str]] = field(default_factory=dict)
    news: News = field(default_factory=News)
    read: int = 0  # the carrier's stamp up to which it had read the others'
    asks: bool = False  # for the others' next reports at once
    archived: dict[str, float] = field(default_factory=dict)  # in an archive: what it replaces, and since when
    name: str = ""
    group: str = ""  # the replicas behind one /metrics
    started: float = 0.0  # Unix time
    is_ready: bool = False
    phase: Phase = Phase.LEFT
    open: int = 0
    config: Json = field(default_factory=dict)

    def since(self, earlier: Tables) -> "Report":
        changed, gone = Tables(), {}
        for (name, table), (_, before), (_, changes) in zip(*map(_each, (self.tables, earlier, changed)), strict=True):
            if table != before:
                changes.update({key: value for key, value in table.items() if before.get(key) != value})
                if removed := before.keys() - table.keys():
                    gone[name] = [*removed]
        return replace(self, is_whole=False, tables=changed, gone=gone)

    def applied_to(self, earlier: Tables) -> Tables:
        """It changes them in place."""
        for name, changes in _each(self.tables):
            (table := getattr(earlier, name)).update(changes)
            for key in self.gone.get(name, ()):
                table.pop(key, None)
        return earlier


def _each(tables: Tables) -> Iterator[tuple[str, dict[Any, Any]]]:
    return zip(tables.__struct_fields__, msgspec.structs.astuple(tables), strict=True)


def _decoder(tables: Collection[str]) -> "msgspec.msgpack.Decoder[Report]":
    """It skips the other tables, which takes a small part of the time that decoding them would."""
    types = {each.name: each.type for each in msgspec.structs.fields(Tables)} | {"charges": dict[str, msgspec.Raw]}
    part = msgspec.defstruct("Part", [(name, types[name], field(default_factory=dict)) for name in tables])
    return msgspec.msgpack.Decoder(msgspec.defstruct("Read", [("tables", part)], bases=(Report,), kw_only=True))


encode = msgspec.msgpack.Encoder().encode
_decode = _decoder(set(Tables.__struct_fields__) - _ON_DEMAND).decode
_decode_rest = _decoder(_ON_DEMAND).decode


def decode(content: bytes) -> Report | None:
    """With only the tables that routing needs. None if it is damaged, or of another version."""
    try:
        report = _decode(content)
    except (msgspec.MsgspecError, UnicodeError):
        return None
    return report if report.version == VERSION else None


def add_rest(content: bytes, tables: Tables) -> None:
    """Apply the tables that `decode` skipped."""
    with suppress(msgspec.MsgspecError, UnicodeError):
        _decode_rest(content).applied_to(tables)
