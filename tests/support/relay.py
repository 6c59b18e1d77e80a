"""A TCP relay in front of an HTTP server, which makes that server seem to die without a restart."""

import asyncio
import contextlib
import json
import re

import pytest
from yarl import URL

from support.tools import free_port


class Relay:
    """`bodies` holds the JSON body of each request that it passed on, and `events` counts the last stream's events."""

    def __init__(self, upstream):
        self._upstream, self._port = (URL(upstream).host, URL(upstream).port), free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self.bodies, self.events = [], 0
        self._listener, self._cut, self._silent, self._connections = None, None, False, set()

    def cut_after(self, events, then="close"):
        """Break the next stream once it has carried that many events. With 0, only its headers arrive.

        `then` is "close" for that connection alone, "refuse" or "silence" for the whole server.
        """
        self._cut = events, {"close": lambda: None, "refuse": self.refuse, "silence": self.silence}[then]

    def cut_before(self, text, then="close"):
        """Break the next stream just before the first event that holds this text."""
        self.cut_after(text.encode(), then)

    def refuse(self):
        """Close every connection and the port, as kill -9 does."""
        if self._listener:
            self._listener.close()
        self._listener = None
        for connection in self._connections:
            connection.cancel()

    def silence(self):
        """Accept connections and send nothing, as a frozen process does."""
        self._silent = True

    async def restore(self):
        self._cut, self._silent = None, False
        self._listener = self._listener or await asyncio.start_server(self._serve, "127.0.0.1", self._port)

    async def _serve(self, client_reader, client):
        self._connections.add(task := asyncio.current_task())
        with contextlib.ExitStack() as undo, contextlib.suppress(OSError, asyncio.CancelledError):
            undo.callback(self._connections.discard, task)
            undo.callback(client.close)
            server_reader, server = await asyncio.open_connection(*self._upstream, limit=2**24)
            undo.callback(server.close)
            both = [self._pass_requests(client_reader, server), self._pass_responses(server_reader, client)]
            both = [asyncio.create_task(direction) for direction in both]
            for direction in both:
                undo.callback(direction.cancel)
            await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)

    async def _pass_requests(self, client, server):
        with contextlib.suppress(OSError, EOFError):
            while head := await client.readuntil(b"\r\n\r\n"):
                length = re.search(rb"(?i)\ncontent-length: *(\d+)", head)
                body = await client.readexactly(int(length[1])) if length else b""
                if not self._silent:
                    self.bodies += [json.loads(body)] if body else []
                    server.write(head + body)

    async def _pass_responses(self, server, client):
        streaming, cut, events = False, None, 0
        with contextlib.suppress(OSError, EOFError):
            while not self._silent and (line := await server.readline()) and not self._silent:
                if cut and isinstance(cut[0], bytes) and cut[0] in line:
                    cut[1]()
                    break
                client.write(line)
                if line.lower().startswith(b"content-type: text/event-stream"):
                    streaming, events, cut, self._cut = True, 0, self._cut, None
                elif length := re.match(rb"(?i)content-length: *(\d+)", line):  # such a body need not end in a newline
                    streaming, cut = False, None
                    while (line := await server.readline()).strip():
                        client.write(line)
                    client.write(line + await server.readexactly(int(length[1])))
                elif streaming and line == b"\n":
                    self.events = events = events + 1
                if cut and not line.strip() and events == cut[0]:
                    cut[1]()
                    break
        if self._silent:
            await asyncio.Event().wait()


@pytest.fixture
async def relay():
    """`await relay(url)` gives a running `Relay` to that server."""
    made = []

    async def start(url):
        made.append(one := Relay(url))
        await one.restore()
        return one

    yield start
    for one in made:
        one.refuse()
    await asyncio.sleep(0)
