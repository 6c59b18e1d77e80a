"""What counts as an answer."""

from typing import Any

from fallback_ladder.rungs.codec import dig, loads
from fallback_ladder.rungs.transport.failure import Failure, Kind, from_error_body, is_error_body

_STANDARD = ("stop", "length", "tool_calls", "content_filter", "function_call")
_FINISHES = (
    {name: name for name in _STANDARD}
    | dict.fromkeys(("stop_sequence", "eos_token", "eos", "end_turn"), "stop")
    | dict.fromkeys(("max_tokens", "model_length", "repetition"), "length")
    | {"tool_use": "tool_calls"}
)


def standard_finish(reason: Any) -> str:
    """Raises Failure for `abort` and whatever else is not a normal end."""
    finish = _FINISHES.get(reason.lower()) if isinstance(reason, str) else None
    if finish is None:
        raise Failure(Kind.FAILED, "the answer was aborted" if reason else "the answer has no finish reason")
    return finish


def read_object(raw: bytes) -> dict[str, Any]:
    """A whole answer or one event of a stream. Raises Failure if it is an error, or is not JSON."""
    try:
        body = loads(raw)
    except ValueError:
        body = None
    if not isinstance(body, dict):
        raise Failure(Kind.FAILED, "the answer is not a JSON object")
    if is_error_body(body):
        raise from_error_body(body)
    return body


def read_whole(raw: bytes, chat: bool) -> dict[str, Any]:
    answer = read_object(raw)
    choices = answer.get("choices")
    if not choices or not isinstance(choices, list):
        raise Failure(Kind.FAILED, "HTTP 200 with no answer in it")
    for choice in choices:
        if not isinstance(dig(choice, "message" if chat else "text"), dict if chat else str):
            raise Failure(Kind.FAILED, "HTTP 200 with no answer in it")
        choice["finish_reason"] = standard_finish(choice.get("finish_reason"))
    return answer
