"""Server-sent events, however the network splits them."""

from typing import Any

from fallback_ladder.rungs.codec import dumps
from fallback_ladder.rungs.transport.failure import Failure, Kind

MAX_EVENT_BYTES = 8 * 2**20
DONE = b"[DONE]"
DONE_EVENT = b"data: [DONE]\n\n"
_LINE_FEED, _RETURN, _CLOSING_BRACE = b"\n\r}"
_DATA_AFTER_BOM = b"\xef\xbb\xbfdata:"


def frame(payload: Any) -> bytes:
    return b"data: %b\n\n" % dumps(payload)


class EventReader:
    def __init__(self) -> None:
        self._line = bytearray()
        self._data = bytearray()
        self._after_return = False

    def feed(self, received: bytes) -> list[bytes]:
        """The data of each event that these bytes complete. Raises Failure."""
        if self._after_return or _RETURN in received:
            received = self._with_line_feeds(received)
        elif not (self._line or self._data) and received.startswith(b"data: {") and received.endswith(b"}\n\n"):
            whole = received[6:-2].split(b"\n\ndata: ")
            for event in whole:
                if event[:1] != b"{" or event[-1] != _CLOSING_BRACE or _LINE_FEED in event:
                    break
            else:
                return whole  # as nearly every read is: whole events, each one line of JSON
        lines = received.split(b"\n")
        rest, data, events = lines.pop(), self._data, []
        if self._line and lines:
            lines[0] = bytes(self._line + lines[0])
            self._line.clear()
        for line in lines:
            if not line:
                self._check_size()
                if event := bytes(data).strip():
                    events.append(event)
                data.clear()
            elif line.startswith(b"data:"):
                data += line[5:]
                data += b"\n"
            elif line.startswith(b"error:"):  # older llama.cpp servers
                data += b'{"error":%b}' % line[6:]
            elif line.startswith(_DATA_AFTER_BOM):
                data += line[len(_DATA_AFTER_BOM) :] + b"\n"
        if rest or data:
            self._line += rest
            self._check_size()
        return events

    def _with_line_feeds(self, received: bytes) -> bytes:
        if self._after_return:
            received = received.removeprefix(b"\n")
        self._after_return = received.endswith(b"\r")
        return received.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

    def _check_size(self) -> None:
        if len(self._data) + len(self._line) > MAX_EVENT_BYTES:
            raise Failure(Kind.FAILED, f"a stream event is larger than {MAX_EVENT_BYTES // 2**20} MiB")
