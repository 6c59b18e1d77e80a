"""The engine and its faults, in virtual time."""

import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fallback_ladder.loadtests.sim.engine import Engine, Event, Job
from fallback_ladder.loadtests.sim.faults import HEALTHY, Condition, Fault, State, set_condition, steps
from fallback_ladder.loadtests.sim.profiles import H100, L4, PROFILES, Profile

ROUND = Profile("round", 2, 1000, 0.01, 0.01, 10_000, 8000)


def run_out(engine: Engine[int]) -> list[Event[int]]:
    events = []
    while (at := engine.next_event_at()) < math.inf:
        due = engine.advance(at)
        assert due
        events += due
    return events


def closed_loop(profile: Profile, clients: int, prompt: int, output: int) -> float:
    """Output tokens per second when each client sends its next request as the last one ends."""
    engine: Engine[int] = Engine(profile)
    for _ in range(clients):
        engine.submit(0, prompt, output, 0)
    while (now := engine.next_event_at()) < 3000 and engine.generation_tokens_total < 1_000_000:
        for event in engine.advance(now):
            if event.finished:
                engine.submit(now, prompt, output, 0)
    return engine.generation_tokens_total / now


def test_one_request_takes_its_prefill_and_then_a_step_per_token() -> None:
    engine: Engine[int] = Engine(ROUND)
    job = engine.submit(0, 500, 11, 0)
    assert [(event.at, event.finished) for event in engine.advance(0.61)] == [(0.5, False)]
    assert engine.generated(job) == 6
    assert engine.kv_usage == pytest.approx(0.0505, abs=0.0002)
    assert run_out(engine)[0].at == pytest.approx(0.7)
    assert (engine.prompt_tokens_total, engine.generation_tokens_total) == (500, 11)


def test_a_prefill_and_a_bigger_batch_both_delay_others() -> None:
    def first_ends_at(other_prompt: int | None) -> float:
        engine: Engine[int] = Engine(ROUND)
        first = engine.submit(0, 1, 101, 0)
        if other_prompt:
            engine.submit(0.1, other_prompt, 500, 1)
        return next(event.at for event in run_out(engine) if event.finished and event.job is first)

    assert first_ends_at(None) + 0.9 < first_ends_at(1) < first_ends_at(4000) - 3.9


@pytest.mark.parametrize(("prompt", "running"), [(10, 2), (6000, 1)])
def test_requests_queue_for_slots_and_for_kv_room(prompt: int, running: int) -> None:
    engine: Engine[int] = Engine(ROUND)
    for tag in range(3):
        engine.submit(0, prompt, 1000, tag)
    engine.advance(10)
    assert (engine.running, engine.waiting) == (running, 3 - running)
    assert [event.job.tag for event in run_out(engine) if event.finished] == [0, 1, 2]


@pytest.mark.parametrize(("clients", "published"), [(1, 51.67), (5, 218.48), (25, 623.4), (50, 814.37), (150, 920.9)])
def test_the_h100_profile_reproduces_its_benchmark(clients: int, published: float) -> None:
    assert closed_loop(H100, clients, 5000, 500) == pytest.approx(published, rel=0.05)


def test_the_l4_profile_reproduces_its_benchmark() -> None:
    assert closed_loop(L4, 100, 231, 195) == pytest.approx(285.25, rel=0.05)


@pytest.mark.parametrize("profile", PROFILES.values(), ids=list(PROFILES))
@pytest.mark.parametrize("prompt", [1000, 4000])
def test_stated_capacity_is_what_a_saturated_engine_does(profile: Profile, prompt: int) -> None:
    assert closed_loop(profile, 300, prompt, 100) / 100 == pytest.approx(profile.capacity(prompt, 100), rel=0.03)


@settings(deadline=None)
@given(st.lists(st.tuples(st.sampled_from("sssccvhr"), st.floats(0, 2), st.integers(1, 7000), st.integers(1, 99))))
def test_every_job_ends_exactly_once_whatever_happens(script: list[tuple[str, float, int, int]]) -> None:
    engine: Engine[int] = Engine(replace(ROUND, slots=3))
    conditions = {"v": Condition(State.GONE), "h": Condition(State.HUNG), "r": HEALTHY}
    live: list[Job[int]] = []
    now = 1e6
    for action, gap, prompt, output in script:
        now += gap
        for event in engine.advance(now):
            if event.finished:
                live.remove(event.job)
        if action == "s":
            live.append(engine.submit(now, prompt, output, 0))
        elif action in conditions:
            for job in set_condition(conditions[action], engine, now):
                live.remove(job)
        elif live:
            engine.cancel(now, live.pop(prompt % len(live)))
        assert engine.running <= 3
    set_condition(HEALTHY, engine, now)
    assert {event.job for event in run_out(engine) if event.finished} >= set(live)
    assert (engine.running, engine.waiting, engine.kv_usage) == (0, 0, 0)


def test_a_hung_engine_forgets_cancelled_requests() -> None:
    engine: Engine[int] = Engine(ROUND)
    set_condition(Condition(State.HUNG), engine, 0)
    for at in range(1000):
        engine.cancel(at, engine.submit(at, 1, 1, 0))
    assert len(engine._queue) < 100


def test_a_flap_alternates_and_ends_well() -> None:
    flap = Fault(fault="flap", down_seconds=2, up_seconds=3, seconds=6)
    assert [(step.after, step.label) for step in steps(flap)] == [
        (0, "vanish"),
        (2, "return"),
        (5, "vanish"),
        (6, "return"),
    ]


def test_a_cold_server_warms_to_full_speed() -> None:
    speeds = [step.condition.speed for step in steps(Fault(fault="return_cold", factor=4))]
    assert (speeds[0], speeds[-1]) == (0.25, 1)
    assert speeds == sorted(speeds)


def test_lost_slots_kill_nothing() -> None:
    engine: Engine[int] = Engine(ROUND)
    for tag in range(3):
        engine.submit(0, 1, 100, tag)
    assert set_condition(next(steps(Fault(fault="lose_slots", keep=0.5))).condition, engine, 1) == []
    assert (engine.slots, engine.running, engine.waiting) == (1, 2, 1)
