"""The HTTP/1.1 client that carries completions: httptools' parser on a bare transport.

aiohttp makes every other call. Here its bookkeeping would be a fifth of the router's work. Failures are Failure.
"""

import asyncio
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import httptools

from fallback_ladder.rungs.transport.failure import Failure, Kind

_MAX_HEAD_BYTES = 2**16
_BUFFER_BYTES = 2**17  # what a slow client can make the router hold, before the server is made to wait
_FRAMING = (b"content-length", b"transfer-encoding")


class Address(NamedTuple):
    host: str
    port: int
    is_tls: bool


class Connection(asyncio.Protocol):
    """Carries one exchange at a time."""

    def __init__(self, address: Address, tenant: str | None = None) -> None:
        self.address, self.tenant, self.idle_since = address, tenant, 0.0
        self.status = 0
        self.retry_after: str | None = None
        self.is_complete = True  # the whole response has arrived
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(cast(Any, self))
        self._unread = b""
        self._head_bytes = 0
        self._is_framed = self._is_full = False
        self._keeps_alive = True
        self._failure: Failure | None = None
        self._reader: asyncio.Future[None] | None = None

    @property
    def is_reusable(self) -> bool:
        is_well = self.is_complete and self._keeps_alive and not (self._failure or self._is_full)
        return is_well and not self._transport.is_closing() and not self._transport.get_write_buffer_size()

    async def send(self, head: bytes, body: bytes) -> int:
        """`head` lacks only its length and its blank line. Returns the response's status."""
        self.status, self.retry_after, self._unread, self._head_bytes = 0, None, b"", 0
        self.is_complete = self._is_framed = False
        # The requests of one turn of the loop go out together, which wakes their servers less often.
        self._loop.call_soon(self._write, b"%bcontent-length: %d\r\n\r\n%b" % (head, len(body), body))
        while not self.status:
            await self._news()
        return self.status

    async def read(self) -> bytes:
        """Whatever has arrived of the body, or nothing at its end."""
        while not (self._unread or self.is_complete):
            await self._news()
        unread, self._unread = self._unread, b""
        if self._is_full:
            self._is_full = False
            self._resume()
        return unread

    async def read_up_to(self, limit: int) -> bytes:
        """The body, or as much of it as shows that it is longer than `limit`."""
        parts, size = [], 0
        while size <= limit and (self._unread or not self.is_complete):
            parts.append(part := await self.read())
            size += len(part)
        return b"".join(parts)

    def pause_reading(self, seconds: float) -> None:
        """Leave what arrives in the kernel for a moment, so that it is read in one piece."""
        if not (self.is_complete or self._unread or self._transport.is_closing()):
            self._transport.pause_reading()
            self._loop.call_later(seconds, self._resume)

    def close(self) -> None:
        self._transport.abort()

    def _write(self, request: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(request)

    def _resume(self) -> None:
        if not (self._is_full or self._transport.is_closing()):
            self._transport.resume_reading()

    def _news(self) -> asyncio.Future[None]:
        if self._failure:
            raise self._failure
        self._reader = self._loop.create_future()
        return self._reader

    def _fail(self, kind: Kind, summary: str) -> None:
        self._failure = self._failure or Failure(kind, summary)
        self.close()

    # What follows is called by the loop and by the parser.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._fail(Kind.FAILED, "the reply is not HTTP")
        if not self.status:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                self._fail(Kind.FAILED, "the reply's headers are too long")
        elif len(self._unread) > _BUFFER_BYTES and not (self._is_full or self._failure):
            self._is_full = True
            self._transport.pause_reading()
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.status and not (self._is_framed or exc or self._failure):
            self.is_complete = True  # a body with no stated length ends with its connection
        self._failure = self._failure or Failure(Kind.BROKEN, "the connection was lost")
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    def on_message_begin(self) -> None:
        if self.is_complete:
            raise ValueError("nothing was asked")  # it must not pass for the next request's answer

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name in _FRAMING:
            self._is_framed = True
        elif name == b"retry-after":
            self.retry_after = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status, self._keeps_alive = status, self._parser.should_keep_alive()

    def on_body(self, part: bytes) -> None:
        self._unread += part

    def on_message_complete(self) -> None:
        self.is_complete = bool(self.status)


def header_lines(headers: Mapping[str, str]) -> bytes:
    lines = [f"{name}: {value}" for name, value in headers.items()]
    if any("\r" in line or "\n" in line for line in lines):
        raise Failure(Kind.MISCONFIGURED, "a header holds a line break; check this rung's `api_key` and `headers`")
    return "".join(f"{line}\r\n" for line in lines).encode()
