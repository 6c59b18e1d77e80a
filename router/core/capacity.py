"""What one server is holding, whether it is full, and whether it shows signs of life."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

from msgspec import Struct

from fallback_ladder.router.core.occupancy import Occupancy, Occupant
from fallback_ladder.router.core.warmth import Visit, Warmth
from fallback_ladder.rungs.engines.facts import Load

MIN_WEIGHT = 128
ASSUMED_RATE = 16_000.0  # weight a second, for a server that has not been seen to fall behind
RATE_WINDOW_SECONDS = 10.0
BEHIND_SECONDS = 5.0  # how long after a slow start a server is held to its measured rate
RAMP_SECONDS = 5.0  # how long after a climb the assumed rate takes to grow from nothing
KV_FULL = 0.95
FOREIGN_REQUEST_SECONDS = 5.0  # how long another client's request is assumed to hold its slot
UNKNOWN_LOAD = Load()


@dataclass(slots=True)
class Share:
    """This replica's place among those of one router."""

    rank: int = 0
    replicas: int = 1

    def of(self, room: int, holding: int) -> int:
        """Its part of `room`. A replica that holds nothing gets at least 1, so a small limit shuts none out."""
        part = (room + self.replicas - 1 - self.rank) // self.replicas
        return max(part, 1) if room > 0 and not holding else part


class Flight(Struct, eq=False):
    """One request on one server."""

    started: float
    weight: int  # the tokens that the server must still prefill, or MIN_WEIGHT if that is more
    buffered: bool  # the server may work on it without sending anything: it is not streamed, or may call a tool
    prefill_deadline: float  # until then the server may be reading its prompt, which advances no token counter
    first_token_deadline: float
    seen_queued: float | None = None  # for a buffered flight, the time of the last probe that found it queued
    seen_running: bool = False  # for a stream, the last probe found it out of the queue, though it has sent nothing
    counted: bool = False  # its weight has gone into the rate
    answering: bool = False  # its first output has arrived
    paused: bool = False  # the client is not reading
    visit: Visit | None = None  # for a long prompt


