"""The log: one JSON object to a line, written by a thread so that a full pipe never holds up a request."""

import json
import logging
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import msgspec

from fallback_ladder.router.observe.log_file import LogFile, overflow_line
from fallback_ladder.router.observe.request_line import request_line
from fallback_ladder.router.request.record import Record

MAX_PENDING_LINES = 50_000
_FLUSH_SECONDS = 0.1
_encode_lines = msgspec.json.Encoder().encode_lines

Sink = Callable[[bytes], None]


def well_formed(text: str) -> str:
    """With U+FFFD for half a surrogate pair, which a server's JSON can hold and UTF-8 cannot."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class Journal:
    def __init__(self, sink: Sink | None = None) -> None:
        self._sink = sink or LogFile().write
        self._pending: deque[tuple[float, dict[str, Any] | Record]] = deque()
        self._dropped = 0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._write_until_closed, name="ladder-log", daemon=True)
        self._thread.start()

    def note(self, event: str, **fields: Any) -> None:
        self.add({"event": event, **fields})

    def close(self) -> None:
        self._closing.set()
        self._thread.join(1)

    def add(self, line: dict[str, Any] | Record) -> None:
        """A request's line is made by the thread, where many in a row cost less than one at a time."""
        if len(self._pending) < MAX_PENDING_LINES:
            self._pending.append((time.time(), line))
        else:
            self._dropped += 1

    def _write_until_closed(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(_FLUSH_SECONDS)
            lines = [self._pending.popleft() for _ in range(len(self._pending))]
            dropped = self._dropped
            self._dropped -= dropped
            if lines or dropped:
                try:
                    self._sink(_encoded(lines) + (overflow_line(dropped) if dropped else b""))
                except Exception:  # whatever goes wrong, this thread must live on to write later lines
                    self._dropped += len(lines) + dropped


def _encoded(pending: list[tuple[float, dict[str, Any] | Record]]) -> bytes:
    lines: list[object] = []
    for seconds, line in pending:
        at = datetime.fromtimestamp(seconds, UTC)
        lines.append(request_line(at, line) if isinstance(line, Record) else {"time": at} | line)
    try:
        return _encode_lines(lines)
    except UnicodeEncodeError:
        texts = (json.dumps(line, ensure_ascii=False, separators=(",", ":")) for line in msgspec.to_builtins(lines))
        return well_formed("".join(f"{text}\n" for text in texts)).encode()


class JournalHandler(logging.Handler):
    """Sends `logging` to the journal. An exception's own text may quote a prompt or a key, so it is left out."""

    def __init__(self, journal: Journal) -> None:
        super().__init__()
        self._journal = journal

    def emit(self, record: logging.LogRecord) -> None:
        fields: dict[str, Any] = {"message": record.getMessage()}
        if record.exc_info and (error := record.exc_info[1]):
            frames = traceback.extract_tb(error.__traceback__)
            fields.update(error=type(error).__name__, at=[f"{frame.filename}:{frame.lineno}" for frame in frames])
        self._journal.note(record.levelname.lower(), **fields)


def capture_logging(journal: Journal, *others: str) -> None:
    """For a process that is the router's own. Of the `others` loggers, only errors are kept."""
    for name in ("fallback_ladder", *others):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [JournalHandler(journal)], False
        logger.setLevel(logging.ERROR if name in others else logging.WARNING)
