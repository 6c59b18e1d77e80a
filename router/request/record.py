"""What happened to one request, for the log and the metrics. It never holds a prompt or a key."""

from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct, field

NONE, ANONYMOUS = "none", "anonymous"


class Outcome(StrEnum):
    OK = "ok"
    CACHED = "cached"
    STATIC = "static"
    REJECTED = "rejected"  # the request was at fault
    REFUSED = "refused"  # nothing could answer it
    BROKEN = "broken"  # a stream ended in an error event
    CANCELLED = "cancelled"  # the client left


class Record(Struct):
    id: str
    started: float
    ladder: str = NONE
    tenant: str = NONE
    rung: str = NONE
    outcome: Outcome = Outcome.CANCELLED
    stream: bool = False
    reasons: Mapping[str, str] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    resumed_from: list[str] = field(default_factory=list)
    first_token: tuple[str, float] | None = None  # the model rung that sent it, and after how many seconds
    waited: float = 0.0
    prompt_tokens: int = 0
    completion_tokens: dict[str, int] = field(default_factory=dict)  # by rung
    error: str | None = None
    traceparent: str | None = None

    def wrote(self, rung: str, tokens_in_all: int) -> None:
        """Credit the rung with whatever part of the answer is not yet accounted for."""
        tokens = self.completion_tokens
        tokens[rung] = tokens.get(rung, 0) + max(tokens_in_all - sum(tokens.values()), 0)
