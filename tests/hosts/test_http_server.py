"""The router's own HTTP server: it agrees with uvicorn's, and never lets a broken response pass for a whole one."""

import asyncio
import gc
import json
import random
import weakref

import httpx2
import pytest

from fallback_ladder.router.hosts import client_limits
from support.asgi_server import connected, serving
from support.router import until

GET = b"GET / HTTP/1.1\r\nhost: x\r\n\r\n"
START = {"type": "http.response.start", "status": 200}


def part(body, more=False):
    return {"type": "http.response.body", "body": body, "more_body": more}


async def describe(scope, receive, send):
    """Answers with all that it was given, in the form that the query names."""
    body, more = b"", True
    while more:
        message = await receive()
        body, more = body + message.get("body", b""), message.get("more_body")
    seen = scope | {"client": scope["client"][0], "server": scope["server"][0], "body": body}
    text, form = repr(sorted(seen.items())).encode(), scope["query_string"]
    headers = [] if form in (b"stream", b"empty") else [(b"content-length", b"%d" % len(text))]
    headers += [(b"connection", b"close")] * (form == b"close")
    await send(START | {"status": {b"empty": 204, b"odd": 529}.get(form, 200), "headers": headers})
    for piece in () if form == b"empty" else (text[:9], b"", text[9:]):
        await send(part(piece, more=True))
    await send(part(b""))


def any_request(chance, is_last):
    method, body = chance.choice([b"GET", b"HEAD", b"POST", b"DELETE"]), chance.randbytes(chance.choice([0, 5, 3000]))
    path = chance.choice([b"/", b"/v1/a%20b", b"/%E2%82%AC%ff", b"//x/../y", b"http://host/z"])
    form = chance.choice([b"", b"?", b"?stream", b"?empty", b"?odd", b"?a=%20#b", *[b"?close"] * is_last])
    lines = chance.sample([b"Host: x", b"X-Same: 1", b"x-same:2 \t", b"x-empty:", b"X-Text: \xc3\xa9"], 3)
    if is_last and form != b"?close":
        lines.append(b"Connection: close")
    if chance.random() < 0.5:
        lines.append(b"Content-Length: %d" % len(body))
    else:
        lines.append(b"Transfer-Encoding: chunked")
        body = b"".join(b"%x\r\n%b\r\n" % (len(one), one) for one in (body[:3], body[3:]) if one) + b"0\r\n\r\n"
    return b"\r\n".join([b"%b %b%b HTTP/1.1" % (method, path, form), *lines, b"", body])


@pytest.mark.parametrize("root_path", ["", "/router"])
async def test_pipelined_requests_however_they_are_split_get_the_bytes_that_uvicorn_gives(root_path):
    chance, options = random.Random(12), {"date_header": False, "root_path": root_path}
    async with serving(describe, **options) as ours, serving(describe, http="httptools", **options) as theirs:
        for _ in range(100):
            count = chance.randint(1, 4)
            wire = b"".join(any_request(chance, at == count - 1) for at in range(count))
            cuts, answers = sorted(chance.sample(range(1, len(wire)), 4)), []
            for server in (ours, theirs):
                async with connected(server) as (reader, writer):
                    for start, end in zip([0, *cuts], [*cuts, None], strict=True):
                        writer.write(wire[start:end])
                        for _ in range(3):
                            await asyncio.sleep(0)
                    answers.append(await reader.read())
            assert answers[0] == answers[1], wire
            assert answers[0].count(b"HTTP/1.1 ") == count


async def test_a_client_that_expects_100_continue_is_asked_for_its_body():
    async with serving(describe) as server, connected(server) as (reader, writer):
        writer.write(b"POST / HTTP/1.1\r\nExpect: 100-Continue\r\ncontent-length: 5\r\nconnection: close\r\n\r\n")
        assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
        writer.write(b"hello")
        assert b"('body', b'hello')" in await reader.read()


