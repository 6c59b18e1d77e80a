"""The connection to Redis or Valkey, for the cache, stored responses and the fleet's state alike."""

import asyncio
from contextlib import suppress
from typing import Any

from redis import RedisError, exceptions
from redis.asyncio import ConnectionPool
from redis.asyncio.connection import AbstractConnection

from fallback_ladder.rungs import sockets
from fallback_ladder.rungs.cache.entry import CacheError
from fallback_ladder.rungs.config.values import shown_url

TIMEOUT_SECONDS = 2.0  # for each reply, and for each step of connecting
_CONNECT_STEPS = 3
_ERRORS = (RedisError, OSError, ValueError, TypeError)
# After a failover, an old connection leads to a replica. A new one is led to the primary.
_WORTH_RECONNECTING = (exceptions.ConnectionError, exceptions.ReadOnlyError, exceptions.MasterDownError)

_Argument = bytes | str | float


class RedisConnection:
    """Every caller's commands go down one connection as they come, and the replies are read in the same order.

    So a call takes one round trip however many are open, and a caller that gives up costs nobody a new connection.
    """

    def __init__(self, url: str) -> None:
        self._url, self.shown = url, shown_url(url)
        self._session: _Session | None = None

    async def call(self, *command: _Argument) -> Any:
        """The server's raw reply. Raises CacheError. It may be sent twice, so it must be safe to repeat."""
        try:
            with suppress(*_WORTH_RECONNECTING):
                return await self._send(command)
            return await self._send(command)
        except _ERRORS as error:
            why = str(error)[:200] or "it did not answer in time"
            raise CacheError(f"{self.shown}: {why}", is_hung=isinstance(error, TimeoutError)) from None

    async def close(self) -> None:
        if self._session:
            self._session.task.cancel()
            await asyncio.wait([self._session.task])

    def _send(self, command: tuple[_Argument, ...]) -> asyncio.Future[Any]:
        if self._session is None or self._session.has_ended:
            options = {"protocol": 2, "driver_info": None, "socket_timeout": None}  # the shortest greeting
            pool = ConnectionPool.from_url(self._url, **options)
            self._session = _Session(pool.make_connection())  # type: ignore[no-untyped-call]
        return self._session.send(command)


class _Session:
    """One connection, until its first failure, which every open call then gets."""

    def __init__(self, connection: AbstractConnection) -> None:
        self.has_ended = False
        self._connection, connection.redis_connect_func = connection, self._greet
        self._writer: asyncio.StreamWriter | None = None
        self._unsent: asyncio.Queue[tuple[tuple[_Argument, ...], asyncio.Future[Any]]] = asyncio.Queue()
        self._unanswered: asyncio.Queue[asyncio.Future[Any]] = asyncio.Queue()
        self._open: set[asyncio.Future[Any]] = set()
        self.task = asyncio.create_task(self._run())

    def send(self, command: tuple[_Argument, ...]) -> asyncio.Future[Any]:
        reply = asyncio.get_running_loop().create_future()
        self._open.add(reply)
        reply.add_done_callback(self._open.discard)
        self._unsent.put_nowait((command, reply))
        return reply

    async def _run(self) -> None:
        failure: BaseException = OSError("the connection was closed")
        try:
            async with asyncio.timeout(_CONNECT_STEPS * TIMEOUT_SECONDS):
                await self._connection.connect()  # type: ignore[no-untyped-call]
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._write())
                tasks.create_task(self._read())
        except* _ERRORS as errors:
            failure = errors.exceptions[0]
        finally:
            self.has_ended = True
            for reply in self._open:
                if not reply.done():
                    reply.set_exception(failure)
            await self._connection.disconnect(nowait=True)
            if self._writer:
                await sockets.abort(self._writer)

    async def _greet(self, connection: AbstractConnection) -> None:
        self._writer = connection._writer  # the library lets go of it at the first error, before it has closed
        await connection.on_connect()

    async def _write(self) -> None:
        while True:
            command, reply = await self._unsent.get()
            if not reply.done():
                self._unanswered.put_nowait(reply)
                await self._connection.send_command(*command, check_health=False)

    async def _read(self) -> None:
        while True:
            reply = await self._unanswered.get()
            try:
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    value = await self._connection.read_response(disconnect_on_error=False)
            except _WORTH_RECONNECTING:
                raise
            except exceptions.ResponseError as refusal:
                if not reply.done():
                    reply.set_exception(refusal)
            else:
                if not reply.done():
                    reply.set_result(value)
