"""One HTTP request and its response, as an ASGI application sees them."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from starlette.types import ASGIApp, Message, Scope

from fallback_ladder.router.hosts.client_limits import INTERNAL_ERROR
from fallback_ladder.router.hosts.client_socket import ClientSocket
from fallback_ladder.router.http.errors import Headers
from fallback_ladder.rungs.opaque import Opaque

_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}".encode() for status in HTTPStatus}
_CONTROL_BYTES = bytes([*range(9), *range(10, 32), 127])  # all but the tab, which a header may hold

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listener:
    """What a connection needs from the server that accepted it."""

    app: ASGIApp
    root_path: str
    state: dict[str, Any]  # from the application's lifespan
    keep_alive_seconds: float
    unread_seconds: Callable[[], float]
    own_headers: Callable[[], Headers]  # for every response, such as the date
    connections: set[Any]  # the server waits for these two to empty as it stops
    tasks: set[Any]


class Exchange(Opaque):
    """The connection gives it the request's body, and it writes the response to the socket.

    - A response's head goes out in one write with the start of its body. A stream's events are never held.
    - While other requests are open, a whole answer is held until the end of the event loop's turn. The answers of one
      turn then go out together, which wakes their readers less often.
    - A body of no stated length is chunked. For an HTTP/1.0 client, closing the connection marks its end instead.
    - A response that is left unfinished closes the connection, so the client cannot take it for a whole one.
    - Once the client has gone, `send` does nothing and `receive` gives `http.disconnect`.
    """

    _scope: Scope
    keeps_alive: bool
    _socket: ClientSocket
    _listener: Listener
    _read_on: Callable[[], None]
    _on_end: Callable[[], None]
    body: bytes | bytearray = b""  # received, and not yet taken by the application
    has_whole_body: bool = False
    has_started: bool = False
    is_over: bool = False  # the response is complete, or the client has gone
    _task: asyncio.Task[None] | None = None
    _news: asyncio.Event | None = None  # most requests arrive whole, and never wait
    _has_news: bool = False
    _has_asked: bool = False
    _is_chunked: bool = False
    _may_have_body: bool = False
    _bytes_left: int | None = None  # of the response's stated length

    def start(self, loop: asyncio.AbstractEventLoop) -> None:
        self._task = loop.create_task(self._run())
        self._listener.tasks.add(self._task)

    def add_body(self, part: bytes) -> None:
        if not self.body:
            self.body = part  # no copy is made of a part that the application takes before the next comes
        else:
            self.body = self.body if type(self.body) is bytearray else bytearray(self.body)
            self.body += part
        self._notify()

    def end_body(self) -> None:
        self.has_whole_body = True
        self._notify()

    def end(self) -> None:
        self.is_over, self.body = True, b""
        self._notify()

    async def receive(self) -> Message:
        if not self._socket.is_reading:
            self._read_on()
        while not (self._has_news or self.is_over):
            if self._news is None:
                self._news = asyncio.Event()
                self._ask_for_body()
            self._news.clear()
            await self._news.wait()
        if self.is_over:
            return {"type": "http.disconnect"}
        body, self.body, self._has_news = bytes(self.body), b"", False
        return {"type": "http.request", "body": body, "more_body": not self.has_whole_body}

    async def send(self, message: Message) -> None:
        socket = self._socket
        if socket.unblocked:
            await socket.unblocked.wait()
        if self.is_over:
            return
        if not self.has_started:
            socket.write_soon(self._head(message["status"], message.get("headers", ())))
            return
        body, has_more = message.get("body", b""), message.get("more_body")
        if self._is_chunked:
            chunk = b"%x\r\n%b\r\n" % (len(body), body) if body else b""
            socket.write(chunk if has_more else chunk + b"0\r\n\r\n")
        elif self._may_have_body:
            self._write_unchunked(body, has_more)
        if not has_more:
            self.end()
            self._on_end()

    async def _run(self) -> None:
        try:
            await self._listener.app(self._scope, self.receive, self.send)
        except Exception:
            log.exception("A request failed inside the router")
        finally:
            self._listener.tasks.discard(self._task)
            if not self.is_over:
                self._socket.write(b"" if self.has_started else INTERNAL_ERROR)
                self._socket.close()

    def _head(self, status: int, given: Headers) -> bytes:
        lines = [_STATUS_LINES.get(status) or b"HTTP/1.1 %d " % status]
        lines += map(b": ".join, [*self._listener.own_headers(), *given])
        named = dict(given)
        if not self.has_whole_body and self._holds_body_back():
            self.keeps_alive = False  # what comes next could be that body after all, or another request
        if named.get(b"connection") == b"close":
            self.keeps_alive = False
        elif not self.keeps_alive:
            lines.append(b"connection: close")
        self._may_have_body = self._scope["method"] != "HEAD" and status not in (204, 304)
        if b"content-length" in named:
            self._bytes_left = int(named[b"content-length"])
        elif self._may_have_body and self._scope["http_version"] != "1.0":
            self._is_chunked = True
            lines.append(b"transfer-encoding: chunked")
        head = b"\r\n".join(lines)
        if len(head) - len(head.translate(None, _CONTROL_BYTES)) != 2 * (len(lines) - 1):
            raise ValueError("a response header holds a line break or another control character")
        self.has_started = True
        return head + b"\r\n\r\n"

    def _write_unchunked(self, body: bytes, has_more: bool | None) -> None:
        if self._bytes_left is not None:
            self._bytes_left -= len(body)
            if self._bytes_left < 0 or (self._bytes_left and not has_more):
                raise ValueError("a response's body is not as long as its content-length says")
        if has_more or len(self._listener.tasks) <= 1:
            self._socket.write(body)
        else:
            self._socket.write_soon(body)

    def _ask_for_body(self) -> None:
        if not (self.has_whole_body or self.has_started) and self._holds_body_back():
            self._has_asked = True
            self._socket.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _holds_body_back(self) -> bool:
        """A client that sent `expect: 100-continue` does, until it is asked."""
        expected = [value.lower() for name, value in self._scope["headers"] if name == b"expect"]
        return b"100-continue" in expected and not self._has_asked

    def _notify(self) -> None:
        self._has_news = True
        if self._news:
            self._news.set()
