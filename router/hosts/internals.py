"""Every use of a private or undocumented name of uvicorn or Ray. Check this file when either is upgraded.

Each function looks its names up when it is called. If one is gone, it logs a warning that says what is lost, and the
router runs without that patch. Ray is imported only by the functions that need it.
"""

import asyncio
import functools
import inspect
import logging
import operator
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import httptools

from fallback_ladder.router.hosts import client_limits as limits
from fallback_ladder.router.hosts.joined_writes import JoiningTransport
from fallback_ladder.router.hosts.listening import unclaimed_ports

P = ParamSpec("P")
T = TypeVar("T")

log = logging.getLogger(__name__)

_HTTPTOOLS = "uvicorn.protocols.http.httptools_impl"
_PROTOCOL_NAMES = (
    "on_headers_complete on_body on_message_complete _start_asgi_task _unset_keepalive_if_required "
    "cycle flow headers loop parser pipeline scope tasks timeout_keep_alive transport"
)
_CYCLE_NAMES = (
    "send body chunked_encoding disconnected expected_content_length message_event more_body "
    "response_complete response_started"
)
_VALUE = operator.itemgetter(1)  # of a header
_AGENT_PORTS = ("dashboard_agent_listen_port", "metrics_agent_port", "metrics_export_port", "runtime_env_agent_port")


def _optional(loss: str) -> Callable[[Callable[P, T]], Callable[P, T | None]]:
    """If the function finds a name missing, it returns None. The warning is logged once."""

    def decorate(function: Callable[P, T]) -> Callable[P, T | None]:
        @functools.cache
        def warn(cause: str) -> None:
            log.warning("This version of Ray or uvicorn could not be patched, so %s: %s", loss, cause)

        @functools.wraps(function)
        def attempt(*arguments: P.args, **options: P.kwargs) -> T | None:
            try:
                return function(*arguments, **options)
            except (ImportError, AttributeError, KeyError) as error:
                warn(str(error))
                return None

        return attempt

    return decorate


def _require(owner: type, names: str) -> None:
    """Each name must be a method of the class, or an attribute that its constructor sets."""
    known = {*dir(owner), *inspect.getattr_static(owner, "__init__").__code__.co_names}
    if missing := [name for name in names.split() if name not in known]:
        raise AttributeError(f"{owner.__name__} has no {', '.join(missing)}")


# uvicorn

if TYPE_CHECKING:
    _UvicornProtocol = Any
else:
    _UvicornProtocol = object


