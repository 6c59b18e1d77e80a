"""One server, however many rungs name it: what it holds, whether it is full, and whether it shows signs of life."""

import math
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice, takewhile
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

from fallback_ladder.router.core.occupancy import Occupancy
from fallback_ladder.router.core.quota import Quota, Quotas, Span
from fallback_ladder.router.core.tenants import Account
from fallback_ladder.router.core.warmth import Visit, Warmth
from fallback_ladder.rungs.engines.facts import Load
from fallback_ladder.rungs.transport.failure import Failure

if TYPE_CHECKING:
    from fallback_ladder.router.core.endpoint import Endpoint

MIN_WEIGHT = 128
ASSUMED_RATE = 16_000.0  # weight a second, for a server that has not been seen to fall behind
RATE_WINDOW_SECONDS = 10.0
CURRENT_SECONDS = 0.02
BEHIND_SECONDS = 5.0  # how long after a slow start a server is held to its measured rate
RAMP_SECONDS = 5.0  # how long after a climb the assumed rate takes to grow from nothing
KV_FULL = 0.95
FOREIGN_REQUEST_SECONDS = 5.0  # how long another client's request is assumed to hold its slot
LAPSE_SECONDS = 5.0  # how long its last readings stand while it fails to give new ones
EXPLAINS_SECONDS = 1.1  # how recent output must be to explain a counter's advance
COOL_OFF_SECONDS = (0.1, 1.0, 30.0)  # after an overload error: the least, with no Retry-After, and the most
UNKNOWN_LOAD = Load()


class Holder(Protocol):
    """The request that a flight belongs to."""

    def can_yield(self, flight: "Flight", now: float) -> bool:
        """Whether its answer could go on elsewhere or later, if it were stopped now."""

    def stop(self, flight: "Flight", failure: Failure) -> bool:
        """Make the attempt fail in this way soon after, though not inside this call. False if it cannot be done now."""

    def move(self, flight: "Flight", failure: Failure, now: float) -> None:
        """Stop it, if another server could finish its answer."""


class Flight(Struct, eq=False):
    """One request on one server."""

    started: float
    weight: int  # the tokens that the server must still prefill, or MIN_WEIGHT if that is more
    buffered: bool  # the server may work on it without sending anything: it is not streamed, or may call a tool
    prefill_deadline: float  # until then the server may be reading its prompt, which advances no token counter
    first_token_deadline: float
    account: Account
    holder: Holder | None
    yields: int  # how often its request has yielded before
    is_yielding: bool = False
    asked_at: float = -math.inf  # when it last asked the other routers for a place
    seen_queued: float | None = None  # for a buffered flight, the time of the last probe that found it queued
    seen_running: bool = False  # for a stream, the last probe found it out of the queue, though it has sent nothing
    counted: bool = False  # its weight has gone into the rate
    answering: bool = False  # its first output has arrived
    paused: bool = False  # the client is not reading
    visit: Visit | None = None  # for a long prompt

    def can_yield(self, now: float) -> bool:
        return self.holder is not None and self.holder.can_yield(self, now)

    def stop(self, failure: Failure) -> bool:
        return self.holder is not None and self.holder.stop(self, failure)


