"""The HTTP/1.1 client for every call to a model server: httptools' parser on a bare asyncio transport.

A general-purpose client costs several times as much CPU for each request; the benchmark's `savings` part measures it.
"""

import asyncio
import time
import zlib
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, NamedTuple, cast

import httptools

from fallback_ladder.rungs.transport.failure import Failure, Kind

MAX_FRAMING_BYTES = 2**16  # of headers, trailers or chunk framing, with none of the body between them
_BUFFER_BYTES = 2**17
_ZLIB_ENCODINGS = (b"gzip", b"x-gzip", b"deflate")
_ZLIB_OR_GZIP = 32 + zlib.MAX_WBITS  # zlib's own flag for reading either header


class Address(NamedTuple):
    host: str
    port: int
    is_tls: bool


class Connection(asyncio.Protocol):
    """One socket, which carries one request and its response at a time.

    - `send` returns the status, and `read` then gives the body, decompressed, until it returns nothing.
    - Every way of failing is raised as Failure, after whatever part of the body arrived before it.
    - Once about 128 kB is unread, it stops reading, so that a slow client makes the server wait.
    - Bytes that arrive when no request is open close it, since they could pass for the next request's answer.
    - It has no timeouts. The caller interrupts it, or cancels the wait and must then close it.
    """

    def __init__(self, address: Address, tenant: str | None, on_stray_bytes: Callable[[Address], None]) -> None:
        self.address, self.tenant = address, tenant
        self.status = 0
        self._headers: dict[bytes, bytes] = {}  # as they came
        self.is_complete = True  # the whole response has arrived
        self._on_stray_bytes = on_stray_bytes
        self._loop = asyncio.get_running_loop()
        self.opened_at = time.monotonic()
        self._fields: dict[bytes, bytes] = {}  # the headers so far, and later the trailers
        self.on_header = self._fields.__setitem__  # the parser calls it for each, and runs no Python code
        self._parser = httptools.HttpResponseParser(cast(Any, self))
        self._unread = b""
        self._framing_bytes = 0
        self._inflater: zlib._Decompress | None = None
        self._awaits_response = self._is_full = False
        self._keeps_alive = True
        self._failure: Failure | None = None
        self._reader: asyncio.Future[None] | None = None

    @property
    def headers(self) -> dict[bytes, bytes]:
        """By lower-case name."""
        return {name.lower(): value for name, value in self._headers.items()}

    @property
    def retry_after(self) -> str | None:
        return self.headers.get(b"retry-after", b"").decode("latin-1") or None

    @property
    def is_reusable(self) -> bool:
        is_sound = self.is_complete and self._keeps_alive and not (self._failure or self._is_full)
        return is_sound and not self._transport.is_closing() and not self._transport.get_write_buffer_size()

    def send(self, head: bytes, body: bytes | None) -> Coroutine[Any, Any, int]:
        """`head` is the request line and the headers, except content-length. Await the result for the status.

        It is no coroutine itself, since that would keep a copy of the body for as long as the server takes to answer.
        """
        self.status, self.is_complete = 0, False
        self._unread, self._framing_bytes, self._inflater = b"", 0, None
        head = head + b"\r\n" if body is None else b"%bcontent-length: %d\r\n\r\n" % (head, len(body))
        # The requests of one turn of the loop go out together, which wakes their servers less often.
        self._loop.call_soon(self._write, head, body or b"")
        return self._read_status()

    async def _read_status(self) -> int:
        while not self.status:
            await self._more_data()
        return self.status

    async def read(self) -> bytes:
        """Whatever has arrived of the body, or nothing at its end."""
        if self._inflater:
            return await self._read_compressed(self._inflater)
        while not (self._unread or self.is_complete):
            await self._more_data()
        unread, self._unread = self._unread, b""
        if self._is_full:
            self._make_room()
        return unread

    async def read_up_to(self, limit: int) -> bytes:
        """The body, or as much of it as shows that it is longer than `limit`."""
        if self.is_complete and not (self._inflater or self._is_full):  # a short answer comes with its head
            unread, self._unread = self._unread, b""
            return unread
        parts, size = [], 0
        while size <= limit and (part := await self.read()):
            parts.append(part)
            size += len(part)
        return b"".join(parts)

    def pause_reading(self) -> bool:
        """Leave what arrives in the kernel, to be read in one piece. If this returns True, call `resume_reading`."""
        if self.is_complete or self._unread or self._transport.is_closing():
            return False
        self._transport.pause_reading()
        return True

    def resume_reading(self) -> None:
        if not (self._is_full or self._transport.is_closing()):
            self._transport.resume_reading()

    def close(self) -> None:
        self._transport.abort()

    def interrupt(self, failure: Failure) -> None:
        """Drop what is unread, and raise this in whoever reads."""
        self._failure, self._unread, self.is_complete = failure, b"", False
        self.close()
        self._wake_reader()

    async def _read_compressed(self, inflater: "zlib._Decompress") -> bytes:
        """One buffer's worth at a time, with a turn of the loop between, since a little input can make a great deal."""
        while True:
            await asyncio.sleep(0)
            if inflater.eof:  # gzip allows several members, one after another
                inflater = self._inflater = zlib.decompressobj(_ZLIB_OR_GZIP)
            try:
                text = inflater.decompress(self._unread, _BUFFER_BYTES)
            except zlib.error:
                raise self._fail(Kind.FAILED, "the reply is compressed, and cannot be decompressed") from None
            self._unread = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            if self._is_full and not self._unread:
                self._make_room()
            if text or (self.is_complete and not self._unread):
                return text
            if not self._unread:
                await self._more_data()

    def _write(self, head: bytes, body: bytes) -> None:
        if not self._transport.is_closing():
            self._awaits_response = True
            if len(body) < _BUFFER_BYTES:
                self._transport.write(head + body)
            else:
                self._transport.writelines((head, body))  # which spares a large body one more copy

    def _make_room(self) -> None:
        self._is_full = False
        self.resume_reading()

    def _more_data(self) -> asyncio.Future[None]:
        if self._failure:
            raise self._failure
        self._reader = self._loop.create_future()
        return self._reader

    def _wake_reader(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    def _fail(self, kind: Kind, summary: str) -> Failure:
        self._failure = self._failure or Failure(kind, summary)
        self.close()
        return self._failure

    def _reject_stray_bytes(self) -> None:
        self._on_stray_bytes(self.address)
        self._fail(Kind.BROKEN, "the server sent bytes that answer no request")

    # The event loop calls these three.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._framing_bytes += len(data)  # `on_body` resets it
        try:
            if self._awaits_response:
                self._parser.feed_data(data)
            else:
                self._reject_stray_bytes()
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._fail(Kind.FAILED, "the reply is not HTTP")
        if self._framing_bytes > MAX_FRAMING_BYTES:
            self._fail(Kind.FAILED, f"the reply's {'trailers' if self.status else 'headers'} are too long")
        elif len(self._unread) > _BUFFER_BYTES and not (self._is_full or self._failure):
            self._is_full = True
            self._transport.pause_reading()
        self._wake_reader()

    def connection_lost(self, exc: Exception | None) -> None:
        is_framed = self.headers.keys() & {b"content-length", b"transfer-encoding"}
        if self.status and not (is_framed or exc or self._failure):
            self.is_complete = True  # a body with no stated length ends with its connection
        self._failure = self._failure or Failure(Kind.BROKEN, "the connection was lost")
        self._wake_reader()
        del self._parser  # it refers back to this, and both would be left to the garbage collector

    # The parser calls the rest. An exception stops it.

    def on_message_begin(self) -> None:
        if self.is_complete:
            self._reject_stray_bytes()
            raise ValueError("a second response to one request")
        self._fields.clear()

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) < 200:
            return
        self._headers = self._fields.copy()
        # The router asks for no compression, but some gateways compress all the same.
        if b"content-encoding" in b" ".join(self._headers).lower():
            encoding = self.headers.get(b"content-encoding", b"").strip().lower()
            if encoding in _ZLIB_ENCODINGS:
                self._inflater = zlib.decompressobj(_ZLIB_OR_GZIP)
            elif encoding in (b"br", b"zstd"):
                raise self._fail(Kind.FAILED, f"the reply is compressed with {encoding.decode()}; only gzip is read")
        self.status, self._keeps_alive = status, self._parser.should_keep_alive()

    def on_body(self, part: bytes) -> None:
        self._unread += part
        self._framing_bytes = 0

    def on_message_complete(self) -> None:
        if self.status:  # not an interim response, such as 100 Continue
            self.is_complete, self._awaits_response = True, False


def header_lines(headers: Mapping[str, str]) -> bytes:
    lines = [f"{name}: {value}" for name, value in headers.items()]
    if any("\r" in line or "\n" in line for line in lines):
        raise Failure(Kind.MISCONFIGURED, "a header holds a line break; check this rung's `api_key` and `headers`")
    return "".join(f"{line}\r\n" for line in lines).encode()