async def test_a_trailer_is_a_header_of_neither_its_own_request_nor_the_next():
    async with serving(describe) as server, connected(server) as (reader, writer):
        writer.write(b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n0\r\nauthorization: late\r\n\r\n")
        writer.write(GET.replace(b"/", b"/?close", 1))
        answers = await reader.read()
    assert (answers.count(b" 200 OK"), b"late" in answers) == (2, False)


def sending(*messages):
    async def app(scope, receive, send):
        for message in messages:
            await send(message)

    return app


async def ask(app):
    async with serving(app) as server, httpx2.AsyncClient(trust_env=False) as client:
        return await client.get(f"http://127.0.0.1:{server.address[1]}")


@pytest.mark.parametrize("value", [b"a\r\nx-added: b", b"a\nb", b"a\rb", b"a\0"])
async def test_a_header_that_could_start_another_is_never_sent(value, caplog):
    response = await ask(sending(START | {"headers": [(b"x-given", value)]}, part(b"")))
    assert (response.status_code, "x-given" in response.headers) == (500, False)
    assert "control character" in caplog.text


async def test_an_application_that_sends_nothing_gives_an_error_in_openais_form():
    response = await ask(sending())
    assert (response.status_code, json.loads(response.content)["error"]["code"]) == (500, "internal_error")


@pytest.mark.parametrize(
    ("length", "message"),
    [(None, part(b"half", more=True)), (b"9", part(b"half")), (b"2", part(b"half"))],
    ids=["a stream with no end", "too short", "too long"],
)
async def test_a_broken_response_is_an_error_to_the_client(length, message):
    with pytest.raises(httpx2.RemoteProtocolError):
        await ask(sending(START | {"headers": [(b"content-length", length)] if length else []}, message))


async def test_the_time_for_a_head_does_not_cut_a_slow_answer_or_the_wait_for_the_next_request(monkeypatch):
    async def slow(scope, receive, send):
        await after_the_limit()
        await sending(START, part(b"."))(scope, receive, send)

    async def after_the_limit():
        """A silent connection that opens later is closed later."""
        async with connected(server) as (silent, _):
            assert await silent.read() == b""

    monkeypatch.setattr(client_limits, "HEAD_SECONDS", 0.5)
    async with serving(slow, timeout_keep_alive=600) as server, connected(server) as (reader, writer):
        writer.write(GET)
        await reader.readuntil(b"0\r\n\r\n")
        await after_the_limit()
        writer.write(GET)
        assert b" 200 " in await reader.readline()


async def test_an_idle_connection_is_closed_without_a_word():
    app = sending(START, part(b"."))
    async with serving(app, timeout_keep_alive=0.05) as server, connected(server) as (reader, writer):
        writer.write(GET)
        assert (await reader.read()).endswith(b"\r\n1\r\n.\r\n0\r\n\r\n")


async def test_a_server_that_stops_closes_idle_connections_and_finishes_open_requests():
    go_on = asyncio.Event()

    async def waiting(scope, receive, send):
        await go_on.wait()
        await sending(START, part(b"."))(scope, receive, send)

    async with serving(waiting) as server, connected(server) as (idle, _), connected(server) as (reader, writer):
        writer.write(GET)
        await until(lambda: server.server_state.tasks)
        server.should_exit = True
        assert await idle.read() == b""
        go_on.set()
        assert (await reader.read()).endswith(
            b"connection: close\r\ntransfer-encoding: chunked\r\n\r\n1\r\n.\r\n0\r\n\r\n"
        )
        await server.task


async def test_a_body_is_read_only_a_little_ahead_of_the_application():
    size, sizes, go_on = 30_000_000, [], asyncio.Event()

    async def late(scope, receive, send):
        await go_on.wait()
        while sum(sizes) < size:
            sizes.append(len((await receive())["body"]))
        await sending(START, part(b"."))(scope, receive, send)

    async with serving(late) as server, connected(server) as (reader, writer):
        writer.write(b"POST / HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (size, bytes(size)))
        await until(lambda: server.server_state.tasks)
        for _ in range(100):
            await asyncio.sleep(0)
        go_on.set()
        assert b" 200 " in await reader.readline()
    assert (sum(sizes), max(sizes) <= 2 * client_limits.BODY_READ_AHEAD_BYTES) == (size, True)


@pytest.mark.parametrize("wire", [b"", GET, GET * 3, b"POST / HTTP/1.1\r\ncontent-length: 9\r\n\r\nhalf"])
async def test_a_closed_connection_is_freed_without_the_garbage_collector(wire):
    async with serving(describe) as server:
        gc.disable()
        try:
            async with connected(server) as (_, writer):
                await until(lambda: server.server_state.connections)
                connection = weakref.ref(*server.server_state.connections)
                writer.write(wire)
            await until(lambda: connection() is None, seconds=4)
        finally:
            gc.enable()
