"""Opening connections to model servers, and keeping them for reuse."""

import asyncio
import logging
import math
import socket
import ssl
from collections import OrderedDict
from functools import cache, partial
from typing import Any, cast

import aiohappyeyeballs

from fallback_ladder.rungs.transport.connection import Address, Connection
from fallback_ladder.rungs.transport.failure import Failure, Kind, from_failed_connect

MAX_IDLE = 512
_IDLE_SECONDS = 3  # checked every second, so none is idle for more than 4 s; servers close theirs after 5
_NAME_SECONDS = 10  # how long a host's addresses are kept
_NO_REUSE_SECONDS = 600
_WARNING_SECONDS = 60
# A node that vanishes sends no reset, so the kernel has to notice: in about 7 s to connect, 19 s once connected.
_TCP_OPTIONS = {"TCP_SYNCNT": 2, "TCP_KEEPIDLE": 10, "TCP_KEEPALIVE": 10, "TCP_KEEPINTVL": 3, "TCP_KEEPCNT": 3}

log = logging.getLogger(__name__)


class Pools:
    """The router's own calls have pools of their own, so they never share a connection with a tenant."""

    def __init__(self) -> None:
        trusted()  # the certificates are read now, while there are surely files to spare
        self.completions = Connections()
        self.probes = Connections(max_idle=4 * MAX_IDLE)  # an endpoint keeps two: for its health and for its load
        self.fresh = Connections(max_idle=0)  # for canaries and repeated probes, which must test a new connection

    async def close(self) -> None:
        for pool in (self.completions, self.probes, self.fresh):
            pool.close()


class Connections:
    """A pool of connections.

    - Only the tenant that opened a connection reuses it, so a server that repeats a response cannot hand it to another.
    - A server that has sent stray bytes gets a new connection for each request, for ten minutes.
    - At most `max_idle` are idle, over all servers and tenants. The one that has been idle longest is closed first.
    """

    def __init__(self, max_idle: int = MAX_IDLE) -> None:
        self.max_idle = max_idle
        self._loop = asyncio.get_running_loop()
        # Both hold every idle connection, oldest first.
        self._idle_since: OrderedDict[Connection, float] = OrderedDict()
        self._idle: dict[tuple[Address, str | None], dict[Connection, None]] = {}
        self._no_reuse_until: dict[Address, float] = {}
        self._names: dict[Address, tuple[float, asyncio.Task[Any]]] = {}
        self._warned_at = -math.inf
        self._timer = self._loop.call_later(1, self._prune)

    def reuse(self, address: Address, tenant: str | None = None) -> Connection | None:
        idle = self._idle.get((address, tenant))
        while idle:
            connection, _ = idle.popitem()
            del self._idle_since[connection]
            if connection.is_reusable and address not in self._no_reuse_until:
                return connection
            connection.close()
        return None

    def is_connected_since(self, address: Address, moment: float) -> bool:
        """Whether an idle connection has been open since then, which shows that the same process is still there."""
        return any(one.opened_at <= moment and one.is_reusable for one in self._idle.get((address, None), ()))

    async def open(self, address: Address, tenant: str | None = None) -> Connection:
        """Raises Failure."""
        tls: dict[str, Any] = {"ssl": trusted(), "server_hostname": address.host} if address.is_tls else {}
        protocol = partial(Connection, address, tenant, self._stop_reusing)
        try:
            found = await asyncio.shield(self._resolve(address))
            opened = await aiohappyeyeballs.start_connection(found, happy_eyeballs_delay=0.25, socket_factory=_socket)
            return (await self._loop.create_connection(protocol, sock=opened, **tls))[1]
        except OSError as error:
            self._names.pop(address, None)
            raise self._noted(from_failed_connect(error)) from None

    def keep(self, connection: Connection) -> None:
        """The end of its response may still be on the way, as after a stream's [DONE], so `reuse` judges it."""
        self._idle_since[connection] = self._loop.time()
        self._idle.setdefault((connection.address, connection.tenant), {})[connection] = None
        if len(self._idle_since) > self.max_idle:
            self._close_oldest()

    def close(self) -> None:
        self._timer.cancel()
        while self._idle_since:
            self._close_oldest()

    def _noted(self, failure: Failure) -> Failure:
        if failure.kind is Kind.OURS and self._loop.time() - self._warned_at >= _WARNING_SECONDS:
            self._warned_at = self._loop.time()
            log.warning("A model server could not be called, and is not to blame: %s", failure.summary)
        return failure

    def _close_oldest(self) -> None:
        connection, _ = self._idle_since.popitem(last=False)
        del self._idle[connection.address, connection.tenant][connection]
        connection.close()

    def _stop_reusing(self, address: Address) -> None:
        if address not in self._no_reuse_until:
            log.warning("%s:%s sent bytes that answer no request; its connections are not reused", *address[:2])
        self._no_reuse_until[address] = self._loop.time() + _NO_REUSE_SECONDS

    def _resolve(self, address: Address) -> asyncio.Task[Any]:
        if address not in self._names:
            lookup = asyncio.ensure_future(self._loop.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM))
            # If every caller has been cancelled, asyncio would log the lookup's error as never retrieved.
            lookup.add_done_callback(lambda done: done.cancelled() or done.exception())
            self._names[address] = (self._loop.time(), cast(asyncio.Task[Any], lookup))
        return self._names[address][1]

    def _prune(self) -> None:
        now = self._loop.time()
        while self._idle_since and now - next(iter(self._idle_since.values())) >= _IDLE_SECONDS:
            self._close_oldest()
        self._idle = {key: idle for key, idle in self._idle.items() if idle}
        self._names = {address: entry for address, entry in self._names.items() if now - entry[0] < _NAME_SECONDS}
        self._no_reuse_until = {address: until for address, until in self._no_reuse_until.items() if now < until}
        self._timer = self._loop.call_later(1, self._prune)


@cache
def trusted() -> ssl.SSLContext:
    return ssl.create_default_context()


def _socket(address: aiohappyeyeballs.AddrInfoType) -> socket.socket:
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for name, value in _TCP_OPTIONS.items():
        if hasattr(socket, name):
            made.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return made
