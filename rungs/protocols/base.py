"""What every protocol has: a request, an answer, a canary and an identity in the cache."""

from abc import ABC, abstractmethod
from typing import Any

from msgspec import Struct

from fallback_ladder.models.spec import Task
from fallback_ladder.rungs.codec import loads
from fallback_ladder.rungs.transport.failure import Failure, Kind, from_error_body

Json = dict[str, Any]
Prefixes = tuple[tuple[int, int], ...]  # the identity and the tokens of some starts of a prompt, shortest first


class InvalidRequest(Exception):
    """The client's mistake. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message, self.param = message, param


class Request(Struct, frozen=True):
    """A body, which is relayed as it is, and the little that routing needs to know about it."""

    protocol: "Protocol"
    body: Json
    prompt_tokens: int  # an estimate: the router has no tokenizer
    max_tokens: int | None = None
    stream: bool = False
    choices: int = 1
    features: frozenset[str] = frozenset()  # as a rung's `supports` names them
    conversation: int | None = None  # equal for every turn of one conversation
    batch_tokens: int | None = None  # to embed or rerank: all its texts, of which `prompt_tokens` is the longest
    prefill: str = ""  # the start of the answer, which a server must continue
    prefixes: Prefixes = ()  # none for a short prompt
    overlap: str = ""  # the end of `prefill`, if the body leaves it out for the server to write again
    sent: bytes | None = None  # if it is large: the client's own chat body, or nothing for any other API
    is_outlined: bool = False  # some of its texts were left as the JSON that came

    __repr__ = object.__repr__  # as in `Opaque`, which a frozen class cannot extend


class NotContinued(Failure):
    """A server did not write the rest of an answer, or may not have. `retry` is a request that would settle it."""

    def __init__(self, summary: str, retry: Request | None) -> None:
        super().__init__(Kind.UNSUPPORTED, summary)
        self.retry = retry


class Protocol(ABC):
    """One route of a model server's API. It keeps no state, so one object serves every request."""

    task: Task = "generate"  # of the ladders that serve it
    route: str  # below the API's base URL
    prompt_field: str
    cache_identity: bool | str  # hashed into cache keys, so it can never change

    @abstractmethod
    def read(self, body: Json) -> Request:
        """Raises InvalidRequest."""

    @abstractmethod
    def read_answer(self, raw: bytes) -> Json:
        """A whole answer. Raises Failure unless it really is one."""

    @abstractmethod
    def canaries(self, max_tokens: int) -> list[Json]:
        """Bodies for the smallest real request, without `model`. A server that rejects one may take the next."""

    def conform(self, body: Json, answer: Json) -> Json:
        """A whole answer, in the form that `body` asked for. Raises Failure if it cannot be given that form."""
        return answer

    def amend(self, request: Request, failure: Failure) -> Request | None:
        """The same request in another form, if that may get past this failure on the same server."""
        return failure.retry if isinstance(failure, NotContinued) else None

    def is_unserved(self, failure: Failure) -> bool:
        """Whether the failure means that a healthy server does not have this route."""
        return False

    def is_worth_caching(self, answer: Json) -> bool:
        return True

    def reissue(self, answer: Json) -> Json:
        """A cached answer, as a new response."""
        return answer


def read_object(raw: bytes) -> Json:
    """A whole answer or one event of a stream. Raises Failure if it is an error, or is not JSON."""
    try:
        body = loads(raw)
    except ValueError:
        body = None
    if type(body) is not dict:
        raise Failure(Kind.FAILED, "the answer is not a JSON object")
    if body.get("error") or body.get("object") == "error":
        raise from_error_body(body)
    return body


def estimate_tokens(text: str) -> int:
    """About four bytes to a token, and fewer outside ASCII."""
    if text.isascii():
        return len(text) // 4
    size = len(text.encode(errors="replace"))
    return size // 4 + (size - len(text)) // 8
