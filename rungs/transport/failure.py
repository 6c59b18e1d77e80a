"""Every way in which a call to a model server goes wrong, classified once."""

import errno
import math
import os
import re
import resource
import socket
import ssl
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from typing import Any

from fallback_ladder.rungs.codec import dig, loads
from fallback_ladder.rungs.transport.overflow import is_overflow

_OVERLOADED = re.compile(
    r"overloaded|queue is full|\bbusy\b|too many (queued |pending )?requests|rate.?limit"
    r"|Context size has been exceeded",
    re.IGNORECASE,
)
# Some hosted APIs report an empty account as 429, though waiting does not help.
_OUT_OF_CREDIT = re.compile(
    r"insufficient.?(quota|balance|credit|funds)|billing_|exceeded_current_quota", re.IGNORECASE
)
FILTERED = "content_filter"  # the code that a client gets for any filter's refusal
_FILTER_DETAILS = re.compile(r"^(flagged|content_?filter|moderation|block_?reason|safety_?ratings)", re.IGNORECASE)
_FILTER_CODES = re.compile(
    r"content.?(filter|policy|block)|moderation|guardrail|policy.?violation|prohibited.?content|\bsafety\b"
    r"|data.?inspection",
    re.IGNORECASE,
)
_FILTER_WORDS = re.compile(
    r"\b(input|prompt|request|content|message|response|output)s? (was|were|is|has been) (flagged|filtered)\b"
    r"|\b(blocked|rejected|refused|flagged) (by|due to|as a result of) [\w' ]{0,30}"
    r"(content (filter|policy|management)|moderation|guardrail|safety (system|filter))",
    re.IGNORECASE,
)
_READ_FIELDS = ("message", "error", "detail", "type", "error_type", "param", "code", "object", "status", "request_id")
_OUR_SHORTAGES = {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM}
_NO_SUCH_NAME = (socket.EAI_NONAME, socket.EAI_NODATA)


class Kind(Enum):
    REFUSED = auto()  # nothing takes connections there
    BROKEN = auto()  # the connection was lost
    TIMEOUT = auto()
    FAILED = auto()  # an error, or a reply that holds no answer
    MISCONFIGURED = auto()  # the router's key, account, model name or URL is wrong
    OVERLOADED = auto()
    TOO_LONG = auto()
    REJECTED = auto()  # the request is at fault, or asks more than this server can do
    FINAL = auto()  # no other rung may be tried: a content filter refused it, or its answer is too large anywhere
    UNSUPPORTED = auto()  # a healthy server cannot do this: it lacks the route, or did not continue the answer
    OURS = auto()  # the router itself ran out of files or memory
    MOVED = auto()  # the router took the request out of the server's queue
    YIELDED = auto()  # the router gave its place to a request of a better priority


@dataclass(frozen=True, slots=True)
class ServerError:
    """The fields of a server's error body. They may quote a prompt or a key."""

    status: int
    message: str
    type: str | None = None
    param: str | None = None
    code: str | None = None
    details: str = ""  # the rest of its text, such as the error of the provider behind a gateway


