"""When a busy replica pauses between its reads of a stream."""

import asyncio
from types import SimpleNamespace

import pytest

from fallback_ladder.router.request.pacing import BUSY_REQUESTS, Pacer


class Response:
    is_paused = False

    def pause_reading(self):
        self.is_paused = True
        return True

    def resume_reading(self):
        self.is_paused = False


@pytest.fixture
def loop(monkeypatch):
    loop = SimpleNamespace(now=100.0031, timers=[], time=lambda: loop.now)
    loop.call_at = lambda *timer: loop.timers.append(timer)
    monkeypatch.setattr(asyncio, "get_running_loop", lambda: loop)
    return loop


@pytest.mark.parametrize(
    ("open_requests", "gap", "ends"),
    [(BUSY_REQUESTS - 1, 0, []), (100, 0.06, []), (100, 0.02, [100.05]), (5000, 0.02, [100.1])],
    ids=["not busy", "a slow stream", "it grows with the load", "to a limit"],
)
def test_how_long_a_pause_lasts(loop, open_requests, gap, ends):
    Pacer(range(open_requests)).pace(response := Response(), gap)
    assert ([when for when, *_ in loop.timers], response.is_paused) == (pytest.approx(ends), bool(ends))


def test_streams_whose_pauses_end_close_together_share_a_timer(loop):
    pacer, responses = Pacer(range(200)), [Response() for _ in range(3)]
    for response in responses:
        pacer.pace(response, 0.02)
        loop.now += 0.005
    for (_, resume, step), still_paused in zip(loop.timers, ([False, False, True], [False] * 3), strict=True):
        resume(step)
        assert [response.is_paused for response in responses] == still_paused
