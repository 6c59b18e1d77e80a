"""Waking for a token costs more than relaying it, so a busy replica reads a quick stream a few tokens at a time."""

import asyncio
from collections.abc import Sized

from fallback_ladder.rungs.transport.connection import Connection

BUSY_REQUESTS, PAUSE_SECONDS_EACH, LONGEST_PAUSE_SECONDS = 64, 0.0005, 0.1
_STEP_SECONDS = 0.01


class Pacer:
    """Pauses the reading of servers' streams, though never before a stream's first token.

    - A pause grows with the number of open requests. A stream whose tokens are further apart than that gets none.
    - Each pause is cut short to end on a whole step of the clock, so that one timer and one wake-up serve many streams.
    """

    def __init__(self, open_requests: Sized) -> None:
        self._open_requests, self._loop = open_requests, asyncio.get_running_loop()
        self._paused: dict[int, list[Connection]] = {}  # by the step at which they resume

    def pace(self, response: Connection, gap: float) -> None:
        """Call it after a read that brought tokens, which were `gap` seconds apart."""
        if (count := len(self._open_requests)) < BUSY_REQUESTS:
            return
        pause = min(count * PAUSE_SECONDS_EACH, LONGEST_PAUSE_SECONDS)
        if gap < pause and response.pause_reading():
            step = int((self._loop.time() + pause) / _STEP_SECONDS)
            if step not in self._paused:
                self._paused[step] = []
                self._loop.call_at(step * _STEP_SECONDS, self._resume, step)
            self._paused[step].append(response)

    def _resume(self, step: int) -> None:
        for response in self._paused.pop(step):
            response.resume_reading()
