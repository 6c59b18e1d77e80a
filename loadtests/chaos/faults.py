"""What a server may do to one response on the wire. To add a fault, add a line to `FAULTS`."""

import gzip
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from itertools import pairwise
from random import Random
from typing import NamedTuple

_ERROR = b'{"error":{"message":"simulated","type":"InternalServerError","code":500}}'
_EARLY_HINTS = b"HTTP/1.1 103 Early Hints\r\nlink: </a>\r\n\r\n"
_LAST_CHUNK = b"0\r\n\r\n"


class Act(Enum):
    PAUSE = auto()
    """For a few milliseconds, so that what follows is read separately."""
    CLOSE = auto()
    RESET = auto()
    STALL = auto()


Step = bytes | Act


class Reply(NamedTuple):
    is_stream: bool
    events: list[bytes]
    """A whole answer has one: its body."""
    tokens: int
    """The events up to this many come before the first finish reason."""
    aborted: Callable[[int], list[bytes]]
    """The answer as an engine ends it when it is told to abort after this many tokens."""
    ignoring: Callable[[str], "Reply"]
    """The answer of a server that does not know this field of the request."""
    is_continuation: bool = False

    def head(self, extra: bytes = b"") -> bytes:
        kind = b"text/event-stream" if self.is_stream else b"application/json"
        return b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\ntransfer-encoding: chunked\r\n%b\r\n" % (kind, extra)

    def wire(self, events: list[bytes] | None = None, extra: bytes = b"") -> bytes:
        return self.head(extra) + _chunked(self.events if events is None else events) + _LAST_CHUNK

    def some(self, chance: Random) -> list[bytes]:
        """The start of the answer, and never its finish."""
        if self.is_stream:
            return self.events[: chance.randint(0, self.tokens)]
        return [self.events[0][: chance.randrange(len(self.events[0]))]]

    def event(self, data: bytes) -> bytes:
        return b"data: %b\n\n" % data if self.is_stream else data


@dataclass(frozen=True)
class Fault:
    steps: Callable[[Reply, Random], list[Step]]
    breaks: bool = True
    """False if the answer still arrives whole, so that it excuses no error."""
    weight: float = 1
    overloads: bool = False
    """The router is to leave the server alone for a moment."""


def response(status: int, body: bytes, extra: bytes = b"") -> bytes:
    head = b"HTTP/1.1 %d Simulated\r\ncontent-type: application/json\r\nx-simulated: true\r\n%b" % (status, extra)
    return b"%bcontent-length: %d\r\n\r\n%b" % (head, len(body), body)


def _chunked(events: list[bytes]) -> bytes:
    return b"".join(b"%x\r\n%b\r\n" % (len(event), event) for event in events if event)


def _split(data: bytes, chance: Random, cuts: int) -> list[Step]:
    places = [0, *sorted(chance.randrange(len(data)) for _ in range(cuts)), len(data)]
    steps: list[Step] = []
    for start, end in pairwise(places):
        steps += [data[start:end], Act.PAUSE]
    return steps[:-1]


def _cut(act: Act) -> Callable[[Reply, Random], list[Step]]:
    def steps(reply: Reply, chance: Random) -> list[Step]:
        start = reply.head() + _chunked(reply.some(chance))
        return [start[: len(start) - chance.choice((0, 0, 9, len(start)))], Act.PAUSE, act]

    return steps


def _ending_with(*data: bytes) -> Callable[[Reply, Random], list[Step]]:
    """Well-formed HTTP, whose stream stops early."""

    def steps(reply: Reply, chance: Random) -> list[Step]:
        if not reply.is_stream:
            return [reply.wire(list(data[:1]) or reply.some(chance))]
        return _split(reply.wire([*reply.some(chance), *map(reply.event, data)]), chance, 1)

    return steps