class Capacity:
    """One server, whichever rungs name its URL.

    - A request is waiting until its first token, and weighs what is not warm of its prompt. A buffered request gives
      no first token, so it is waiting while the server reports a queue that is long enough to hold it.
    - The queue is full when our waiting weight would take longer than the queue limit to clear, at the rate at which
      weight has lately been clearing. It is also full when other clients' waiting requests would take that long.
    - A sign of life is output, a passed canary, a token counter that advances, or KV cache use that rises. The last
      is the only sign that a long prompt gives while it is prefilled in chunks.
    """

    def __init__(self, share: Share) -> None:
        self.share = share
        self.load = UNKNOWN_LOAD
        self.flights: dict[Flight, None] = {}  # oldest first
        self.occupants: dict[Flight, Occupant] = {}  # those of them that have a claim
        self.low: dict[Flight, Occupant] = {}  # those of them whose priority is `low`
        self.occupancy = Occupancy()
        self.warmth = Warmth()
        self.last_opening = -math.inf  # when one of them last started or left, which lets the server's queue move up
        self.elsewhere = 0  # in flight from this router's other replicas
        self.canaries = 0
        self.waiting_weight = 0
        self.last_life = -math.inf
        self.quiet_since = -math.inf  # the last sign of life, or when an idle server got a request
        self.has_counter = False  # the server reports a token counter
        self._progress: float | None = None
        self._waiting_streams: dict[Flight, None] = {}
        self._waiting_buffered: dict[Flight, None] = {}
        self._cleared: deque[tuple[float, int]] = deque()  # (when, weight) of each request that stopped waiting
        self._cleared_weight = 0
        # A sliding maximum of (when it was seen, seconds waited). The first entry is the longest recent wait.
        self._longest_wait: deque[tuple[float, float]] = deque()
        self._peak = 0  # most requests of ours since the current probe began
        self._held_at_probe: int | None = None  # our requests at the last probe, if the server gave a count
        self._foreign = 0  # what the server holds beyond this replica's own requests

    def admit(self, flight: Flight) -> None:
        if not self.flights:
            self.quiet_since = flight.started
        self.flights[flight] = None
        self._peak = max(self._peak, len(self.flights) + self.canaries)
        if not flight.buffered or self.load.waiting is not None:
            self._start_waiting(flight)

    def output(self, flight: Flight, now: float) -> None:
        """A token or a whole answer arrived."""
        self.last_life = self.quiet_since = now
        if not flight.answering:
            flight.answering = True
            self._stop_waiting(flight, now, cleared=True)

    def release(self, flight: Flight, now: float) -> None:
        if not flight.answering:
            self._stop_waiting(flight, now, cleared=False)
        self.flights.pop(flight, None)
        if visit := flight.visit:
            flight.visit = None
            visit.warmth.end(visit, flight.answering, now)
        self.last_opening = now

    def alive(self, now: float) -> None:
        self.last_life = self.quiet_since = now

    def canary_started(self) -> None:
        self.canaries += 1
        self._peak = max(self._peak, len(self.flights) + self.canaries)

    def canary_ended(self) -> None:
        self.canaries -= 1

    def probe_started(self) -> None:
        self._peak = len(self.flights) + self.canaries

    def report(self, load: Load, now: float) -> None:
        """Take in what a probe read from the server's gauges."""
        earlier, self.load = self.load, load
        self.warmth.cache_tokens = load.cache_tokens
        if earlier.kv_usage is not None and (load.kv_usage or 0) > earlier.kv_usage:
            self.alive(now)
        if load.progress is not None:
            if self._progress is not None and load.progress > self._progress:
                self.alive(now)
            self._progress, self.has_counter = load.progress, True
        held = len(self.flights)
        reported = (load.running or 0) + (load.waiting or 0)
        self._held_at_probe = None if load.running is None else held
        self._foreign = max(0, reported - self._peak)
        waiting = max(0, (load.waiting or 0) - self.canaries)
        # Servers start requests in the order of arrival, so only our newest can be in the queue.
        newest = set(islice(reversed(self.flights), min(waiting, held)))
        for flight in self._waiting_streams:
            flight.seen_running = load.waiting is not None and flight not in newest
        ours_queued = min(held, math.ceil(waiting * held / max(reported, held, 1)))
        queued = [f for f in islice(reversed(self.flights), ours_queued) if f.buffered and not f.answering]
        for flight in self._waiting_buffered.keys() - queued:
            self._stop_waiting(flight, now, cleared=True)
        self._waiting_buffered.clear()
        self.waiting_weight = sum(flight.weight for flight in self._waiting_streams)
        for flight in reversed(queued):
            flight.seen_queued = now
            self._start_waiting(flight)
        if queued:
            self._note_wait(now - queued[-1].started, now)

    def forget_server(self) -> None:
        """It fell, and whatever comes back at this URL may be another server."""
        self.load, self._foreign, self._progress = UNKNOWN_LOAD, 0, None
        self.warmth = Warmth()
        self._cleared.clear()
        self._cleared_weight = 0

    def is_at_limit(self, limit: int) -> bool:
        """The room that was left at the last probe is divided among the replicas."""
        held = self._held_at_probe
        if held is None:  # the server gives no count, so each replica keeps to a fixed part
            return len(self.flights) >= min(self.share.of(limit, 0), limit - self.elsewhere)
        room = limit - held - max(self._foreign, self.elsewhere)
        return len(self.flights) >= held + self.share.of(room, held)

    def is_queue_full(self, queue_seconds: float, cold_since: float | None, now: float, without: int = 0) -> bool:
        if self._foreign and self._foreign_queue_seconds() > queue_seconds:
            return True
        if self._waiting_buffered and not self.load.waiting:
            self._assume_started(now - queue_seconds / 2, now)
        if (weight := self.waiting_weight - without) <= 0 or weight < queue_seconds * self._rate(now):
            return False
        if self._is_behind(queue_seconds / 2, now):
            return True
        warmth = 1.0 if cold_since is None else min(1.0, (now - cold_since) / RAMP_SECONDS)
        return weight >= queue_seconds * (ASSUMED_RATE * warmth / self.share.replicas)

    def waiting(self) -> Iterator[Flight]:
        return chain(self._waiting_streams, self._waiting_buffered)

    def is_queued(self, flight: Flight) -> bool:
        """Whether the flight may well be waiting in the server's queue."""
        if flight.buffered:
            return flight.seen_queued is not None and flight in self._waiting_buffered
        return flight in self._waiting_streams and not flight.seen_running and self.load.waiting != 0

    def _foreign_queue_seconds(self) -> float:
        """How long the requests that other clients have queued will take to start."""
        running, waiting = self.load.running, self.load.waiting
        if not (running and waiting):
            return 0.0
        theirs = waiting * max(0, self._foreign - self.elsewhere) / (running + waiting)
        return theirs / running * FOREIGN_REQUEST_SECONDS

    def _start_waiting(self, flight: Flight) -> None:
        (self._waiting_buffered if flight.buffered else self._waiting_streams)[flight] = None
        self.waiting_weight += flight.weight

    def _stop_waiting(self, flight: Flight, now: float, cleared: bool) -> None:
        waiting = self._waiting_buffered if flight.buffered else self._waiting_streams
        if flight not in waiting:
            return
        del waiting[flight]
        self.waiting_weight -= flight.weight
        if not flight.buffered:
            self._note_wait(now - flight.started, now)
        if cleared and not flight.counted:
            flight.counted, self.last_opening = True, now
            self._cleared.append((now, flight.weight))
            self._cleared_weight += flight.weight
            self._rate(now)

    def _assume_started(self, placed_before: float, now: float) -> None:
        """The last probe saw no queue, so older buffered requests are taken as started without waiting for the next."""
        while self._waiting_buffered and (oldest := next(iter(self._waiting_buffered))).started < placed_before:
            self._stop_waiting(oldest, now, cleared=True)

    def _rate(self, now: float) -> float:
        while self._cleared and self._cleared[0][0] < now - RATE_WINDOW_SECONDS:
            self._cleared_weight -= self._cleared.popleft()[1]
        return self._cleared_weight / RATE_WINDOW_SECONDS

    def _note_wait(self, wait: float, now: float) -> None:
        while self._longest_wait and self._longest_wait[-1][1] <= wait:
            self._longest_wait.pop()
        self._longest_wait.append((now, wait))
        while self._longest_wait[0][0] < now - BEHIND_SECONDS:
            self._longest_wait.popleft()

    def _is_behind(self, longest_allowed: float, now: float) -> bool:
        oldest = next(iter(self._waiting_streams), None)
        self._note_wait(now - oldest.started if oldest else 0.0, now)
        return self._longest_wait[0][1] > longest_allowed
