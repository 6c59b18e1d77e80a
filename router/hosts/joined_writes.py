"""Fewer and cheaper writes to a client's socket."""

import asyncio
from collections.abc import Callable, Iterable, Sized
from typing import Any

_STREAM = b"\r\ntransfer-encoding: chunked\r\n"


class JoiningTransport:
    """Wraps a transport, to send a response's head in one write with the start of its body.

    - While other requests are open, a whole answer is held too. The answers of one turn of the event loop then go out
      together at its end, which wakes their readers less often.
    - A stream's events are never held.
    - Whatever is held is sent by the next turn of the loop, and before anything that is written after it.
    """

    def __init__(
        self, transport: asyncio.Transport, open_requests: Sized, before_close: Callable[[], None] = lambda: None
    ) -> None:
        self._transport, self._open_requests, self._before_close = transport, open_requests, before_close
        self._held, self._is_stream = b"", False
        self._call_soon = asyncio.get_running_loop().call_soon
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if self._held:
            self._held += data
            if self._is_stream or len(self._open_requests) <= 1:
                self._flush()
        elif data.startswith(b"HTTP/"):
            self._held, self._is_stream = data, _STREAM in data
            self._call_soon(self._flush)
        else:
            self._transport.write(data)

    def writelines(self, parts: Iterable[bytes]) -> None:
        self.write(b"".join(parts))

    def write_eof(self) -> None:
        self._flush()
        self._transport.write_eof()

    def close(self) -> None:
        self._flush()
        self._before_close()
        self._transport.close()

    # The rest of what uvicorn calls. `__getattr__` would do for these, but it slows every attribute of the class.

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._transport.get_extra_info(name, default)

    def pause_reading(self) -> None:
        self._transport.pause_reading()

    def resume_reading(self) -> None:
        self._transport.resume_reading()

    def _flush(self) -> None:
        held, self._held = self._held, b""
        if held and not self.is_closing():
            self._transport.write(held)
