"""The connection to one client, over ASGI."""

import asyncio
from contextlib import suppress

from starlette.types import Message, Receive, Scope, Send

from fallback_ladder.router.http.errors import ApiError, Headers
from fallback_ladder.router.request.sse import frame
from fallback_ladder.rungs.codec import dumps

MAX_BODY_BYTES = 32 * 2**20
_LAST_WORD_SECONDS = 1.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class ClientLeft(Exception):
    pass


class Client:
    """Made in the task that serves the request."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.headers = _by_name(scope["headers"])
        self.common_headers: Headers = []  # on whatever response it gets
        self.status: int | None = None
        self.sending = False  # other tasks see this as true only while the client is not reading
        self.dismissal: Exception | None = None
        task = asyncio.current_task()
        assert task is not None
        self.task = task
        self._receive, self._send = receive, send
        self._watcher: asyncio.Task[None] | None = None
        self._served = False

    async def read_body(self) -> bytes:
        stated = self.headers.get(b"content-length", b"")
        if stated.isdigit() and int(stated[-20:]) > MAX_BODY_BYTES:
            raise _too_large()
        if self.headers.get(b"content-encoding", b"identity").lower() != b"identity":
            raise ApiError(415, "unsupported_encoding", "The request body must not be compressed.")
        parts, size = [], 0
        while True:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise ClientLeft
            parts.append(part := message.get("body", b""))
            if (size := size + len(part)) > MAX_BODY_BYTES:
                raise _too_large()
            if not message.get("more_body"):
                return b"".join(parts)

    async def respond(self, status: int, headers: Headers, body: bytes) -> None:
        framing = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await self._start(status, framing + headers)
        await self.write(body, more=False)

    async def start_stream(self, headers: Headers) -> None:
        await self._start(200, _STREAM_HEADERS + headers)

    async def write(self, data: bytes, more: bool = True) -> None:
        self.sending, self._served = True, not more
        try:
            await self._send({"type": "http.response.body", "body": data, "more_body": more})
        except OSError:
            raise ClientLeft from None
        finally:
            self.sending = False

    async def fail(self, error: ApiError) -> None:
        """Report an error in whichever way is still open."""
        with suppress(ClientLeft, TimeoutError):
            async with asyncio.timeout(_LAST_WORD_SECONDS):
                if self.status is None:
                    await self.respond(error.status, error.headers, dumps(error.body))
                elif not self._served:
                    await self.write(frame(error.body), more=False)

    def watch(self) -> None:
        """Start to listen for a hang-up. It costs a task, which a quick request does without."""
        if self._watcher is None:
            self._watcher = asyncio.create_task(self._await_hang_up())

    def dismiss(self, why: Exception) -> None:
        """End the request from outside its task, which is cancelled and finds `why` in `dismissal`."""
        if self.dismissal is None:
            self.dismissal = why
            self.task.cancel()

    def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()

    async def _start(self, status: int, headers: Headers) -> None:
        message: Message = {"type": "http.response.start", "status": status, "headers": headers + self.common_headers}
        self.status, self.sending = status, True
        try:
            await self._send(message)
        except OSError:
            raise ClientLeft from None
        finally:
            self.sending = False

    async def _await_hang_up(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        if not self._served:
            self.dismiss(ClientLeft())


def _by_name(pairs: Headers) -> dict[bytes, bytes]:
    headers = dict(pairs)
    if len(headers) < len(pairs):  # a repeated header is one list
        values: dict[bytes, list[bytes]] = {}
        for name, value in pairs:
            values.setdefault(name, []).append(value)
        headers = {name: b",".join(each) for name, each in values.items()}
    return headers


def _too_large() -> ApiError:
    return ApiError(413, "request_too_large", f"The request body is larger than {MAX_BODY_BYTES // 2**20} MiB.")
