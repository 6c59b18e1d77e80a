"""Read one server's answer. A stream is passed on as it comes. Both raise Failure."""

import math
from collections.abc import Awaitable, Callable, Sized
from typing import Any

from fallback_ladder.router.request import answer
from fallback_ladder.router.request.attempt import Attempt
from fallback_ladder.router.request.sse import DONE, EventReader
from fallback_ladder.router.request.stream import Stream
from fallback_ladder.rungs.codec import count, dig
from fallback_ladder.rungs.engines.answers import read_object, read_whole
from fallback_ladder.rungs.transport.connection import Connection
from fallback_ladder.rungs.transport.failure import Failure, Kind

MAX_ANSWER_BYTES = 64 * 2**20
# Waking for a token costs more than relaying it. So on a busy replica, a quick stream rests between reads, though
# never before its first token. The rest grows with the number of open requests.
_BUSY_REQUESTS, _REST_SECONDS_EACH, _LONGEST_REST_SECONDS = 64, 0.0005, 0.1


async def fetch_whole(attempt: Attempt, response: Connection, start: bytes = b"") -> dict[str, Any]:
    body = start + await response.read_up_to(MAX_ANSWER_BYTES)
    if len(body) > MAX_ANSWER_BYTES:
        raise Failure(Kind.FAILED, f"the answer is larger than {MAX_ANSWER_BYTES // 2**20} MiB")
    whole, endpoint = read_whole(body, attempt.ask.chat), attempt.endpoint
    attempt.heard()
    if endpoint.traits.truncates and (context := endpoint.context_tokens):
        read = count(dig(whole, "usage", "prompt_tokens")) or 0
        if read >= context - 1:
            raise Failure(Kind.TOO_LONG, "the server cut the prompt short")
    if not whole.get("model"):
        whole["model"] = endpoint.model
    return whole


async def relay_stream(
    attempt: Attempt,
    response: Connection,
    stream: Stream,
    send: Callable[[bytes], Awaitable[None]],
    open_requests: Sized,
) -> bytes:
    """Returns the last events unsent, so that the slot can be freed before a slow client has read them."""
    reader, read = EventReader(), response.read
    received = await read()
    if received.startswith(b"{"):  # the server ignored `stream`
        whole = await fetch_whole(attempt, response, received)
        return b"".join([stream.accept(chunk) for chunk in answer.chunks(whole, attempt.ask.chat)])
    while True:
        outputs, gap = stream.outputs, math.inf
        events, is_complete, failure = _digest(reader, received, stream)
        if stream.outputs > outputs:
            gap = attempt.heard() / (stream.outputs - outputs)
            attempt.is_finished = stream.is_finished
        if is_complete:
            return events
        if events:
            await send(events)
        if failure:
            raise failure
        if len(open_requests) >= _BUSY_REQUESTS and not stream.is_finished:
            rest = min(len(open_requests) * _REST_SECONDS_EACH, _LONGEST_REST_SECONDS)
            if gap < rest:
                response.pause_reading(rest)
        received = await read()


def _digest(reader: EventReader, received: bytes, stream: Stream) -> tuple[bytes, bool, Failure | None]:
    """What to send the client, whether the answer is complete, and the failure that followed, if any."""
    events: list[bytes] = []
    has_ended = not received
    try:
        for data in reader.feed(received or b"\n\n"):
            if data == DONE:
                if stream.has_no_open_choice:
                    return b"".join(events), True, None
                has_ended = True
                break
            events.append(stream.accept(read_object(data)))
        if has_ended and not stream.is_finished:
            raise Failure(Kind.FAILED, "the stream ended with no finish reason")
    except Failure as failure:
        return b"".join(events), False, failure
    return b"".join(events), has_ended, None