class Failure(Exception):
    """A call that went wrong. `summary` holds none of the server's text, so it is safe to log; `error` is not."""

    def __init__(
        self, kind: Kind, summary: str, error: ServerError | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(summary)
        self.kind, self.summary, self.error, self.retry_after = kind, summary, error, retry_after

    def drop_frames(self) -> None:
        """Once it is caught. They refer back to it, which would leave a whole request to the garbage collector."""
        self.__traceback__ = None


class NotAsAsked(Failure):
    """A healthy server answered, but ignored the form that the request demands."""

    def __init__(self, field: str, summary: str) -> None:
        super().__init__(Kind.UNSUPPORTED, summary)
        self.field = field


def from_failed_connect(cause: OSError) -> Failure:
    """Only an error that is known to mean a dead server takes one down at once. After any other, a canary decides."""
    numbers = _error_numbers(cause)
    # With no file to open, a name lookup or a certificate check fails in any way at all.
    if errno.ECONNREFUSED not in numbers and (shortage := _OUR_SHORTAGES & (numbers | {_shortage_now()})):
        return _from_shortage(min(shortage))
    if isinstance(cause, ssl.SSLError):
        return Failure(
            Kind.REFUSED, f"TLS failed: {getattr(cause, 'verify_message', 'the handshake did not complete')}"
        )
    if isinstance(cause, socket.gaierror):
        return Failure(Kind.REFUSED if cause.errno in _NO_SUCH_NAME else Kind.BROKEN, "the host is not found")
    if errno.ECONNREFUSED in numbers:
        return Failure(Kind.REFUSED, "connection refused")
    if numbers & {errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN}:
        return Failure(Kind.REFUSED, "there is no route to the host")
    if isinstance(cause, TimeoutError | ConnectionResetError):
        return Failure(Kind.BROKEN, "the connection was lost")
    return Failure(Kind.BROKEN, f"could not connect ({', '.join(map(os.strerror, sorted(numbers))) or 'no cause'})")


def _error_numbers(cause: OSError) -> set[int]:
    """The system's own. If a host's addresses failed in different ways, only the message has them."""
    if isinstance(cause, socket.gaierror | ssl.SSLError):
        return set()  # these number their errors in their own way
    return {cause.errno} if cause.errno else set(map(int, re.findall(r"\[Errno (\d+)\]", str(cause))))


def _shortage_now() -> int | None:
    """The error number, if the router cannot open the few files that a name lookup takes."""
    try:
        with ExitStack() as opened:
            for _ in range(3):
                opened.enter_context(socket.socket())
    except OSError as error:
        return error.errno
    return None


def _from_shortage(number: int) -> Failure:
    if number == errno.EMFILE:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return Failure(Kind.OURS, f"the router has used all of its {limit:,} open files; raise `ulimit -n`")
    return Failure(Kind.OURS, f"the router's own machine cannot open a socket ({os.strerror(number)})")


def from_response(status: int, body: bytes, retry_after: str | None = None) -> Failure:
    try:
        error = _read_error(status, loads(body))
    except ValueError:
        error = ServerError(status, body[:2000].decode(errors="replace"))
    kind = _kind(error)
    summary = f"HTTP {status}"
    if kind is Kind.FINAL:
        summary += ": the server's content filter refused the request"
    elif kind is Kind.TOO_LONG and status == 403:  # which a client would take to be about its key
        error = replace(error, status=400)
    elif status in (401, 403) and kind is Kind.MISCONFIGURED:
        summary += ": the server refuses the router's credentials; check this rung's `api_key` and `headers`"
        error = ServerError(status, "")  # some servers quote part of the key
    elif _is_out_of_credit(error):
        summary += ": this rung's account has no credit or quota left"
    elif kind is Kind.MISCONFIGURED:
        summary += ": check this rung's `url` and `model`"
    return Failure(kind, summary, error, _seconds(retry_after))


def from_error_body(body: Any) -> Failure:
    """An error that came under HTTP 200, as a stream's event or as a whole answer."""
    fields = body.get("error") or body
    code = fields.get("code") if isinstance(fields, dict) else None
    error = _read_error(code if type(code) is int and 400 <= code < 600 else 500, body)
    if error.message.startswith("Input validation error"):  # TGI gives every event the same status
        error = _read_error(422, body)
    return Failure(_kind(error), "an error under HTTP 200", error)


def _read_error(status: int, body: Any) -> ServerError:
    if isinstance(body, list) and body:
        body = body[0]
    fields = body if isinstance(body, dict) else {"message": body}
    if isinstance(fields.get("error"), dict):
        fields = fields["error"]

    def text(*names: str) -> str | None:
        return next((fields[name] for name in names if isinstance(fields.get(name), str)), None)

    message = text("message", "error", "detail") or _all_text(fields.get("message") or fields.get("detail"))
    message = message or f"The model server answered {status}."
    kind, code = text("type", "error_type"), text("code")
    if status not in (401, 402, 404, 429) and _is_filtered(fields, f"{kind} {code}", message):
        status, code = status if status in (400, 403, 422, 451) else 400, FILTERED
    details = _all_text([value for name, value in fields.items() if name not in _READ_FIELDS])
    return ServerError(status, message, kind, text("param", "field"), code, details)


def _all_text(value: Any, depth: int = 6) -> str:
    """Without the parts of the request that a validator quotes."""
    if isinstance(value, dict):
        value = [inner for name, inner in value.items() if name not in ("input", "flagged_input")]
    if isinstance(value, list) and depth:
        return " ".join(filter(None, (_all_text(inner, depth - 1) for inner in value[:10])))[:2000]
    return value[:2000] if isinstance(value, str) else ""


def _is_filtered(fields: dict[str, Any], codes: str, message: str) -> bool:
    """Whether a content filter refused the request: by the error's details, its codes or its words."""
    details = [fields, *(value for value in fields.values() if isinstance(value, dict))]
    if any(_FILTER_DETAILS.search(name) for one in details for name, value in one.items() if value):
        return True
    if _FILTER_CODES.search(f"{codes} {dig(fields, 'innererror', 'code')} {dig(fields, 'metadata', 'error_type')}"):
        return True
    return bool(dig(fields, "metadata", "reasons")) or bool(_FILTER_WORDS.search(message[:1000]))


def _kind(error: ServerError) -> Kind:
    status, words = error.status, f"{error.type} {error.code} {error.message[:1000]}"
    if error.code == FILTERED:
        return Kind.FINAL
    if _is_out_of_credit(error):
        return Kind.MISCONFIGURED
    if status in (429, 529):
        return Kind.OVERLOADED
    is_busy = status >= 500 and _OVERLOADED.search(words)
    may_be_too_long = status in (400, 403, 422) or (status >= 500 and not is_busy)
    if status == 413 or (may_be_too_long and is_overflow(f"{words} {error.details[:1000]}", status)):
        return Kind.TOO_LONG
    if status in (400, 422):
        return Kind.REJECTED
    if status >= 500:
        return Kind.OVERLOADED if is_busy or (status == 503 and error.type == "Service Unavailable") else Kind.FAILED
    return Kind.MISCONFIGURED if 300 <= status <= 407 else Kind.FAILED


def _is_out_of_credit(error: ServerError) -> bool:
    if error.status == 429:
        return bool(_OUT_OF_CREDIT.search(f"{error.type} {error.code} {error.message[:1000]}"))
    return error.status == 402


def _seconds(retry_after: str | None) -> float | None:
    if not retry_after:
        return None
    try:
        seconds = float(retry_after)
    except ValueError:
        try:
            seconds = (parsedate_to_datetime(retry_after) - datetime.now(UTC)).total_seconds()
        except (ValueError, TypeError, OverflowError):
            return None
    return None if math.isnan(seconds) else seconds
