"""The board as a Ray actor. It outlives any replica, and ends by itself once none has called for a while."""

import asyncio
import os
import time
from functools import partial
from typing import Any, cast

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fallback_ladder.router.fleet.board import Board
from fallback_ladder.router.fleet.member import BoardUnreachable

_NAMESPACE = "fallback-ladder"
_CALL_SECONDS = 3.0
_FIRST_CALL_SECONDS = 20.0  # its process may have yet to start
_ABANDONED_SECONDS = 300.0


class BoardActor:
    def __init__(self) -> None:
        self._board = Board()
        self._called_at = time.monotonic()
        self._watchdog: asyncio.Task[None] | None = None

    async def call(self, method: str, *arguments: Any) -> Any:
        self._called_at = time.monotonic()
        self._watchdog = self._watchdog or asyncio.create_task(self._end_when_abandoned())
        return await getattr(self._board, method)(*arguments)

    async def _end_when_abandoned(self) -> None:
        while (left := self._called_at + _ABANDONED_SECONDS - time.monotonic()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(left)
        os._exit(0)


class RemoteBoard:
    """Has every method of Board. Each raises BoardUnreachable, and the next call finds or starts a new actor."""

    def __init__(self, application: str) -> None:
        self._name = f"board-{application}"
        self._actor: Any = None
        self._search: asyncio.Future[Any] | None = None
        self._patience = _FIRST_CALL_SECONDS

    def __getattr__(self, method: str) -> Any:
        return partial(self._call, method)

    def as_board(self) -> Board:
        return cast(Board, self)

    def end(self) -> None:
        if self._actor is not None:
            ray.kill(self._actor)

    async def _call(self, method: str, *arguments: Any) -> Any:
        patience, self._patience = self._patience, _CALL_SECONDS
        try:
            async with asyncio.timeout(patience):
                if self._actor is None:
                    # It blocks while Ray's head is away, and one for each call would use up the loop's threads.
                    self._search = self._search or asyncio.ensure_future(asyncio.to_thread(self._find_or_start))
                    self._actor = await asyncio.shield(self._search)
                return await self._actor.call.remote(method, *arguments)
        except TimeoutError:
            raise BoardUnreachable from None
        except (RayError, ValueError):
            self._actor = self._search = None
            raise BoardUnreachable from None

    def _find_or_start(self) -> Any:
        options = {"name": self._name, "namespace": _NAMESPACE, "lifetime": "detached", "get_if_exists": True}
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)  # beside a replica
        return ray.remote(BoardActor).options(num_cpus=0, scheduling_strategy=here, **options).remote()