class _ClientProtocol(_UvicornProtocol):  # type: ignore[misc]
    """Mixed into uvicorn's HTTP protocol, to join its writes, enforce `client_limits` and mend four faults.

    - An `Upgrade` header is ignored. uvicorn would drop the request's body.
    - An HTTP/1.0 client gets no chunked framing, which it cannot read.
    - A hang-up reaches the running request even if others are pipelined behind it.
    - Header values are made valid UTF-8, which Ray Serve assumes.
    """

    # With more than 30 attributes in its dictionary, every access to one would be slower.
    __slots__ = ("_head_bytes", "_head_timer", "_pipelined_bytes", "_running", "_unread")
    unread_seconds: Callable[[], float]
    parser: Any

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._unread = limits.UnreadTimer(transport, self.unread_seconds)
        super().connection_made(JoiningTransport(transport, self.tasks, self._unread.start))
        self._running: Any = None  # `self.cycle` is the last request that was read, which may still be queued
        self._head_bytes = 0  # received since a head, a piece of body or a whole request was last parsed
        self._pipelined_bytes = 0
        self._head_timer: asyncio.TimerHandle | None = None
        self._set_head_timer(limits.HEAD_SECONDS)

    def connection_lost(self, error: Exception | None) -> None:
        self._unread.cancel()
        self._set_head_timer(None)
        if (running := self._running) and not running.response_complete:
            running.disconnected = True
            running.message_event.set()
        self._running = None
        self.pipeline.clear()
        self._unset_keepalive_if_required()  # after a reset, uvicorn's timer would keep all this for ten minutes
        super().connection_lost(error)

    def pause_writing(self) -> None:
        self._unread.start()
        super().pause_writing()

    def resume_writing(self) -> None:
        self._unread.note_progress()
        super().resume_writing()

    def eof_received(self) -> None:
        self._unread.start()  # the transport now closes itself

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._head_bytes += len(data)
        if refusal := self._parse(data):
            self._refuse(refusal)
        elif self.pipeline:
            self._pipelined_bytes += len(data)
            if self._pipelined_bytes < limits.PIPELINE_READ_AHEAD_BYTES:
                self.flow.resume_reading()
        elif self._head_timer is None and self.cycle.response_complete:
            self._set_head_timer(limits.HEAD_SECONDS)

    def on_headers_complete(self) -> None:
        headers = self.headers
        if self._head_bytes > limits.MAX_HEAD_BYTES:  # that count may include some of the body
            self._head_bytes = len(self.url) + sum(len(name) + len(value) + 4 for name, value in headers)
        if self._head_bytes > limits.MAX_HEAD_BYTES or len(self.pipeline) >= limits.MAX_PIPELINED_REQUESTS:
            raise OverflowError  # this stops the parser
        if self.parser.should_upgrade():
            return
        self._head_bytes = 0
        if self._head_timer:
            self._set_head_timer(None)
        if not all(map(bytes.isascii, map(_VALUE, headers))):
            headers[:] = limits.as_utf8(headers)
        super().on_headers_complete()
        if self.scope["http_version"] == "1.0":
            _send_unchunked(self.cycle)

    def on_body(self, body: bytes) -> None:
        """Unlike uvicorn's, this makes no copy of a part that the application reads before the next comes."""
        self._head_bytes, cycle = 0, self.cycle
        if cycle.response_complete:
            return
        if cycle.body:
            cycle.body = bytearray(cycle.body) if type(cycle.body) is bytes else cycle.body
            cycle.body += body
        else:
            cycle.body = body
        if len(cycle.body) > limits.BODY_READ_AHEAD_BYTES:
            self.flow.pause_reading()
        cycle.message_event.set()

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._head_bytes = 0
        if self.cycle.response_complete:  # it was answered before its body ended, and the connection is idle only now
            self._set_head_timer(self.timeout_keep_alive)
        else:
            self.cycle.more_body = False
            self.cycle.message_event.set()

    def _start_asgi_task(self, cycle: Any, app: Any) -> None:
        self._running, self._pipelined_bytes = cycle, 0
        super()._start_asgi_task(cycle, app)

    def _parse(self, data: bytes) -> bytes | None:
        """Returns the response with which to refuse the client, if it must be refused."""
        try:
            while True:
                try:
                    self.parser.feed_data(data)
                    break
                except httptools.HttpParserUpgrade as upgrade:
                    if self.parser.get_method() == b"CONNECT":
                        return limits.NOT_HTTP
                    data = self._restart_without_upgrade() + data[upgrade.args[0] :]
        except httptools.HttpParserError:
            return limits.HEAD_TOO_LARGE if self._head_bytes > limits.MAX_HEAD_BYTES else limits.NOT_HTTP
        return limits.HEAD_TOO_LARGE if self._head_bytes > limits.MAX_HEAD_BYTES else None

    def _restart_without_upgrade(self) -> bytes:
        """The parser stops at the head of an upgrade. Returns the same head without that header, for a new parser."""
        start = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn sets its own
        return b"\r\n".join(
            [start, *(b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"), b"\r\n"]
        )

    def _set_head_timer(self, seconds: float | None) -> None:
        if self._head_timer:
            self._head_timer.cancel()
        self._head_timer = None if seconds is None else self.loop.call_later(seconds, self._on_head_timeout)

    def _on_head_timeout(self) -> None:
        if self._head_bytes:
            self._refuse(limits.HEAD_TOO_SLOW)
        else:
            self.transport.close()

    def _refuse(self, response: bytes) -> None:
        """The response is left out where the client would take it for the answer to an earlier request."""
        running = self._running
        is_next = running is None or (not running.response_started if running.more_body else running.response_complete)
        if is_next and not self.transport.is_closing():
            self.transport.write(response)
        self.transport.close()


def _send_unchunked(cycle: Any) -> None:
    """uvicorn sends a body as it is only if it expects that many bytes. Closing the connection marks the end."""
    send, cycle.chunked_encoding = cycle.send, False

    async def send_as_is(message: dict[str, Any]) -> None:
        cycle.expected_content_length = len(message.get("body", b""))
        await send(message)

    cycle.send = send_as_is


@_optional("clients' connections have no limits on headers or on time")
def client_protocol(unread_seconds: Callable[[], float]) -> type[asyncio.Protocol]:
    """The class for uvicorn's `http` setting."""
    module = import_module(_HTTPTOOLS)
    _require(module.HttpToolsProtocol, _PROTOCOL_NAMES)
    _require(module.RequestResponseCycle, _CYCLE_NAMES)
    bases = (_ClientProtocol, module.HttpToolsProtocol)
    return type("ClientProtocol", bases, {"unread_seconds": staticmethod(unread_seconds)})


def hide_unfinished_responses() -> None:
    """uvicorn logs an error when the router gives up on a client that does not read. The request's own line says so."""
    logging.getLogger("uvicorn.error").addFilter(lambda record: "without completing response" not in str(record.msg))


# Ray, inside a replica


@_optional("a replica's connections have no limits on headers or on time")
def use_client_protocol(unread_seconds: Callable[[], float]) -> None:
    """Serve opens the replica's listener after this, with whichever protocol uvicorn calls "auto"."""
    protocols = import_module("uvicorn.config").HTTP_PROTOCOLS
    default = protocols["auto"]
    protocols["auto"] = client_protocol(unread_seconds) or default


@_optional("Ray Serve reads each body ahead of the router, without limit")
def leave_hang_ups_to_the_router() -> None:
    """To notice a hang-up, Serve starts two tasks for each request and reads its body ahead.

    A request can opt out by a header, but an application cannot, so this makes every request seem to have it.
    """
    if not import_module("ray.serve._private.constants").RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD:
        replica = vars(import_module("ray.serve._private.replica"))
        replica["parse_disconnect_disabled_header"]  # raises KeyError if Serve no longer uses it
        replica["parse_disconnect_disabled_header"] = lambda headers: True


@_optional("the router cannot tell where Ray Serve listens, and assumes that other machines can reach it")
def serve_host() -> tuple[str | None, int] | None:
    """Where Serve listens on this cluster, if it is running."""
    client = import_module("ray.serve.context")._get_global_client(raise_if_no_controller_running=False)
    return (client.http_config.host, client.http_config.port) if client else None


# Ray, in `ladder serve`


def own_node_options(folder: Path) -> dict[str, Any]:
    """The arguments of `ray.init` that keep a node's files in `folder`."""
    return {"_temp_dir": str(folder)}


@_optional("Ray may fail to start on a busy machine")
def choose_agent_ports() -> None:
    """Give a node its agents' ports. Otherwise it waits for the agents to report them, and gives up after 15 s."""
    services, raylet = import_module("ray._private.services"), import_module("ray._raylet")
    start_raylet, persist_port, name = (
        services.start_raylet,
        raylet.persist_port,
        raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME,
    )
    if missing := {*_AGENT_PORTS, "session_dir", "node_id"} - inspect.signature(start_raylet).parameters.keys():
        raise AttributeError(f"start_raylet takes no {', '.join(missing)}")

    def start_with_ports(*arguments: Any, **options: Any) -> Any:
        options.update(zip(_AGENT_PORTS, unclaimed_ports(len(_AGENT_PORTS)), strict=True))
        given = inspect.signature(start_raylet).bind(*arguments, **options).arguments
        # Ray does not pass this one on to the node, so it goes in the file where the agent would report it.
        persist_port(given["session_dir"], given["node_id"], name, options["dashboard_agent_listen_port"])
        return start_raylet(*arguments, **options)

    vars(services)["start_raylet"] = start_with_ports


@_optional("an HAProxy that dies is restarted only by Ray Serve, which takes up to a minute")
def restart_dead_haproxy() -> int | None:
    """If this node's HAProxy has died, start it again with the routes that it had. Returns its exit status.

    Serve would replace the actor that manages it, after three health checks, with one that at first answers 404.
    """
    import ray

    client = import_module("ray.serve.context")._get_global_client(raise_if_no_controller_running=False)
    try:
        for manager in ray.get(client._controller.get_proxies.remote(), timeout=5).values() if client else ():
            status: int | None = ray.get(manager.__ray_call__.remote(_restart_if_dead), timeout=5)
            return status
    except ray.exceptions.RayTaskError as error:
        raise AttributeError(error.cause) from None
    except ray.exceptions.RayError:
        pass  # the manager is busy or is being replaced, and the next call tries again
    return None


def _restart_if_dead(manager: Any) -> int | None:
    """Runs on the event loop of Serve's HAProxyManager."""
    haproxy, lock, starting = manager._haproxy, manager._reload_lock, manager._haproxy_start_task
    status: int | None = haproxy._proc and haproxy._proc.returncode
    if status is None or lock.locked() or not starting.done():
        return None
    manager._haproxy_start_task = manager.event_loop.create_task(haproxy.start())  # a reload waits for this task
    return status
