"""uvicorn in the test's own loop, serving any ASGI application."""

import asyncio
import socket
from contextlib import asynccontextmanager

import uvicorn

from fallback_ladder.router.hosts.internals import client_protocol
from fallback_ladder.router.hosts.plain import UvicornServer
from support.router import until


@asynccontextmanager
async def serving(app, **options):
    """With the router's own protocol, unless `http` names another."""
    defaults = {"http": client_protocol(lambda: 1), "lifespan": "off", "log_config": None, "ws": "none"}
    server = UvicornServer(uvicorn.Config(app, **defaults | options))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server.task = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started)
        server.address = listener.getsockname()
        try:
            yield server
        finally:
            server.should_exit = server.force_exit = True
            await server.task


@asynccontextmanager
async def connected(server, **options):
    reader, writer = await asyncio.open_connection(*server.address, **options)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()
