"""The router in one process, on uvicorn."""

import asyncio
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn
import uvloop

from fallback_ladder.router.fleet.messages import Phase
from fallback_ladder.router.hosts.client_limits import unread_seconds
from fallback_ladder.router.hosts.internals import client_protocol
from fallback_ladder.router.hosts.listening import (
    KEEP_ALIVE_SECONDS,
    Ready,
    allow_many_sockets,
    bind,
    rules_for,
    tune_allocator,
    tune_collector,
    url_of,
)
from fallback_ladder.router.live.reload import Reloader
from fallback_ladder.router.observe.journal import capture_logging
from fallback_ladder.router.replica import Hosting, Replica
from fallback_ladder.router.routes.app import App
from fallback_ladder.rungs.config import Policy, Source


class UvicornServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would stop listening at once, and a draining router must still answer /readyz


def serve(source: Source, host: str, port: int, ready: Ready) -> None:
    """Until a signal ends it. Raises ConfigError or HostError."""
    reloader = Reloader(source, rules_for(host))
    allow_many_sockets()
    tune_allocator()
    with bind(host, port) as listener:
        uvloop.run(_serve(reloader, listener, url_of(host, listener.getsockname()[1]), ready))


async def _serve(reloader: Reloader, listener: socket.socket, url: str, ready: Ready) -> None:
    hosting = Hosting(reloader=reloader, is_vetted=True)
    capture_logging(hosting.journal, "uvicorn", "asyncio", "opentelemetry")
    replica, stopping = Replica(reloader.settings, hosting), asyncio.Event()
    app = App.of(replica)
    starting = asyncio.create_task(app.start())

    def on_signal() -> None:
        starting.cancel()
        replica.enter(Phase.CUTTING if stopping.is_set() else Phase.DRAINING)
        stopping.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    await asyncio.wait([starting])
    if starting.cancelled():
        return
    starting.result()
    server = UvicornServer(configure(app, lambda: unread_seconds(reloader.settings)))
    serving = asyncio.create_task(server.serve([listener]))
    serving.add_done_callback(lambda _: stopping.set())
    try:
        ready(url, await replica.fleet.status())
        tune_collector()
        await stopping.wait()
        await replica.drain()
    finally:
        server.should_exit = True
        await asyncio.wait([serving])
        await app.close()
    serving.result()


def configure(app: App, unread_limit: Callable[[], float] = lambda: Policy().request_timeout_seconds) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http=client_protocol(unread_limit),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=4096,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=2,
    )
