"""An HTTP port that can die like a killed process and come back at the same number."""

import asyncio
import socket
import sys
from collections.abc import Awaitable, Callable

from aiohttp import web

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

_IDLE_SECONDS = 5  # vLLM's keep-alive
_MAX_BODY_BYTES = 32 * 1024 * 1024


class Listener:
    def __init__(self, handler: Handler, host: str, port: int) -> None:
        self.host, self.port = host, port
        self._handler = handler
        self._http: web.Server | None = None
        self._server: asyncio.Server | None = None
        self._held: socket.socket | None = None

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"

    async def open(self) -> None:
        if self._server is not None:
            return
        loop = asyncio.get_running_loop()
        if self._http is None:
            self._http = web.Server(
                self._handle, handler_cancellation=True, access_log=None, keepalive_timeout=_IDLE_SECONDS
            )
        sock, self._held = self._held or self._bind(), None
        self._server = await loop.create_server(self._http, sock=sock, backlog=2048)

    def kill(self) -> None:
        """Refuse new connections and cut the open ones."""
        self.stop_listening()
        self._cut_connections()

    def stop_listening(self) -> None:
        """Refuse new connections, and any further request on an open one."""
        if self._server is None:
            return
        self._server.close()
        self._server = None
        # Holding the port keeps others from being given it. Only Linux still refuses connections to a held port.
        if sys.platform == "linux":
            self._held = self._bind()

    async def close(self) -> None:
        if self._server is not None:
            self._server.close()
            self._server = None
        self._cut_connections()
        if self._held is not None:
            self._held.close()
            self._held = None
        if self._http is not None:
            await self._http.shutdown(1)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        # A connection accepted just before a kill is not yet in the list that the kill went through.
        if self._server is None and request.transport is not None:
            request.transport.abort()
            return web.Response(status=503)
        return await self._handler(request.clone(client_max_size=_MAX_BODY_BYTES))

    def _cut_connections(self) -> None:
        for connection in self._http.connections if self._http else ():
            if connection.transport is not None:
                connection.transport.abort()

    def _bind(self) -> socket.socket:
        sock = socket.socket(socket.AF_INET6 if ":" in self.host else socket.AF_INET)
        try:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind((self.host, self.port))
        except OSError:
            sock.close()
            raise
        self.port = sock.getsockname()[1]
        return sock
