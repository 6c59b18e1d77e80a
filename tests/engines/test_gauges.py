"""The metrics parser, against Prometheus's own writer and against damage."""

import asyncio
import math
import random
from dataclasses import astuple
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from fallback_ladder.rungs.engines.gauges import MAX_SERIES, Gauges
from fallback_ladder.rungs.engines.identify import ENGINES
from fallback_ladder.rungs.transport.upstream import MAX_PAGE_BYTES, Page

from .pages import FAKES, seeded

GAUGES = Gauges("gpu:waiting")


def values(page):
    return [series.value for series in GAUGES.read(page)["gpu:waiting"]]


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        (b"gpu:waiting 3", [3]),
        (b"gpu:waiting\t3 1700000000000\r\ngpu:waiting{} 1e1\r\n", [3, 10]),
        (b'gpu:waiting{a="} 9",b="\\"",} 3', [3]),
        (b"# HELP gpu:waiting 9\ngpu:waiting_by_reason 9\nother_gpu:waiting 9", []),
        (b"gpu:waiting NaN\ngpu:waiting +Inf\ngpu:waiting -1\ngpu:waiting many\ngpu:waiting\n9", []),
        (b'gpu:waiting{a="unclosed} 9\ngpu:waiting 3', [3]),
    ],
)
def test_only_sound_samples_of_the_whole_name_are_read(page, expected):
    assert values(page) == expected


LABELS = st.lists(st.sampled_from([*'"\\\n{},= #aé', "gpu:waiting 9", 'rank="9"'])).map("".join)


@seeded
@given(st.lists(st.tuples(LABELS, st.floats(0, 1e15)), max_size=4))
def test_it_reads_what_prometheus_writes_whatever_the_labels_hold(samples):
    registry = CollectorRegistry()
    for name in ("gpu:waiting_total", "gpu:waiting"):
        gauge = Gauge(name, "gpu:waiting 9\ngpu:waiting 9", ["a", "rank", "z"], registry=registry)
        for rank, (label, value) in enumerate(samples):
            gauge.labels(label, rank, label).set(value)
    found = GAUGES.read(generate_latest(registry))["gpu:waiting"]
    assert [(int(one.label("rank")), one.value) for one in found] == list(enumerate(value for _, value in samples))


SPLINTERS = [
    *(bytes([byte]) for byte in b'\0\t\r\n "\\{},=-.e09\xff'),
    b"",
    b"NaN",
    b"+Inf",
    b"e999",
    b"e-320",
    b" 0\n",
]


@pytest.mark.parametrize("engine", ["vllm", "sglang", "llamacpp", "tgi"])
async def test_a_damaged_page_gives_numbers_or_unknowns(engine, rounds=1000):
    sound, dice, loads = FAKES[engine]["/metrics"].partition(b"\r\n\r\n")[2], random.Random(0), set()
    for _ in range(rounds):
        raw = bytearray(sound)
        for _ in range(dice.randint(1, 12)):
            at = dice.randrange(len(raw))
            raw[at : at + dice.choice([0, 0, 1, 10])] = dice.choice(SPLINTERS)
        caller = SimpleNamespace(find=lambda path, raw=bytes(raw): asyncio.sleep(0, Page(raw, {})))
        loads.add(load := await ENGINES[engine].load(caller))
        assert all(one is None or 0 <= one < math.inf for one in astuple(load)), raw
    assert {None, 7} <= {load.running for load in loads}


@pytest.mark.parametrize("unit", [b"gpu:waiting 1\n", b'gpu:waiting{a="', b"gpu:waiting{\n", b" ", b'\\"', b"a", b"a="])
def test_a_huge_page_is_read_without_backtracking(unit):
    """A pattern that backtracks would take hours here, and so meet pytest's timeout."""
    found = GAUGES.read(b"gpu:waiting{" + unit * (MAX_PAGE_BYTES // 8 // len(unit)) + b"} 1")["gpu:waiting"]
    assert len(found) <= MAX_SERIES
    assert not any(series.label("rank") for series in found)
