"""The client for model servers, against exact bytes."""

import asyncio
import gzip
import zlib

import pytest

from fallback_ladder.rungs.transport.connection import Address, header_lines
from fallback_ladder.rungs.transport.failure import Failure, Kind
from fallback_ladder.rungs.transport.pools import Connections
from support.router import until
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

    async def call(tenant=None):
        connection = await pool.open(Address("localhost", server.sockets[0].getsockname()[1], False), tenant)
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
    assert connection.pause_reading()
    asyncio.get_running_loop().call_later(0.05, connection.resume_reading)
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


@pytest.mark.parametrize("endless", [b"0\r\nx: " + b"y" * 2**21, b"0\r\n" + b"x: y\r\n" * 2**19], ids=["one", "many"])
async def test_trailers_without_end_fail(call, endless):
    connection, status, server = await call()
    server.write(CHUNKED + endless)
    await status
    with pytest.raises(Failure, match="trailers are too long"):
        await connection.read_up_to(100)
    server.close()


def compressed(encoding, body):
    return b"HTTP/1.1 200 OK\r\ncontent-encoding: %b\r\ncontent-length: %d\r\n\r\n%b" % (encoding, len(body), body)


@pytest.mark.parametrize(
    "reply",
    [
        compressed(b"GZIP", gzip.compress(b"hello")),
        compressed(b"gzip", gzip.compress(b"he") + gzip.compress(b"llo")),
        compressed(b"deflate", zlib.compress(b"hello")),
        compressed(b"identity", b"hello"),
    ],
    ids=["gzip", "two members", "deflate", "identity"],
)
async def test_a_compressed_reply_is_read(call, reply):
    connection, status, server = await call()
    server.write(reply)
    assert (await status, await connection.read_up_to(100), connection.is_reusable) == (200, b"hello", True)
    server.close()


async def test_a_compressed_stream_is_read_as_it_comes(call):
    connection, status, server = await call()
    server.write(b"HTTP/1.1 200 OK\r\ncontent-encoding: gzip\r\n\r\n")
    await status
    compressor = zlib.compressobj(wbits=31)
    for event in (b"data: 1\n\n", b"data: 2\n\n"):
        server.write(compressor.compress(event) + compressor.flush(zlib.Z_SYNC_FLUSH))
        assert await connection.read() == event
    server.close()


async def test_a_reply_that_expands_greatly_is_read_in_bounded_parts(call):
    connection, status, server = await call()
    server.write(compressed(b"gzip", gzip.compress(bytes(2**22)) * 100))
    await status
    sizes = []
    while part := await connection.read():
        sizes.append(len(part))
    assert (sum(sizes), max(sizes)) == (100 * 2**22, 2**17)
    server.close()


@pytest.mark.parametrize(("encoding", "words"), [(b"gzip", "cannot be decompressed"), (b"br", "compressed with br")])
async def test_compression_that_cannot_be_read_is_named(call, encoding, words):
    connection, status, server = await call()
    server.write(compressed(encoding, b"hello"))

    async def read():
        await status
        await connection.read()

    with pytest.raises(Failure, match=words):
        await read()
    server.close()


async def idle(pool, call, tenant=None):
    connection, status, server = await call(tenant)
    server.write(OK)
    await status
    await connection.read_up_to(100)
    pool.keep(connection)
    return connection, server


@pytest.mark.parametrize("stray", [OK, b"\r\n", b"HT"], ids=["a response", "a blank line", "part of one"])
async def test_stray_bytes_close_a_connection_and_end_reuse_of_that_servers_others(pool, call, stray):
    (first, server), (second, other) = await idle(pool, call), await idle(pool, call)
    server.write(stray)
    await until(lambda: not first.is_reusable)
    assert second.is_reusable
    assert pool.reuse(first.address) is None
    server.close()
    other.close()


async def test_idle_connections_are_one_tenants_each_and_are_capped_overall(pool, call):
    pool.max_idle = 2
    kept = {tenant: await idle(pool, call, tenant) for tenant in "abc"}
    address = kept["a"][0].address
    assert not kept["a"][0].is_reusable, "the oldest is closed"
    assert [pool.reuse(address, tenant) for tenant in (None, *"abc")] == [None, None, kept["b"][0], kept["c"][0]]
    for connection, server in kept.values():
        connection.close()
        server.close()
