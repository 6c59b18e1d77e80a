"""The HTTP/1.1 server for one client's connection: httptools' parser on a bare asyncio transport.

It takes the place of uvicorn's own, which has none of `client_limits` and costs more CPU for each request; the
benchmark's `savings` part measures it.
"""

import asyncio
import math
from collections import deque
from operator import itemgetter
from typing import Any, cast
from urllib.parse import unquote

import httptools

from fallback_ladder.router.hosts import client_limits as limits
from fallback_ladder.router.hosts.client_socket import ClientSocket
from fallback_ladder.router.hosts.exchange import Exchange, Listener
from fallback_ladder.router.http.body import UPLOAD_SECONDS
from fallback_ladder.router.http.errors import Headers

_VALUE = itemgetter(1)  # of a header


class ClientConnection(asyncio.Protocol):
    """It runs one request at a time. Those that are pipelined behind it wait, in order.

    - A new connection has `HEAD_SECONDS` to send a whole head, as has an idle one from the first byte that it sends.
    - It reads a little ahead of the application, so that a hang-up reaches the running request.
    - What is left of a body is read and dropped once its request has been answered, since most clients send it all
      before they read. Trailers are dropped too.
    - Bytes that are not a request end the connection, but only after the requests before them have been answered.
    - An `Upgrade` header is ignored, and header values are made valid UTF-8, which Ray Serve assumes.
    """

    def __init__(self, listener: Listener) -> None:
        self._listener, self._loop = listener, asyncio.get_running_loop()
        self._parser = self._new_parser()
        self._url = self._scope_url = b""
        self._headers: Headers = []
        self._head_bytes = 0  # received since a head, a piece of body or a whole request was last parsed
        self._running: Exchange | None = None  # or else the last that ran
        self._latest: Exchange  # the one whose body is arriving
        self._pipeline: deque[tuple[int, Exchange]] = deque()  # each with `_received` as it was at its head
        self._received = 0  # in bytes
        self._dropped: int | None = None  # bytes since the parser was stopped, if it has been
        self._answered_at = 0.0  # of a request whose body is still arriving
        self._may_linger = True
        self._is_idle = False  # nothing has arrived since the last request and its response ended
        self._deadline = math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf

    def close_when_idle(self) -> None:
        self._may_linger = False
        if self._running and not self._running.is_over:
            self._running.keeps_alive = False
        else:
            self._socket.close()

    # The event loop calls these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        listener = self._listener
        self._socket = ClientSocket(cast(asyncio.Transport, transport), listener.unread_seconds)
        self._common_scope: dict[str, Any] = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "scheme": "https" if transport.get_extra_info("sslcontext") else "http",
            "server": _host_and_port(transport.get_extra_info("sockname")),
            "client": _host_and_port(transport.get_extra_info("peername")),
            "root_path": listener.root_path,
        }
        listener.connections.add(self)
        self._close_after(limits.HEAD_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        self._listener.connections.discard(self)
        self._socket.note_lost()
        if self._timer:
            self._timer.cancel()
        if self._running:
            self._running.end()
            del self._latest
        # Each of these refers back to the connection, which would otherwise be left to the garbage collector.
        self._running = self._timer = self._parser = None
        self._pipeline.clear()

    def pause_writing(self) -> None:
        self._socket.note_blocked()

    def resume_writing(self) -> None:
        self._socket.note_unblocked()

    def eof_received(self) -> None:
        if self._running and not (self._running.has_whole_body or self._running.has_started):
            self._socket.write(limits.BODY_TOO_SHORT)
        self._socket.close()

    def data_received(self, data: bytes) -> None:
        if self._dropped is not None:
            self._dropped += len(data)
            if self._dropped > limits.LINGER_BYTES:
                self._socket.close()
            return
        if self._is_idle:
            self._is_idle, self._deadline = False, math.inf
        self._head_bytes += len(data)
        self._received += len(data)
        if refusal := self._parse(data):
            self._refuse(refusal)
        elif self._pipeline:
            if self._is_pipeline_full():
                self._socket.pause_reading()
        elif self._running and not self._running.is_over:
            if len(self._running.body) > limits.BODY_READ_AHEAD_BYTES:
                self._socket.pause_reading()
        elif self._deadline == math.inf:
            self._close_after(limits.HEAD_SECONDS)

    # The parser calls these. An exception stops it.

    def on_url(self, part: bytes) -> None:
        self._url += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        parser, headers, listener = self._parser, self._headers, self._listener
        if self._head_bytes > limits.MAX_HEAD_BYTES:  # that count may include some of the body
            self._head_bytes = len(self._url) + sum(len(name) + len(value) + 4 for name, value in headers)
        if self._head_bytes > limits.MAX_HEAD_BYTES or len(self._pipeline) >= limits.MAX_PIPELINED_REQUESTS:
            raise OverflowError
        if self._dropped is not None:
            raise ConnectionAbortedError  # the last response said that the connection would close
        if parser.should_upgrade():
            return
        if self._url != self._scope_url:  # a client mostly asks for the same one again
            self._note_url(self._url)
        scope = self._common_scope | {
            "http_version": (version := parser.get_http_version()),
            "method": parser.get_method().decode(),
            "headers": headers if all(map(bytes.isascii, map(_VALUE, headers))) else limits.as_utf8(headers),
            "state": listener.state.copy(),
        }
        self._headers, self._head_bytes = [], 0
        keeps_alive = version != "1.0" and parser.should_keep_alive()
        self._latest = Exchange(scope, keeps_alive, self._socket, listener, self._read_on, self._on_response_end)
        if self._running and not self._running.is_over:
            self._pipeline.append((self._received, self._latest))
        else:
            self._start(self._latest)

    def on_body(self, part: bytes) -> None:
        self._head_bytes = 0
        if not self._latest.is_over:
            self._latest.add_body(part)
        elif self._loop.time() < self._answered_at + UPLOAD_SECONDS:
            self._close_after(limits.HEAD_SECONDS)

    def on_message_complete(self) -> None:
        if self._parser.should_upgrade():
            return
        self._url, self._headers, self._head_bytes = b"", [], 0
        self._latest.end_body()
        if self._latest.is_over:  # it was answered before its body ended, and the connection is idle only now
            self._go_on()

    def _note_url(self, text: bytes) -> None:
        url, root = httptools.parse_url(text), self._listener.root_path
        path, query = root + unquote(url.path.decode("ascii")), url.query or b""
        self._common_scope |= {"path": path, "raw_path": root.encode() + url.path, "query_string": query}
        self._scope_url = text

    def _new_parser(self) -> Any:
        parser = httptools.HttpRequestParser(cast(Any, self))
        # Without this, bytes after a request that says `connection: close` would cost that request its answer.
        parser.set_dangerous_leniencies(lenient_data_after_close=True)
        return parser

    def _parse(self, data: bytes) -> bytes | None:
        """Returns the response with which to refuse the client, if it must be refused."""
        try:
            while True:
                try:
                    self._parser.feed_data(data)
                    break
                except httptools.HttpParserUpgrade as upgrade:
                    if self._parser.get_method() == b"CONNECT":
                        return limits.NOT_HTTP
                    data = self._restart_without_upgrade() + data[upgrade.args[0] :]
        except httptools.HttpParserError:
            return limits.HEAD_TOO_LARGE if self._head_bytes > limits.MAX_HEAD_BYTES else limits.NOT_HTTP
        return limits.HEAD_TOO_LARGE if self._head_bytes > limits.MAX_HEAD_BYTES else None

    def _restart_without_upgrade(self) -> bytes:
        """The parser stops at the head of an upgrade. Returns the same head without that header, for a new parser."""
        start = b"%s %s HTTP/%s" % (self._parser.get_method(), self._url, self._parser.get_http_version().encode())
        lines = [b"%s: %s" % header for header in self._headers if header[0] != b"upgrade"]
        self._parser, self._url, self._headers = self._new_parser(), b"", []
        return b"\r\n".join([start, *lines, b"\r\n"])

    def _refuse(self, response: bytes) -> None:
        """The response is left out where the client would take it for the answer to another request."""
        running, self._dropped = self._running, 0
        if running and running.has_whole_body and not running.is_over:
            if self._pipeline and not self._latest.has_whole_body:
                self._pipeline.pop()
            (self._pipeline[-1][1] if self._pipeline else running).keeps_alive = False
            return
        if running is None or running.has_whole_body or not running.has_started:
            self._socket.write(response)
        if running:
            running.end()
        self._linger()

    def _start(self, exchange: Exchange) -> None:
        self._running, self._is_idle, self._deadline = exchange, False, math.inf
        exchange.start(self._loop)

    def _is_pipeline_full(self) -> bool:
        return self._received - self._pipeline[0][0] >= limits.PIPELINE_READ_AHEAD_BYTES

    def _read_on(self) -> None:
        if not (self._pipeline and self._is_pipeline_full()):
            self._socket.resume_reading()

    def _on_response_end(self) -> None:
        if (running := self._running) is None or running.has_whole_body or not self._may_linger:
            self._go_on()
            return
        if not running.keeps_alive:
            self._socket.end_writing()
        self._answered_at = self._loop.time()
        self._socket.resume_reading()
        self._close_after(limits.HEAD_SECONDS)

    def _go_on(self) -> None:
        """After a request and its response have both ended."""
        if self._socket.is_closing() or not (self._running and self._running.keeps_alive):
            self._linger()
            return
        if self._pipeline:
            self._start(self._pipeline.popleft()[1])
        else:
            self._is_idle = True
            self._close_after(self._listener.keep_alive_seconds)
        if not self._socket.is_reading:
            self._read_on()

    def _linger(self) -> None:
        if self._socket.is_closing() or not self._may_linger:
            self._socket.close()
            return
        self._dropped = 0
        self._pipeline.clear()
        self._socket.end_writing()
        self._socket.resume_reading()
        self._close_after(limits.LINGER_SECONDS)

    def _close_after(self, seconds: float) -> None:
        """A timer that is due sooner is left to run, since setting one for each request would be costly."""
        self._deadline = self._loop.time() + seconds
        if self._deadline < self._timer_due:
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_due = self._loop.call_later(seconds, self._on_timer), self._deadline

    def _on_timer(self) -> None:
        was_due, self._timer_due = self._timer_due, math.inf
        if self._deadline > was_due:
            if self._deadline < math.inf:
                self._close_after(self._deadline - self._loop.time())
        elif self._head_bytes and self._dropped is None:
            self._refuse(limits.HEAD_TOO_SLOW)
        else:
            self._socket.close()


def _host_and_port(address: Any) -> tuple[str, int] | None:
    return address[:2] if isinstance(address, tuple) else None
