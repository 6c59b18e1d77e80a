"""The client that carries completions, against exact bytes."""

import asyncio

import pytest

from fallback_ladder.rungs.transport.connection import Address, header_lines
from fallback_ladder.rungs.transport.failure import Failure, Kind
from fallback_ladder.rungs.transport.pools import Connections
from support.tools import free_port

HEAD = b"POST / HTTP/1.1\r\nhost: x\r\n"
OK = b"HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\nhello"
CHUNKED = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n"


@pytest.fixture
async def pool():
    yield (pool := Connections())
    pool.close()


@pytest.fixture
async def call(pool):
    """Sends one request. Gives the client's connection, the status to come, and the server's writer."""
    writers = asyncio.Queue()

    async def accept(reader, writer):
        await reader.readuntil(b"{}")
        writers.put_nowait(writer)

    async def call():
        connection = await pool.open(Address("localhost", server.sockets[0].getsockname()[1], False))
        return connection, asyncio.create_task(connection.send(HEAD, b"{}")), await writers.get()

    server = await asyncio.start_server(accept, "127.0.0.1", 0)
    yield call
    server.close()


@pytest.mark.parametrize(
    ("reply", "is_reusable"),
    [
        (OK, True),
        (CHUNKED + b"0\r\n\r\n", True),
        (b"HTTP/1.1 100 Continue\r\n\r\n" + OK, True),
        (OK.replace(b"OK\r\n", b"OK\r\nConnection: close\r\n"), False),
        (OK + OK, False),
    ],
    ids=["length", "chunked", "interim", "close", "unasked"],
)
async def test_a_response_is_read_and_only_a_clean_connection_is_reused(pool, call, reply, is_reusable):
    connection, status, server = await call()
    server.write(reply)
    assert (await status, await connection.read_up_to(100)) == (200, b"hello")
    pool.keep(connection)
    assert pool.reuse(connection.address) is (connection if is_reusable else None)
    server.close()


async def test_a_body_with_no_length_ends_with_its_connection(call):
    connection, status, server = await call()
    server.write(b"HTTP/1.0 200 OK\r\n\r\nhello")
    server.close()
    assert (await status, await connection.read_up_to(100), connection.is_reusable) == (200, b"hello", False)


@pytest.mark.parametrize("reply", [CHUNKED, OK.replace(b"5", b"9")], ids=["chunked", "length"])
async def test_a_body_that_is_cut_short_is_delivered_and_then_broken(call, reply):
    connection, status, server = await call()
    server.write(reply)
    server.close()
    assert (await status, await connection.read()) == (200, b"hello")
    with pytest.raises(Failure, match="connection was lost"):
        await connection.read()


async def test_a_connection_in_mid_response_is_never_reused(pool, call):
    connection, status, server = await call()
    server.write(CHUNKED)
    await status
    pool.keep(connection)
    assert pool.reuse(connection.address) is None
    server.close()


@pytest.mark.parametrize(
    "reply", [b"SSH-2.0-OpenSSH\r\n", b"HTTP/1.1 200 OK\r\nx: " + b"y" * 2**20], ids=["ssh", "endless"]
)
async def test_a_reply_that_is_no_response_fails(call, reply):
    _, status, server = await call()
    server.write(reply)
    with pytest.raises(Failure) as failure:
        await status
    assert failure.value.kind is Kind.FAILED
    server.close()


async def test_a_pause_in_reading_only_delays(call):
    connection, status, server = await call()
    server.write(CHUNKED)
    assert (await status, await connection.read()) == (200, b"hello")
    connection.pause_reading(0.05)
    server.write(b"1\r\na\r\n")
    server.write(b"1\r\nb\r\n0\r\n\r\n")
    assert (await connection.read(), await connection.read(), connection.is_reusable) == (b"ab", b"", True)
    server.close()


async def test_a_closed_port_is_a_refusal(pool):
    with pytest.raises(Failure) as failure:
        await pool.open(Address("localhost", free_port(), False))
    assert (failure.value.kind, failure.value.summary) == (Kind.REFUSED, "connection refused")


def test_a_header_cannot_hold_a_line_break():
    with pytest.raises(Failure, match="line break"):
        header_lines({"x-team": "a\r\nx-other: b"})
