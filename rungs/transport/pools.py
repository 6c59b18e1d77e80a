"""Connections to model servers. None of them has a timeout: the router's own clock sets every deadline."""

import asyncio
import socket
import ssl
from collections import defaultdict, deque
from functools import cache
from typing import Any, cast

import aiohappyeyeballs
import aiohttp

from fallback_ladder.rungs.transport.connection import Address, Connection
from fallback_ladder.rungs.transport.failure import from_failed_connect

_IDLE_SECONDS = 4  # servers close an idle connection after 5
_NAME_SECONDS = 10  # how long a host's addresses are kept
# A node that vanishes sends no reset, so the kernel has to notice: in about 7 s to connect, 19 s once connected.
_TCP_OPTIONS = {"TCP_SYNCNT": 2, "TCP_KEEPIDLE": 10, "TCP_KEEPALIVE": 10, "TCP_KEEPINTVL": 3, "TCP_KEEPCNT": 3}


class Pools:
    def __init__(self) -> None:
        self.completions = Connections()
        self.probes = _session(reuse=True)
        self.fresh = _session(reuse=False)

    async def close(self) -> None:
        self.completions.close()
        for session in (self.probes, self.fresh):
            await session.close()


async def read_up_to(response: aiohttp.ClientResponse, limit: int) -> bytes:
    """The body, or as much of it as shows that it is longer than `limit`."""
    content = response.content
    body = await content.readany()
    if content.at_eof():
        return body
    parts, size = [body], len(body)
    while size <= limit and (part := await content.readany()):
        parts.append(part)
        size += len(part)
    return b"".join(parts)


def _session(reuse: bool) -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(
        limit=0,
        force_close=not reuse,
        keepalive_timeout=_IDLE_SECONDS if reuse else None,
        socket_factory=_socket,
        ssl=trusted(),
    )
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(total=None),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


class Connections:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._idle: dict[tuple[Address, str | None], deque[Connection]] = defaultdict(deque)
        self._names: dict[Address, tuple[float, asyncio.Task[Any]]] = {}
        self._timer = self._loop.call_later(1, self._prune)

    def reuse(self, address: Address, tenant: str | None = None) -> Connection | None:
        """Only that tenant's own, so that a server that repeats a response cannot hand it to another."""
        idle = self._idle[address, tenant]
        while idle:
            if (connection := idle.pop()).is_reusable:
                return connection
            connection.close()
        return None

    async def open(self, address: Address, tenant: str | None = None) -> Connection:
        tls: dict[str, Any] = {"ssl": trusted(), "server_hostname": address.host} if address.is_tls else {}
        try:
            found = await asyncio.shield(self._resolve(address))
            opened = await aiohappyeyeballs.start_connection(found, happy_eyeballs_delay=0.25, socket_factory=_socket)
            return (await self._loop.create_connection(lambda: Connection(address, tenant), sock=opened, **tls))[1]
        except OSError as error:
            self._names.pop(address, None)
            raise from_failed_connect(error) from None

    def keep(self, connection: Connection) -> None:
        """The end of its response may still be on the way, as after a stream's [DONE]."""
        connection.idle_since = self._loop.time()
        self._idle[connection.address, connection.tenant].append(connection)

    def close(self) -> None:
        self._timer.cancel()
        for idle in self._idle.values():
            while idle:
                idle.pop().close()

    def _resolve(self, address: Address) -> asyncio.Task[Any]:
        if address not in self._names:
            lookup = asyncio.ensure_future(self._loop.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM))
            lookup.add_done_callback(lambda done: done.cancelled() or done.exception())  # its askers may have left
            self._names[address] = (self._loop.time(), cast(asyncio.Task[Any], lookup))
        return self._names[address][1]

    def _prune(self) -> None:
        now = self._loop.time()
        self._names = {address: entry for address, entry in self._names.items() if now - entry[0] < _NAME_SECONDS}
        for key, idle in list(self._idle.items()):
            while idle and now - idle[0].idle_since >= _IDLE_SECONDS - 1:
                idle.popleft().close()
            if not idle:
                del self._idle[key]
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
