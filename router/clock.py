"""The time that every deadline counts in. It stands still while the router's own loop is stalled."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from time import monotonic

TICK_SECONDS = 0.1
_STALL_SECONDS = 0.25  # a tick that is later than this was held up by the loop, not by any server


class Clock:
    def __init__(self, real: Callable[[], float] = monotonic) -> None:
        self.real = real  # for what clients waited, stalls included
        self.stalled_seconds = 0.0
        self._stops_at = real() + _STALL_SECONDS

    def now(self) -> float:
        real = self.real()
        return (real if real < self._stops_at else self._stops_at) - self.stalled_seconds

    def tick(self) -> float:
        """Tell it that the loop is turning. Call every `TICK_SECONDS`."""
        real = self.real()
        self.stalled_seconds += max(0, real - self._stops_at)
        self._stops_at = real + _STALL_SECONDS
        return real - self.stalled_seconds

    @asynccontextmanager
    async def timeout(self, seconds: float) -> AsyncIterator[None]:
        """Like `asyncio.timeout`, in this clock's time."""
        async with asyncio.timeout(None) as scope:
            timers: list[asyncio.TimerHandle] = []
            self._expire_at(self.now() + seconds, scope, timers)
            try:
                yield
            finally:
                for timer in timers:
                    timer.cancel()

    def _expire_at(self, deadline: float, scope: asyncio.Timeout, timers: list[asyncio.TimerHandle]) -> None:
        if (left := deadline - self.now()) > 0:
            again = asyncio.get_running_loop().call_later(max(left, 0.01), self._expire_at, deadline, scope, timers)
            timers[:] = [again]
        else:
            scope.reschedule(0)
