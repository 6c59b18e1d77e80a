"""How much CPU time learning may take."""

from typing import NamedTuple

QUIET_SHARE = 0.5  # of one core
BUSY_SHARE = 0.02  # of the CPU time that the replica itself uses
_BUSY_CORES, _BUSY_ANSWERS_A_SECOND = 0.2, 100
_WINDOW_SECONDS = 2.0
_QUIET_BATCH = 8


class Reading(NamedTuple):
    """The replica's running totals."""

    time: float
    cpu_seconds: float
    answers: int  # offered for learning


class Pace:
    """Each batch is paid for by a pause before the next: a short one on a quiet replica, a long one on a busy one.

    Many answers also mark a replica as busy, since on a crowded machine even a busy one gets little CPU time.
    """

    def __init__(self, now: Reading) -> None:
        self._window = self._began = now
        self._was_busy = False  # in the last whole window
        self._cost = 0.0

    def charge(self, began: Reading, cpu_seconds: float) -> None:
        self._began, self._cost = began, cpu_seconds

    def allowance(self, now: Reading) -> int:
        """How many answers may be learned now."""
        seconds = max(now.time - self._window.time, _WINDOW_SECONDS)
        cores, rate = (
            (now.cpu_seconds - self._window.cpu_seconds) / seconds,
            (now.answers - self._window.answers) / seconds,
        )
        is_busy = cores > _BUSY_CORES or rate > _BUSY_ANSWERS_A_SECOND
        if seconds > _WINDOW_SECONDS:
            self._window, self._was_busy = now, is_busy
        if is_busy or self._was_busy:
            return int(self._cost <= BUSY_SHARE * (now.cpu_seconds - self._began.cpu_seconds))
        return _QUIET_BATCH if self._cost <= QUIET_SHARE * (now.time - self._began.time) else 0
