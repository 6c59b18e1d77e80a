"""Which of uvicorn's writes may wait, and for how long."""

import asyncio

import pytest

from fallback_ladder.router.hosts.joined_writes import JoiningTransport

WHOLE = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n"
STREAM = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
ALONE, BUSY = range(1), range(100)


class Socket:
    def __init__(self):
        self.writes, self.closed = [], False

    def write(self, data):
        assert not self.closed
        self.writes.append(data)

    def is_closing(self):
        return self.closed

    def close(self):
        self.closed = True


def written(open_requests, *writes):
    transport = JoiningTransport(socket := Socket(), open_requests)
    for data in writes:
        transport.write(data)
    return transport, socket


@pytest.mark.parametrize("open_requests", [ALONE, BUSY])
async def test_a_streams_events_never_wait(open_requests):
    assert written(open_requests, STREAM, b"first", b"second")[1].writes == [STREAM + b"first", b"second"]


async def test_a_lone_whole_answer_is_one_write_at_once():
    assert written(ALONE, WHOLE, b"{}")[1].writes == [WHOLE + b"{}"]


@pytest.mark.parametrize("writes", [[WHOLE, b"{}"], [STREAM], [b"HTTP/1.1 100 Continue\r\n\r\n"]])
async def test_what_is_held_is_sent_by_the_next_turn(writes):
    _, socket = written(BUSY, *writes)
    assert not socket.writes
    await asyncio.sleep(0)
    assert socket.writes == [b"".join(writes)]


async def test_closing_sends_what_is_held():
    transport, socket = written(BUSY, WHOLE, b"{}")
    transport.close()
    await asyncio.sleep(0)
    assert (socket.writes, socket.closed) == ([WHOLE + b"{}"], True)


async def test_nothing_is_written_to_a_client_that_has_left():
    _, socket = written(BUSY, WHOLE, b"{}")
    socket.close()
    await asyncio.sleep(0)
    assert not socket.writes


async def test_writelines_and_write_eof_do_not_overtake_a_held_head():
    transport, socket = written(BUSY, WHOLE)
    socket.write_eof = lambda: socket.writes.append("end")
    transport.writelines([b"{", b"}"])
    transport.write_eof()
    assert socket.writes == [WHOLE + b"{}", "end"]
