"""The fleet, as one router's routes and hosts use it."""

import asyncio
import logging
import time
from collections import Counter
from contextlib import suppress

from fallback_ladder.router.fleet import alerts, drains, earlier, status
from fallback_ladder.router.fleet.carrier import Carrier
from fallback_ladder.router.fleet.link import Link
from fallback_ladder.router.fleet.member import SETTLE_SECONDS
from fallback_ladder.router.fleet.peers import Peer
from fallback_ladder.router.fleet.sharing import Local, Sharing
from fallback_ladder.router.live.drains import Drain
from fallback_ladder.router.observe import usage
from fallback_ladder.router.observe.counters import Counts
from fallback_ladder.router.observe.journal import Journal
from fallback_ladder.router.observe.view import Json, add_spend
from fallback_ladder.rungs.cache.entry import CacheError
from fallback_ladder.rungs.config import Source

_FRESH_SECONDS = 0.5  # how long status, metrics and usage wait for the others' latest figures
_TAKE_OVER_SECONDS = 5.0

log = logging.getLogger(__name__)


class Fleet:
    def __init__(
        self, local: Local, source: Source | None, hosts: Carrier | None, group: str, counts: Counts, journal: Journal
    ) -> None:
        """`hosts` is the carrier that the host has for its `group` of replicas, if it has any."""
        self._local, self._source, self._group = local, source, group
        self.link = Link(source, hosts, lambda: local.settings.store_url)
        self.sharing = Sharing(local, self.link, group, counts, journal)
        self.member = self.sharing.member
        self._tasks: list[asyncio.Task[None]] = []
        if local.settings.store_url:
            local.registry.ladders.quotas.assume_others()

    async def join(self) -> None:
        """Learn what is saved, before the first probes."""
        if self.link.file and not self.link.uses_file:  # it may have been in use until this start
            with suppress(CacheError):
                self.member.take_over(await self.link.file.read())
        tried = asyncio.Event()
        self._tasks += map(asyncio.create_task, (self.member.run(), self._take_over(tried)))
        await self.member.exchange()
        await tried.wait()

    async def take_part(self) -> None:
        """Get a part of every limit, before the first request."""
        member, deadline = self.member, time.monotonic() + SETTLE_SECONDS
        if member.problem:
            self.sharing.follow(None)
            return
        await member.exchange()
        if self._local.registry.ladders.quotas.has_limits and member.peers.live:
            await member.settle()
        while self.sharing.is_agreeing and member.problem is None and time.monotonic() < deadline:
            await member.exchange()

    async def leave(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._tasks:
            await self.member.leave()
        await self.link.close()
        await self.sharing.alerts.close()
        self.sharing.meter.log()

    async def status(self) -> Json:
        add_spend(ladders := await self._refresh(), self._local.registry.ladders)
        return self._status(ladders, self.member.peers.live)

    async def metrics(self) -> tuple[Counts, Json]:
        """The counts and the status of this router's own replicas, so that a sum over routers counts nothing twice."""
        ladders, totals = await self._refresh(), Counter(self.sharing.activity.counts)
        replicas = [peer for peer in self.member.peers if self._group and peer.report.group == self._group]
        for peer in replicas:
            totals.update(peer.whole().tables.counts)
        return dict(totals), self._status(ladders, [peer for peer in replicas if peer.is_live])

    async def usage(self, month: str) -> list[Json]:
        await self._refresh()
        others = (peer.whole().tables.usage for peer in self.member.peers)
        return usage.rows([self.sharing.activity.usage, *others], month)

    async def drains(self) -> list[tuple[Drain, Drain]]:
        """Each as it is saved, and as this file names it. Another router may have just changed them."""
        await self._refresh()
        return self._local.registry.drains

    async def change_drains(self, started: list[Drain], ended: list[Drain]) -> str | None:
        """Returns once every router has the change, with the reason if it could not be saved."""
        drains.change(self.member.values, started, ended)
        self._local.registry.use_drains(drains.in_force(self.member.values))
        await self.member.settle()
        return self.member.problem or self.member.unsaved

    async def _refresh(self) -> Json:
        ladders = self.sharing.look()
        if self.member.problem:
            return ladders
        await self.member.exchange(_FRESH_SECONDS)
        return self.sharing.look()

    def _status(self, ladders: Json, others: list[Peer]) -> Json:
        member, own = self.member, self.sharing.describe()
        others = [] if member.problem else others  # their figures would be old
        for name, ladder in ladders.items():
            ladder["alert"] = alerts.is_raised(member.values, name)
        fleet = status.view_fleet(own, member, self.link.describe(), self._local.scrub)
        present = [drain for _, drain in self._local.registry.drains]
        merged = status.merge(own, ladders, others, present, self.sharing.activity.history)
        limits = status.view_limits(self._local.registry.ladders.tenants)
        return merged | {"isolated": member.problem is not None, "fleet": fleet, "limits": limits}

    async def _take_over(self, tried: asyncio.Event) -> None:
        while True:
            try:
                return await earlier.take_over(self.member.values, self._local.settings, self._source)
            except CacheError as error:
                if not (tried.is_set() or self._local.settings.store_url):
                    log.warning("The drains and alerts that an earlier release saved cannot be read: %s", error)
            finally:
                tried.set()
            await asyncio.sleep(_TAKE_OVER_SECONDS)
