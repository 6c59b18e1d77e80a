"""The connection to one client, over ASGI."""

import asyncio
from contextlib import suppress
from typing import Any

from starlette.types import Message, Receive, Scope, Send

from fallback_ladder.router.http.body import MAX_BODY_BYTES, SHORT_BYTES, SMALL_BYTES, BodyBudget, parse_body, too_large
from fallback_ladder.router.http.errors import ApiError, Headers
from fallback_ladder.rungs.config import Key

_PIECE_BYTES = 4 * 2**20


class ClientLeft(Exception):
    pass


class Client:
    """It is made in the task that serves the request, and only that task reads and sends.

    Other tasks may call `watch`, `dismiss` and `send_in_background`. They see `sending` as true only while the
    request's task is stuck in a write, which means that the client is not reading.
    """

    def __init__(self, scope: Scope, receive: Receive, send: Send, budget: BodyBudget) -> None:
        self.headers = _by_name(scope["headers"])
        self.sending = False
        self.dismissal: Exception | None = None
        task = asyncio.current_task()
        assert task is not None
        self.task = task
        self._receive, self._send, self._budget = receive, send, budget
        self._body_memory = self._body_bytes = 0
        self._key: Key | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._background: asyncio.Task[None] | None = None
        self.large_body: bytes | None = None  # as it came
        self.is_served = False  # the last part of its response has been handed to the host

    async def read_json(self, key: Key | None) -> dict[str, Any]:
        """The body, whose memory counts against that key until `close`. Raises ApiError or ClientLeft."""
        self._key = key
        stated = self.headers.get(b"content-length", b"")
        if stated.isdigit() and int(stated[-20:]) > MAX_BODY_BYTES:
            raise too_large()
        if b"content-encoding" in self.headers and self.headers[b"content-encoding"].lower() != b"identity":
            raise ApiError(415, "unsupported_encoding", "The request body must not be compressed.")
        parts, size, has_more = [], 0, True
        while has_more:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise ClientLeft
            parts.append(part := message.get("body", b""))
            has_more, size = message.get("more_body", False), size + len(part)
            if size > SMALL_BYTES:
                if size > MAX_BODY_BYTES:
                    raise too_large()
                self._body_bytes = size
                self._reserve(size)
        raw = b"".join(parts)
        parts.clear()
        self.large_body = raw if len(raw) > SHORT_BYTES else None
        return parse_body(raw, True, self._reserve)

    def add_to_body(self, size: int) -> None:
        """Count these bytes of JSON, which the body only named, as part of it. Raises ApiError."""
        if size > SMALL_BYTES:
            self._body_bytes += size
            self._reserve(self._body_memory + 6 * size)

    async def send(self, start: Message | None, data: bytes, more: bool) -> None:
        """Send part of the body, after the response's status and headers if `start` gives them."""
        self.sending = True
        try:
            if self._background:
                await asyncio.wait([self._background])
                self._background = None
            if start:
                await self._send(start)
            self.is_served = not more
            if len(data) > _PIECE_BYTES:  # the layers below copy what they are given, more than once
                last = (len(data) - 1) // _PIECE_BYTES * _PIECE_BYTES
                for at in range(0, last, _PIECE_BYTES):
                    piece = data[at : at + _PIECE_BYTES]
                    await self._send({"type": "http.response.body", "body": piece, "more_body": True})
                data = data[last:]
            await self._send({"type": "http.response.body", "body": data, "more_body": more})
        except OSError:
            raise ClientLeft from None
        finally:
            self.sending = False

    @property
    def is_idle(self) -> bool:
        """Nothing is being sent, and more may be."""
        return not (self.sending or self.is_served or (self._background and not self._background.done()))

    def send_in_background(self, start: Message | None, data: bytes) -> None:
        """Only while it `is_idle`. The request's own next write waits for this one."""

        async def send() -> None:
            with suppress(OSError):  # the request's own task finds out that the client has left
                if start:
                    await self._send(start)
                await self._send({"type": "http.response.body", "body": data, "more_body": True})

        self._background = asyncio.create_task(send())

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
            self._watcher = None  # a cancelled task refers back to this, which would be left to the garbage collector
        if self._background:
            self._background.cancel()
            self._background = None
        if self._body_memory:
            self._reserve(0)

    def _reserve(self, memory: int) -> None:
        priority = self.headers.get(b"x-ladder-priority", b"")
        self._budget.take(memory - self._body_memory, self._body_bytes, self._key, priority)
        self._body_memory = memory

    async def _await_hang_up(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        if not self.is_served:
            self.dismiss(ClientLeft())


def _by_name(pairs: Headers) -> dict[bytes, bytes]:
    headers = dict(pairs)
    if len(headers) < len(pairs):  # a repeated header is one list
        values: dict[bytes, list[bytes]] = {}
        for name, value in pairs:
            values.setdefault(name, []).append(value)
        headers = {name: b",".join(each) for name, each in values.items()}
    return headers
