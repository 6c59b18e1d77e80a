"""What every host needs in order to listen."""

import asyncio
import ctypes
import errno
import gc
import random
import resource
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fallback_ladder.rungs.config.checks import exposure
from fallback_ladder.rungs.config.source import Rule
from fallback_ladder.rungs.loopback import is_loopback

Ready = Callable[[str, dict[str, Any]], None]  # given the router's URL and its status
KEEP_ALIVE_SECONDS = 620  # longer than a cloud load balancer's, so that it is never handed a closing connection
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from malloc.h
_REUSED_BUFFER_BYTES = 4 * 2**20
_GIVE_BACK_SECONDS = 30
_GIVE_BACK_SHARE = 0.001  # of the time, at most, since requests wait meanwhile
_OPEN_FILES = (65536, 10240)  # macOS allows only the second
_claims: list[socket.socket] = []  # open until this process ends


class HostError(Exception):
    """The router cannot be started. The message names the cause and the fix."""


def bind(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=4096)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise HostError(f"Port {port} on {host} is already in use. Stop what uses it, or give --port.") from None
        raise HostError(f"Cannot listen on {host}, port {port}: {error}. Check --host and --port.") from None


def free_port(host: str = "127.0.0.1", port: int = 0) -> int:
    """The port, or any if it is 0, once it has been seen to be free."""
    with bind(host, port) as listener:
        return int(listener.getsockname()[1])


def unclaimed_ports(count: int) -> list[int]:
    """Free ports for a program that binds them much later. They lie below those that the kernel hands out meanwhile.

    Holding the UDP port of the same number tells every router on this machine that the TCP port is spoken for.
    """
    found: list[int] = []
    for port in random.sample(range(20000, 21000), 1000):
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind(("127.0.0.1", port))
            found.append(free_port(port=port))
        except (OSError, HostError):
            claim.close()
            continue
        _claims.append(claim)
        if len(found) == count:
            return found
    raise HostError("Ray needs a few ports from 20000 to 20999, and all are in use.")


def rules_for(host: str | None) -> list[Rule]:
    return [] if is_loopback(host) else [exposure]


def url_of(host: str, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def tune_allocator() -> None:
    """Call it before threads start. It is for glibc; another C library has no such function, or ignores these."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        # Each large buffer would go back to the kernel, and faulting its pages in again is a third of an agent's turn.
        mallopt(_M_MMAP_THRESHOLD, _REUSED_BUFFER_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 4 * _REUSED_BUFFER_BYTES)
        # Each thread would have a heap of its own, and `malloc_trim` leaves the free top of those alone.
        mallopt(_M_ARENA_MAX, 1)


def tune_collector() -> None:
    """Stop the collector from scanning what start-up has loaded. Only in the loop of a router's own process."""
    gc.freeze()
    gc.set_threshold(20_000)
    _give_back_memory(getattr(ctypes.CDLL(None), "malloc_trim", None))


def _give_back_memory(trim: Callable[[int], int] | None) -> None:
    """Now and then. Or what a reload replaced would wait long for the collector, and a burst's peak would stay."""
    started = time.monotonic()
    gc.collect()
    if trim:
        trim(0)
    delay = max(_GIVE_BACK_SECONDS, (time.monotonic() - started) / _GIVE_BACK_SHARE)
    asyncio.get_running_loop().call_later(delay, _give_back_memory, trim)


def allow_many_sockets() -> None:
    """Raise the limit on open files, which is usually 1,024. Each stream takes two sockets."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _OPEN_FILES:
        with suppress(ValueError, OSError):
            limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            return resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, limit), hard))
    return None
