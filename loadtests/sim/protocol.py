"""Reads a completion request and refuses a bad one as vLLM does."""

from dataclasses import dataclass
from typing import Any

from fallback_ladder.loadtests.sim import text
from fallback_ladder.rungs import codec

_MAX_CHOICES = 128
_ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError", 503: "Service Unavailable"}


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        self.body = {"error": {"message": message, "type": _ERROR_TYPES[status], "param": param, "code": status}}


@dataclass(frozen=True, slots=True)
class Generation:
    """What to generate for one request."""

    chat: bool
    seed: int
    start: int
    """Tokens of the answer that the request already holds."""
    prompt_tokens: int
    output_tokens: int
    finish_reason: str
    choices: int
    stream: bool
    include_usage: bool
    continuous_usage: bool

    def text(self, start: int, stop: int) -> str:
        return text.tokens(self.seed, self.start + start, self.start + stop)


def read_request(raw: bytes, *, chat: bool, model: str, context_tokens: int) -> Generation:
    body = _read_object(raw)
    if body.get("model") not in (None, "", model):
        raise ApiError(f"The model `{body['model']}` does not exist.", "model", 404)
    options = body.get("stream_options") or {}
    if not isinstance(options, dict):
        raise ApiError("`stream_options` must be an object.", "stream_options")
    if options and not body.get("stream"):
        raise ApiError("Stream options can only be defined when `stream=True`.", "stream_options")
    choices = _count(body, "n") or 1
    if choices > _MAX_CHOICES:
        raise ApiError(f"n must be at most {_MAX_CHOICES}, got {choices}.", "n")

    prompt, start = _read_chat(body) if chat else _read_prompt(body)
    prompt_tokens = text.count_tokens(prompt) + start
    limit = _count(body, "max_completion_tokens") or _count(body, "max_tokens")
    room = _room(prompt_tokens, limit, context_tokens)
    length = text.asked_length(prompt) or (None if limit else text.DEFAULT_ANSWER_TOKENS)
    left = None if length is None else max(0, length - start)
    stops = left is not None and left <= room
    return Generation(
        chat=chat,
        seed=text.seed_of(prompt),
        start=start,
        prompt_tokens=prompt_tokens,
        output_tokens=room if left is None else min(left, room),
        finish_reason="stop" if stops else "length",
        choices=choices,
        stream=bool(body.get("stream")),
        include_usage=bool(options.get("include_usage")),
        continuous_usage=bool(options.get("include_usage") and options.get("continuous_usage_stats")),
    )


def _read_object(raw: bytes) -> dict[str, Any]:
    try:
        body = codec.loads(raw)
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise ApiError("The body must be a JSON object.")
    return body


def _count(body: dict[str, Any], name: str) -> int | None:
    value = body.get(name)
    if value is None:
        return None
    if not isinstance(value, int) or value < 1:
        raise ApiError(f"{name} must be at least 1, got {value}.", name)
    return value


def _room(prompt_tokens: int, limit: int | None, context_tokens: int) -> int:
    if limit is not None and limit > context_tokens:
        raise ApiError(f"max_tokens={limit} cannot be greater than max_model_len={context_tokens}.", "max_tokens")
    if prompt_tokens >= context_tokens:
        raise ApiError(
            f"This model's maximum context length is {context_tokens} tokens. "
            f"However, your prompt contains {prompt_tokens} input tokens.",
            "input_tokens",
        )
    return min(limit or context_tokens, context_tokens - prompt_tokens)


def _read_chat(body: dict[str, Any]) -> tuple[str, int]:
    messages = body.get("messages")
    if not isinstance(messages, list) or not messages or not all(isinstance(m, dict) and "role" in m for m in messages):
        raise ApiError("`messages` must be a list of messages, each with a `role`.", "messages")
    turns = [(str(message["role"]), _content(message.get("content"))) for message in messages]
    if not body.get("continue_final_message"):
        return text.chat_prompt(turns), 0
    if body.get("add_generation_prompt", True):
        raise ApiError("Cannot set both `continue_final_message` and `add_generation_prompt` to True.")
    return text.chat_prompt(turns[:-1]), len(turns[-1][1].split())


def _content(content: object) -> str:
    if isinstance(content, list):
        return "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return "" if content is None else str(content)


def _read_prompt(body: dict[str, Any]) -> tuple[str, int]:
    prompt = body.get("prompt")
    if isinstance(prompt, list) and len(prompt) == 1:
        prompt = prompt[0]
    if not isinstance(prompt, str) or not prompt:
        raise ApiError("The simulator takes one non-empty string as `prompt`.", "prompt")
    return text.split_continuation(prompt)