def _broken_json(reply: Reply, chance: Random) -> list[Step]:
    """One event is cut in half and the rest follow, so a router that skips it loses a word."""
    events, at = list(reply.events), chance.randrange(reply.tokens) if reply.is_stream else 0
    events[at] = events[at][: len(events[at]) // 2] + b"\n\n"
    return _split(reply.wire(events), chance, 1)


def _compressed(reply: Reply, chance: Random) -> list[Step]:
    return [reply.wire([gzip.compress(b"".join(reply.events), 1)], b"content-encoding: gzip\r\n")]


def _other_line_ends(reply: Reply, chance: Random) -> list[Step]:
    events = [b": ping\n\n" * reply.is_stream + event for event in reply.events]
    return _split(reply.wire([event.replace(b"\n", b"\r\n") for event in events]), chance, 4)


def _unframed(reply: Reply, chance: Random) -> list[Step]:
    """With no stated length, only the connection's end says where the body ends."""
    head = reply.head().replace(b"transfer-encoding: chunked", b"connection: close")
    return [head + b"".join(reply.some(chance)), Act.PAUSE, Act.CLOSE]


def _cut_after_finish(reply: Reply, chance: Random) -> list[Step]:
    """Only the usage and the [DONE] are lost."""
    return [reply.head() + _chunked(reply.events[:-2]), Act.CLOSE] if reply.is_stream else [reply.wire(), Act.CLOSE]


def _finish_twice(reply: Reply, chance: Random) -> list[Step]:
    return _split(reply.wire([*reply.events[:-2], *reply.events[-3:]] if reply.is_stream else None), chance, 2)


def _ignoring(field: str) -> Callable[[Reply, Random], list[Step]]:
    return lambda reply, chance: _split(reply.ignoring(field).wire(), chance, 2)


def _rest_as_reasoning(reply: Reply, chance: Random) -> list[Step]:
    """As vLLM does where the chat template leaves no closed think block before a prefill."""
    name = b'"reasoning":' if reply.is_continuation else b'"content":'
    return _split(reply.wire([event.replace(b'"content":', name) for event in reply.events]), chance, 2)


def _fixed(wire: bytes) -> Callable[[Reply, Random], list[Step]]:
    return lambda reply, chance: [wire]


NO_FAULT = Fault(lambda reply, chance: _split(reply.wire(), chance, chance.randrange(2)), breaks=False)
FAULTS = {
    "reset": Fault(_cut(Act.RESET), weight=3),
    "close": Fault(_cut(Act.CLOSE), weight=3),
    "stall": Fault(_cut(Act.STALL), weight=0.1),  # each holds a client for seconds
    "unframed and cut": Fault(_unframed),
    "early end": Fault(_ending_with()),
    "early [DONE]": Fault(_ending_with(b"[DONE]")),
    "error event": Fault(_ending_with(_ERROR, b"[DONE]")),
    "broken JSON": Fault(_broken_json),
    "abort": Fault(lambda reply, chance: _split(reply.wire(reply.aborted(chance.randrange(6))), chance, 1)),
    "starts again": Fault(_ignoring("continue_final_message")),
    "rest as reasoning": Fault(_rest_as_reasoning),
    "unasked gzip": Fault(_compressed),
    "500": Fault(_fixed(response(500, _ERROR))),
    "429": Fault(_fixed(response(429, _ERROR, b"retry-after: 0\r\n")), weight=0.05, overloads=True),
    "404": Fault(_fixed(response(404, _ERROR)), weight=0.3),
    "empty 200": Fault(_fixed(response(200, b"")), weight=0.3),
    "web page": Fault(_fixed(response(200, b"<html>Sign in</html>"))),
    "not HTTP": Fault(_fixed(b"\x15\x03\x01\x00\x02\x02\x46")),
    "split bytes": Fault(lambda reply, chance: _split(reply.wire(), chance, 12), breaks=False, weight=2),
    "CRLF and comments": Fault(_other_line_ends, breaks=False),
    "interim response": Fault(lambda reply, chance: [_EARLY_HINTS, Act.PAUSE, reply.wire()], breaks=False),
    "cut after the finish": Fault(_cut_after_finish, breaks=False),
    "finish twice": Fault(_finish_twice, breaks=False),
    "`stream` ignored": Fault(_ignoring("stream"), breaks=False),
    # In one write. HTTP/1.1 cannot tell a copy that comes after the next request from that request's answer.
    "repeated response": Fault(lambda reply, chance: [reply.wire() * 2], breaks=False),
    "no keep-alive": Fault(lambda reply, chance: [reply.wire(extra=b"connection: close\r\n"), Act.CLOSE], breaks=False),
}