class Server:
    """Plain data, which its prober and its requests feed. Asking it a question changes nothing.

    - A request is waiting until its first token, and weighs what is not warm of its prompt. A buffered request gives
      no first token, so it is waiting while the server reports a queue that is long enough to hold it.
    - The queue is full when our waiting weight would take longer than the queue limit to clear, at the rate at which
      weight has lately been clearing. It is also full when other clients' waiting requests would take that long.
    - A sign of life is output, a passed canary, a token counter that advances, or KV cache use that rises. The last
      is the only sign that a long prompt gives while it is prefilled in chunks.
    """

    def __init__(self, quotas: Quotas) -> None:
        self._quotas = quotas
        self.slots = Quota(quotas, "", Span.OPEN, is_whole=True, is_servers=True)  # it is named as the server is
        self.id = ""  # the same on every router: see `Endpoint.identity`
        self.endpoints: list[Endpoint] = []  # one for each rung that names it
        self.health_asked_at = math.inf  # when the first probe that it has yet to answer was sent
        self.probe_seconds = 0.0  # that an answer usually takes
        self.pace, self.gaps = 0.0, 0  # the usual seconds between a stream's tokens, and how many were timed
        self.load = UNKNOWN_LOAD
        self.load_asked_at = math.inf  # when the first reading that it has yet to give was asked for
        self.full_until = self.told_to_wait_until = -math.inf  # the second is by a Retry-After to this router
        self.blocked_since: float | None = None  # when a canary timed out, perhaps queued behind long requests
        self.flights: dict[Flight, None] = {}  # oldest first
        self.low: dict[Flight, None] = {}  # those of them whose priority is `low`
        self.occupancy = Occupancy()
        self.warmth = Warmth()
        self.unreported_visits: list[Visit] = []  # they began and ended between two reports
        self.last_opening = -math.inf  # when one of them last started or left, which lets the server's queue move up
        self.elsewhere = 0  # in flight from the other routers
        self.canaries = 0
        self.canary_started_at = -math.inf
        self.is_checked_early = False  # its next or present canary is for a short silence
        self.waiting_weight = 0
        self.last_life = -math.inf
        self.quiet_since = -math.inf  # the last sign of life, or when an idle server got a request
        self.has_counter = False  # the server reports a token counter
        self._progress: float | None = None
        self._read_at = -math.inf
        self._waiting_streams: dict[Flight, None] = {}
        self._waiting_buffered: dict[Flight, None] = {}
        self._cleared: deque[tuple[float, int]] = deque()  # (when, weight) of each request that stopped waiting
        self._cleared_weight = 0
        self._current_until = -math.inf  # until then, too little time has passed to matter to that weight
        # A sliding maximum of (when it was seen, seconds waited). The first entry is the longest recent wait.
        self._longest_wait: deque[tuple[float, float]] = deque()
        self._peak = 0  # most requests of ours since the current probe began
        self._elsewhere_at_probe = 0
        self._foreign = 0  # what the server holds beyond this replica's own requests

    def admit(self, flight: Flight) -> None:
        if not self.flights:
            self.quiet_since = flight.started
        self.flights[flight] = None
        self.slots.begin()
        self.occupancy.enter(flight.account, flight.started)
        if flight.account.claim.is_low:
            self.low[flight] = None
        if (held := len(self.flights) + self.canaries) > self._peak:
            self._peak = held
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
        del self.flights[flight]
        self.slots.end()
        self.low.pop(flight, None)
        self.occupancy.leave(flight.account, flight.is_yielding)
        flight.holder = None  # or the request would be left to the garbage collector
        if visit := flight.visit:
            flight.visit = None
            visit.warmth.end(visit, flight.answering, now)
            if flight.answering and not visit.is_reported and self._quotas.routers > 1:
                self.unreported_visits.append(visit)
        self.last_opening = now

    def alive(self, now: float) -> None:
        self.last_life = self.quiet_since = now

    def health_asked(self, now: float) -> None:
        self.health_asked_at = min(self.health_asked_at, now)

    def health_answered(self, seconds: float) -> None:
        self.health_asked_at = math.inf
        self.probe_seconds += (min(seconds, 1) - self.probe_seconds) / 8

    def canary_started(self, now: float) -> None:
        self.canary_started_at = now
        self.canaries += 1
        self._peak = max(self._peak, len(self.flights) + self.canaries)

    def canary_ended(self) -> None:
        self.canaries, self.is_checked_early = self.canaries - 1, False

    def cool_off(self, retry_after: float | None, now: float) -> None:
        """It said that it is overloaded."""
        least, unstated, most = COOL_OFF_SECONDS
        self.full_until = now + (unstated if retry_after is None else min(max(retry_after, least), most))
        if retry_after is not None:
            self.told_to_wait_until = self.full_until

    def load_asked(self, now: float) -> None:
        self._peak = len(self.flights) + self.canaries
        self.load_asked_at = min(self.load_asked_at, now)

    def report(self, load: Load, now: float) -> None:
        """Take in what a probe read from the server's gauges."""
        earlier, self.load, self.load_asked_at = self.load, load, math.inf
        self.warmth.cache_tokens = load.cache_tokens
        has_advanced = earlier.kv_usage is not None and (load.kv_usage or 0) > earlier.kv_usage
        if load.progress is not None:
            has_advanced |= self._progress is not None and load.progress > self._progress
            self._progress, self.has_counter = load.progress, True
        # Output since the last reading explains an advance, and tells more exactly when the server last worked.
        if has_advanced and self.last_life <= max(self._read_at, now - EXPLAINS_SECONDS):
            self.alive(now)
        self._read_at = now
        held = len(self.flights)
        reported = (load.running or 0) + (load.waiting or 0)
        self._elsewhere_at_probe = self.elsewhere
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

    def lapse(self, now: float) -> None:
        """Old readings would keep an idle server full, and an old counter would pass for one that has stopped."""
        if self.load is not UNKNOWN_LOAD:
            self.report(UNKNOWN_LOAD, now)
            self._progress, self.has_counter = None, False

    def forget(self) -> None:
        """It fell, and whatever comes back at this address may be another server."""
        self.load, self._foreign, self._progress, self.blocked_since = UNKNOWN_LOAD, 0, None, None
        self.warmth = Warmth()
        self._cleared.clear()
        self._cleared_weight = 0

    @property
    def is_shared(self) -> bool:
        """Whether it holds requests of other routers or clients."""
        return bool(self.elsewhere or self._foreign)

    def is_closed(self, now: float) -> bool:
        """Whether it is full in a way that ending one of its requests would not mend."""
        since = self.blocked_since
        return now < self.full_until or (since is not None and self.last_life < since)

    def is_at_limit(self, limit: int) -> bool:
        """A limit that is not the server's own, as while it warms up, is divided equally among the routers."""
        held, routers = len(self.flights), self._quotas.routers
        # What the last probe counted, less what the other routers have ended since.
        ended = self._elsewhere_at_probe - self.elsewhere
        counted = 0 if self.load.running is None else self._foreign - ended if ended > 0 else self._foreign
        if held + counted >= limit or held + self.elsewhere >= limit:
            return True
        return routers > 1 and (not self.slots.has_room if limit == self.slots.size else held * routers >= limit)

    def is_queue_full(self, queue_seconds: float, cold_since: float | None, now: float, without: int = 0) -> bool:
        if self._foreign and self._foreign_queue_seconds() > queue_seconds:
            return True
        if (
            now < self._current_until
            and self.waiting_weight * RATE_WINDOW_SECONDS < queue_seconds * self._cleared_weight
        ):
            return False  # what follows would only make the queue look shorter
        started = self._assumed_started(queue_seconds, now) if self._waiting_buffered else ()
        if (weight := self.waiting_weight - without - sum(flight.weight for flight in started)) <= 0:
            return False
        lapsed = takewhile(lambda entry: entry[0] < now - RATE_WINDOW_SECONDS, self._cleared)
        cleared = self._cleared_weight - sum(entry[1] for entry in lapsed)
        cleared += sum(flight.weight for flight in started if not flight.counted)
        if weight < queue_seconds * cleared / RATE_WINDOW_SECONDS:
            return False
        if self._is_behind(queue_seconds / 2, now):
            return True
        warmth = 1.0 if cold_since is None else min(1.0, (now - cold_since) / RAMP_SECONDS)
        return weight >= queue_seconds * (ASSUMED_RATE * warmth / self._quotas.routers)

    def advance(self, queue_seconds: float, now: float) -> None:
        """Make final what `is_queue_full` assumes of the time that has passed, so that asking it stays cheap."""
        if now < self._current_until:
            return
        self._current_until = now + CURRENT_SECONDS
        for flight in self._assumed_started(queue_seconds, now) if self._waiting_buffered else ():
            self._stop_waiting(flight, now, cleared=True)
        while self._cleared and self._cleared[0][0] < now - RATE_WINDOW_SECONDS:
            self._cleared_weight -= self._cleared.popleft()[1]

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

    def _assumed_started(self, queue_seconds: float, now: float) -> list[Flight]:
        """If the last probe saw no queue, older buffered requests are taken as started without waiting for the next."""
        flights = () if self.load.waiting else self._waiting_buffered
        return list(takewhile(lambda flight: flight.started < now - queue_seconds / 2, flights))

    def _note_wait(self, wait: float, now: float) -> None:
        while self._longest_wait and self._longest_wait[-1][1] <= wait:
            self._longest_wait.pop()
        self._longest_wait.append((now, wait))
        while self._longest_wait[0][0] < now - BEHIND_SECONDS:
            self._longest_wait.popleft()

    def _is_behind(self, longest_allowed: float, now: float) -> bool:
        oldest = next(iter(self._waiting_streams), None)
        longest = next((wait for seen, wait in self._longest_wait if seen >= now - BEHIND_SECONDS), 0.0)
        return max(longest, now - oldest.started if oldest else 0.0) > longest_allowed
