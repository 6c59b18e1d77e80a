"""One router's exchanges with its fleet. They run in the background, and no request for an answer waits for one."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from msgspec.structs import replace

from fallback_ladder.router.core.pooling import interval
from fallback_ladder.router.fleet import values
from fallback_ladder.router.fleet.carrier import Carrier, Mark, Reply
from fallback_ladder.router.fleet.messages import Report, Tables, decode, encode
from fallback_ladder.router.fleet.peers import Peers
from fallback_ladder.rungs.cache.entry import CacheError

# A router's reports take these many entries in turn. The first is whole, and each of the rest has only what changed.
SLOTS = 30
RETRY_SECONDS = 1.0
SETTLE_SECONDS = 2.0
_PREFIX = "router/"
_POLL_SECONDS = 0.03

log = logging.getLogger(__name__)


class Router(Protocol):
    """What a member reports on, and tells of the others."""

    def report(self) -> Report: ...

    def hear(self, report: Report, is_new: bool, is_past: bool) -> None:
        """Take in another's news. `is_new` if that router has just joined, and `is_past` if this one has."""

    def follow(self, own: Report | None) -> bool:
        """An exchange has ended, with None if it failed. Returns whether there is something to report at once."""

    def forget(self, tables: Tables) -> None:
        """An archive now counts these."""


class Member:
    def __init__(self, router: Router, carrier: Carrier, now: Callable[[], float]) -> None:
        self.id = os.urandom(6).hex()
        self.peers, self.values = Peers(), values.Values()
        self.problem: str | None = None  # why the last exchange failed
        self.unsaved: str | None = None  # why it would not outlast the carrier
        self.has_read = False  # all that is saved
        self._router, self._carrier, self._now = router, carrier, now
        self._mark, self._number, self.slot = Mark(), 0, 0
        self._stored: Tables | None = None  # what the carrier is known to have of ours
        self._acknowledged = Tables()
        self._replaced: set[str] = set()  # routers whose entries are to be deleted
        self._asks = False
        self._failing_since = 0.0
        self._is_due = asyncio.Event()
        self._next: asyncio.Future[None] = asyncio.Future()

    @property
    def away_seconds(self) -> float | None:
        return time.monotonic() - self._failing_since if self.problem else None

    @property
    def has_joined(self) -> bool:
        return self._mark.stamp > 0

    async def run(self) -> None:
        while True:
            self._is_due.clear()
            done, self._next, is_urgent = self._next, asyncio.Future(), False
            try:
                is_urgent = await self.exchange_now()
            except Exception:
                log.exception("Could not report to the other routers")
            finally:
                done.set_result(None)
            if not is_urgent:
                with suppress(TimeoutError):
                    async with asyncio.timeout(RETRY_SECONDS if self.problem else interval(len(self.peers.live) + 1)):
                        await self._is_due.wait()
            await asyncio.sleep(0)

    async def exchange(self, patience: float | None = None) -> None:
        """Wait for the next exchange, which then starts at once."""
        self._is_due.set()
        await asyncio.wait([self._next], timeout=patience)

    async def settle(self) -> None:
        """Wait until every live router has acted on all that this one knows, or has had time to."""
        self._asks = True
        await self.exchange()
        if self.problem is None and self.values.unstored():
            await self.exchange()
        stamp, deadline = self._mark.stamp, time.monotonic() + SETTLE_SECONDS
        while self.problem is None and time.monotonic() < deadline:
            if all(peer.report.read >= stamp for peer in self.peers.live):
                return
            await asyncio.sleep(_POLL_SECONDS)
            await self.exchange()

    async def leave(self) -> None:
        """Make a last report. Call it once `run` has ended."""
        with suppress(TimeoutError):
            async with asyncio.timeout(SETTLE_SECONDS):
                await self.exchange_now()
                if self.problem is None and (self.values.unstored() or self._stored is None):
                    await self.exchange_now()

    def take_over(self, reply: Reply) -> None:
        """Carry on from what another carrier holds."""
        self.peers.stamp = self.peers.stamp or reply.stamp
        for name, content, stamp in reply.entries:
            if name.startswith(values.PREFIX):
                self.values.read(name, content, is_stored=False)
            elif report := decode(content):
                self.peers.read(report, stamp, self._now(), content, is_stored=False)

    def hand_over(self, tables: Tables) -> None:
        """These have left this router's reports, and will not change again."""
        report = Report(id=f"{self.id}-{self._number}", time=self._now(), tables=tables)
        self.peers.read(report, self.peers.stamp, self._now(), is_stored=False)
        self._stored = None

    async def exchange_now(self) -> bool:
        """Not while `run` runs. Returns whether another is due at once."""
        own, self._number = self._router.report(), self._number + 1
        own = replace(own, id=self.id, number=self._number, read=self._mark.stamp, asks=self._asks)
        self.slot, self._asks = (self.slot + 1) % SLOTS if self._stored else 0, False
        name = f"{_PREFIX}{self.id}/{self.slot}"
        message = own.since(self._stored) if self.slot and self._stored else own
        # What is not ours is written only just after reading, or it might replace something later.
        repairs = self._repairs() if self.has_joined and self.problem is None else {}
        self._stored = None
        try:
            reply = await self._carrier.exchange({name: encode(message)} | repairs, self._mark)
        except CacheError as error:
            if self.problem is None:
                self._failing_since = time.monotonic()
                log.warning("This router has lost touch with its fleet, and keeps to its part of each limit: %s", error)
            self.problem = str(error)
            self._router.follow(None)
            return False
        if reply.unsaved and not self.unsaved:
            log.warning("Drains, alerts, spend and usage are not being saved: %s", reply.unsaved)
        self.problem, self.unsaved, self.has_read = None, reply.unsaved, self.has_read or not reply.is_partial
        self._stored = own.tables if message.is_whole or not reply.is_whole else None
        is_asked = self._read(reply, repairs)
        self._mark = Mark(name, reply.stamp)
        if self.id in self.peers.archived:  # it was out of touch for so long that it was taken for dead
            self._router.forget(self._acknowledged)
            self._replaced.add(self.id)
            self.id, self._stored, self._acknowledged = os.urandom(6).hex(), None, Tables()
            return True
        self._acknowledged = own.tables
        return self._router.follow(own) or is_asked or self._stored is None or bool(self.values.unstored())

    def _repairs(self) -> dict[str, bytes | None]:
        deleted = {f"{_PREFIX}{name}/{slot}": None for name in self._replaced for slot in range(SLOTS)}
        relayed = {f"{_PREFIX}{report.id}/0": encode(report) for report in self.peers.unstored()}
        return {**deleted, **relayed, **self.values.unstored()}

    def _read(self, reply: Reply, written: dict[str, bytes | None]) -> bool:
        """Returns whether another router asks for a report."""
        peers, now, is_asked = self.peers, self._now(), False
        peers.begin(reply.stamp, reply.is_whole)
        if reply.is_whole:
            self.values.forget_stored()
        for name, content, stamp in (*reply.entries, *((*entry, reply.stamp) for entry in written.items())):
            if content is None:
                self._replaced.discard(name.split("/")[1])
            elif name.startswith(values.PREFIX):
                self.values.read(name, content)
            elif (report := decode(content)) is None:
                continue
            elif report.id == self.id:
                # An earlier report of ours has arrived late, or another router has written it again.
                self._stored = self._stored if reply.is_whole else None
            else:
                is_new = report.id not in peers.by_id
                if peers.read(report, stamp, now, content):
                    self._router.hear(report, is_new, is_past=not self.has_joined)
                    is_asked |= report.asks
        self._replaced |= peers.end()
        return is_asked
