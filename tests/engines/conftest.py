"""A server on loopback that answers each path with fixed bytes."""

import asyncio
import json
from contextlib import suppress

import pytest

from fallback_ladder.rungs.transport.pools import Pools
from fallback_ladder.rungs.transport.upstream import Caller, Upstream

from .pages import page


class Canned:
    """`pages` maps a path to a raw HTTP response, or to a function from the request's JSON to one."""

    def __init__(self, pages):
        self.pages, self.requests = pages, []

    async def handle(self, reader, writer):
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
            body = json.loads(await reader.readexactly(int(headers.get("content-length", 0))) or "null")
            self.requests.append((target := first.split()[1], headers, body))
            answer = self.pages.get(target.partition("?")[0], page("404 page not found", 404))
            writer.write(answer(body) if callable(answer) else answer)
            await writer.drain()
        writer.close()


@pytest.fixture
async def pools():
    pools = Pools()
    yield pools
    await pools.close()


@pytest.fixture
async def canned(pools):
    """Gives the server, whose `caller` is set up with `settings`."""
    listeners = []

    async def start(pages, base="/v1", **settings):
        server = Canned(pages)
        listeners.append(await asyncio.start_server(server.handle, "127.0.0.1", 0))
        server.port = listeners[-1].sockets[0].getsockname()[1]
        server.caller = Caller(Upstream(f"http://127.0.0.1:{server.port}{base}", **settings), pools.fresh)
        return server

    yield start
    for listener in listeners:
        listener.close()
