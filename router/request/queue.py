"""Wait in a ladder's line. `core.line` decides who leaves it, and when."""

import asyncio
from collections.abc import Callable

from fallback_ladder.router.core.need import Need
from fallback_ladder.router.core.queue import Waiter, WaitQueue
from fallback_ladder.router.core.selector import Placement, Tried
from fallback_ladder.router.http.client import Client
from fallback_ladder.router.request.sse import KEEP_ALIVE

_KEEP_ALIVE_SECONDS = 10.0  # for a stream that has begun, so that no proxy on the way takes it for dead


async def wait_in_line(
    line: WaitQueue,
    client: Client,
    need: Need,
    tried: Tried,
    since: float,
    until: float,
    take: Callable[[Placement], None],
) -> None:
    """`take` is called the moment that the wait ends, before any other request can have the slot."""
    settled = asyncio.get_running_loop().create_future()

    def settle(placement: Placement) -> None:
        take(placement)
        settled.set_result(None)

    line.join(waiter := Waiter(need, tried, since, until, settle))
    try:
        while not settled.done():
            await asyncio.wait([settled], timeout=_KEEP_ALIVE_SECONDS)
            if need.continuing and not settled.done():
                await client.write(KEEP_ALIVE)
    finally:
        line.leave(waiter)
