"""A replica's side of the rung: it keeps a worker process running, feeds it live answers and asks it questions."""

import asyncio
import os
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from fallback_ladder.models.child import child_environment
from fallback_ladder.rungs import sockets
from fallback_ladder.rungs.codec import dumps
from fallback_ladder.rungs.config import CacheRung, SimilarRung
from fallback_ladder.rungs.protocols.base import Json
from fallback_ladder.rungs.similar import messages
from fallback_ladder.rungs.similar.messages import Find, Found, Learn, Learned, LiveAnswer, Match, Setup, Status
from fallback_ladder.rungs.similar.pace import Pace, Reading

MAX_BACKLOG_BYTES = 32 * 2**20
_LOOKUP_SECONDS = 0.025  # for judging how many lookups can be waiting and still end in time
_PAUSE_SECONDS = 0.05
_RESTART_SECONDS = (0.5, 120.0)  # the first and the longest wait; each failure doubles it
_EXIT_SECONDS = 3
_SILENT_SECONDS = 60.0  # once it has started, a worker reports every few seconds


class Unavailable(Exception):
    """The worker is not running, or cannot use the model or the store."""


class Overloaded(Exception):
    """So many lookups are waiting that another would not end in time."""


def setup_of(ladder: str, rung: SimilarRung, cache: CacheRung) -> Setup:
    secret, url = rung.hash_key.get_secret_value() if rung.hash_key else "", cache.url and cache.url.get_secret_value()
    place = cache.path, url or None, cache.owner
    return Setup(ladder, rung.model, secret, *place, cache.ttl_seconds, cache.max_megabytes, rung.max_wrong)


class Similar:
    """No request ever waits for learning:

    - `learn` only adds to a backlog, and drops the answer if that is full.
    - The worker gets the backlog a few answers at a time, with pauses that hold it to its share of the CPU.
    - A worker that dies or hangs is started again, and reads what it had learned from the store.
    """

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.status = Status("its embedding model is being downloaded, converted or loaded")
        self.dropped = 0
        self._backlog: deque[LiveAnswer] = deque()
        self._backlog_bytes = self._being_learned = self._offered = 0
        self._writer: asyncio.StreamWriter | None = None
        self._lookups: deque[asyncio.Future[list[Match] | None]] = deque()

    @property
    def backlog(self) -> int:
        return len(self._backlog) + self._being_learned

    def adopt(self, setup: Setup) -> bool:
        """Take new settings, unless they need another worker."""
        if any(getattr(setup, name) != getattr(self.setup, name) for name in ("model", "secret", "path", "url")):
            return False
        if self._writer and setup != self.setup:
            messages.send(self._writer, setup)
        self.setup = setup
        return True

    def learn(self, key: bytes, tenant: str | None, body: Json, answer: bytes, rungs: Sequence[str]) -> None:
        self._offered += 1
        if self._backlog_bytes >= MAX_BACKLOG_BYTES:
            self.dropped += 1
            return
        self._backlog.append(live := LiveAnswer(key, tenant, dumps(body), answer, rungs, time.time()))
        self._backlog_bytes += live.size

    async def find(self, tenant: str | None, body: Json, seconds: float) -> list[Match]:
        """`seconds` is how long the caller will wait. Raises Unavailable or Overloaded."""
        if self._writer is None or self.status.problem:
            raise Unavailable
        if len(self._lookups) >= seconds / _LOOKUP_SECONDS:
            raise Overloaded
        lookup: asyncio.Future[list[Match] | None] = asyncio.get_running_loop().create_future()
        self._lookups.append(lookup)
        messages.send(self._writer, Find(tenant, dumps(body)))
        if (matches := await lookup) is None:
            raise Unavailable
        return matches

    async def run(self) -> None:
        """Cancel it to stop the worker."""
        delay, (first, longest) = 0.0, _RESTART_SECONDS
        while True:
            started = time.monotonic()
            try:
                await self._run_worker()
            except OSError as error:
                self.status = Status(f"its process cannot be started: {error}")
            delay = first if time.monotonic() - started > longest else min(max(2 * delay, first), longest)
            await asyncio.sleep(delay)

    async def _run_worker(self) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            process = _spawn(theirs)
            theirs.close()
            try:
                reader, writer = await asyncio.open_unix_connection(sock=ours.dup())
                await self._converse(reader, writer)
            finally:
                ours.close()
                await asyncio.to_thread(_end, process)

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        costs: asyncio.Queue[float] = asyncio.Queue()
        self._writer, feeding = writer, asyncio.create_task(self._feed(writer, costs))
        try:
            messages.send(writer, self.setup)
            message = await messages.receive(reader)  # a download may take any time
            while message:
                if isinstance(message, Found) and not (lookup := self._lookups.popleft()).done():
                    lookup.set_result(message.matches)
                elif isinstance(message, Learned):
                    costs.put_nowait(message.cpu_seconds)
                elif isinstance(message, Status):
                    self.status = message
                async with asyncio.timeout(_SILENT_SECONDS):
                    message = await messages.receive(reader)
        except TimeoutError:
            self.status = Status("its process hung, and is being restarted")
        finally:
            feeding.cancel()
            self._writer, self._being_learned = None, 0
            self.status = Status(self.status.problem or "its process ended, and is being restarted")
            while self._lookups:
                if not (lookup := self._lookups.pop()).done():
                    lookup.set_result(None)
            await sockets.abort(writer)

    async def _feed(self, writer: asyncio.StreamWriter, costs: asyncio.Queue[float]) -> None:
        pace = Pace(self._reading())
        while True:
            count = min(pace.allowance(began := self._reading()), len(self._backlog))
            if self.status.problem or not count:
                await asyncio.sleep(_PAUSE_SECONDS)
                continue
            batch = [self._backlog.popleft() for _ in range(count)]
            self._backlog_bytes -= sum(live.size for live in batch)
            self._being_learned = count
            messages.send(writer, Learn(batch))
            pace.charge(began, await costs.get())
            self._being_learned = 0

    def _reading(self) -> Reading:
        return Reading(time.monotonic(), time.process_time(), self._offered)


def _spawn(connection: socket.socket) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", f"{__package__}.worker"],
        stdin=connection.fileno(),
        stdout=subprocess.DEVNULL,  # llama.cpp's messages can quote its input
        stderr=subprocess.DEVNULL,
        env=child_environment(os.environ),
        start_new_session=True,  # out of reach of Ctrl-C: the router drains first
    )


def _end(process: subprocess.Popen[bytes]) -> None:
    """With its socket closed, a worker writes out what it has learned and exits."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_SECONDS)
    process.kill()
    process.wait()
