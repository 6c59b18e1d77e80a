"""The connection to a real Valkey, behind an address that can be slowed or pointed elsewhere."""

import asyncio
import gc
import socket
import struct
from contextlib import suppress

import pytest
import uvloop

from fallback_ladder.rungs.cache.connection import RedisConnection
from fallback_ladder.rungs.cache.entry import CacheError
from support.valkey import Valkey


class Address:
    """Stands for a DNS name or a Service. While `is_open` is clear, it holds back replies."""

    def __init__(self, port):
        self.port, self.connections, self.requests, self.is_open = port, 0, b"", asyncio.Event()
        self.is_open.set()

    async def serve(self, reader, writer):
        self.connections += 1
        replies, server = await asyncio.open_connection("127.0.0.1", self.port)
        await asyncio.gather(self._pass(reader, server, False), self._pass(replies, writer, True))

    async def _pass(self, reader, writer, are_replies):
        with suppress(OSError):
            while data := await reader.read(2**16):
                if are_replies:
                    await self.is_open.wait()
                else:
                    self.requests += data
                writer.write(data)
        writer.close()


@pytest.fixture
async def address(valkey):
    address = Address(valkey.port)
    async with await asyncio.start_server(address.serve, "127.0.0.1") as server:
        address.store = RedisConnection(f"redis://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        yield address
        await address.store.close()


@pytest.mark.parametrize("write", [("SET", "a", "b"), ("EVAL", "return redis.call('SET', KEYS[1], 'b')", 1, "a")])
async def test_after_a_failover_the_next_write_reaches_the_new_primary(address, valkey, tmp_path, write):
    await address.store.call("PING")
    with Valkey(tmp_path) as promoted:
        valkey.client.replicaof("127.0.0.1", promoted.port)
        with pytest.raises(CacheError, match="read only"):
            await address.store.call(*write)
        address.port = promoted.port
        assert await asyncio.gather(*(address.store.call(*write) for _ in range(5))) == [b"OK"] * 5
        assert promoted.client.get("a") == b"b"


async def test_calls_wait_for_no_earlier_reply_and_one_that_gives_up_disturbs_no_other(address):
    address.is_open.clear()
    calls = [asyncio.create_task(address.store.call("ECHO", number)) for number in range(200)]
    async with asyncio.timeout(30):
        while address.requests.count(b"ECHO") < 200:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    for call in calls[::2]:
        call.cancel()
    address.is_open.set()
    assert await asyncio.gather(*calls[1::2]) == [b"%d" % number for number in range(1, 200, 2)]
    assert address.connections == 1


async def test_a_refused_command_fails_alone(address):
    wrong, right = await asyncio.gather(address.store.call("NO"), address.store.call("PING"), return_exceptions=True)
    assert ("unknown command" in str(wrong), wrong.is_hung, right, address.connections) == (True, False, b"PONG", 1)


async def test_a_cancellation_is_never_lost_whenever_it_comes(address):
    async def keep_reading():
        while True:
            await address.store.call("PING")

    for turns in range(40):
        task = asyncio.create_task(keep_reading())
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task], timeout=10)
        assert task.cancelled()


@pytest.mark.parametrize("login", ["", ":password@"], ids=["in a call", "in the greeting"])
async def test_a_reset_connection_leaves_no_error_for_the_log(monkeypatch, login):
    async def reset(reader, writer):
        await reader.read(1)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        writer.transport.abort()

    monkeypatch.delattr(asyncio.StreamReaderProtocol, "__del__")  # as when the collector comes to it last
    gc.collect()
    logged = []
    monkeypatch.setattr(asyncio.get_running_loop(), "call_exception_handler", logged.append)
    async with await asyncio.start_server(reset, "127.0.0.1") as server:
        store = RedisConnection(f"redis://{login}127.0.0.1:{server.sockets[0].getsockname()[1]}")
        with pytest.raises(CacheError, match="reset"):
            await store.call("PING")
        await store.close()
    del store
    await asyncio.sleep(0)
    gc.collect()
    assert logged == []


def test_closing_does_not_wait_for_a_server_that_has_stopped_reading():
    async def close_in_a_write(port):
        store = RedisConnection(f"redis://127.0.0.1:{port}")
        call = asyncio.create_task(store.call("SET", "a", bytes(2**25)))
        peer, _ = await asyncio.to_thread(server.accept)
        with peer:
            await asyncio.to_thread(peer.recv, 1)
            async with asyncio.timeout(10):
                await store.close()
        with pytest.raises(CacheError, match="closed"):
            await call

    with socket.create_server(("127.0.0.1", 0)) as server:
        uvloop.run(close_in_a_write(server.getsockname()[1]))
