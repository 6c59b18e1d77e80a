"""Reads a completion request and refuses a bad one as vLLM does."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fallback_ladder.loadtests.sim import text
from fallback_ladder.loadtests.sim.answer import Answer, Piece
from fallback_ladder.loadtests.sim.prefix_cache import Parts, parts_of
from fallback_ladder.rungs import codec

_MAX_CHOICES = 128
_PROBE_TIMEOUT_SECONDS = 20
_ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        self.body = {"error": {"message": message, "type": _ERROR_TYPES[status], "param": param, "code": status}}


@dataclass(frozen=True, slots=True)
class Generation:
    """What to generate for one request."""

    chat: bool
    answer: Answer
    start: int
    """Tokens of the answer that the request already holds."""
    prompt_tokens: int
    output_tokens: int
    finish_reason: str
    choices: int
    stream: bool
    include_usage: bool
    continuous_usage: bool
    parts: Parts

    def pieces(self, start: int, stop: int) -> Iterator[Piece]:
        return self.answer.pieces(self.start + start, self.start + stop)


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

    prompt, last_message, prefilled = _read_chat(body) if chat else _read_prompt(body)
    prompt_tokens = text.count_tokens(prompt) + prefilled
    limit = _count(body, "max_completion_tokens") or _count(body, "max_tokens")
    room = _room(prompt_tokens, limit, context_tokens)
    calls = _calls(body, text.asked_calls(last_message)) if chat else ()
    is_json = codec.dig(body, "response_format", "type") in ("json_object", "json_schema")
    runs_to_the_limit = limit and not calls and not is_json
    length = text.asked_length(prompt) or (prefilled + room + 1 if runs_to_the_limit else text.DEFAULT_ANSWER_TOKENS)
    reasoning = 0 if prefilled else text.asked_reasoning(last_message)  # a prefill comes after the think block
    answer = Answer(text.seed_of(prompt), length, reasoning, calls, is_json)
    start = min(prefilled, length)
    left = answer.tokens - start
    return Generation(
        chat=chat,
        answer=answer,
        start=start,
        prompt_tokens=prompt_tokens,
        output_tokens=min(left, room),
        finish_reason="length" if left > room else "tool_calls" if calls else "stop",
        choices=choices,
        stream=bool(body.get("stream")),
        include_usage=bool(options.get("include_usage")),
        continuous_usage=bool(options.get("include_usage") and options.get("continuous_usage_stats")),
        parts=parts_of(prompt),
    )


def read_token_ids(raw: bytes, *, chat: bool) -> list[int]:
    """Every four bytes of the prompt are one token."""
    body = _read_object(raw)
    prompt = (_read_chat(body) if chat else _read_prompt(body))[0].encode(errors="replace")
    return memoryview(prompt[: len(prompt) // 4 * 4]).cast("I").tolist()


def read_probe_timeout(given: str | None) -> float:
    with suppress(ValueError):
        if (seconds := float(_PROBE_TIMEOUT_SECONDS if given is None else given)) > 0:
            return seconds
    raise ApiError("`timeout_s` must be a number above 0.", "timeout_s")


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


def _calls(body: dict[str, Any], asked: int) -> tuple[str, ...]:
    """The names of the tools to call: each one offered, in turn."""
    tools, choice = body.get("tools") or [], body.get("tool_choice") or "auto"
    offered = [codec.dig(tool, "function", "name") for tool in tools] if isinstance(tools, list) else [None]
    if not all(isinstance(name, str) for name in offered):
        raise ApiError("`tools` must be a list of functions, each with a `name`.", "tools")
    if choice == "none" or (choice == "auto" and not offered):
        return ()
    if choice in ("auto", "required") and offered:
        return tuple(str(offered[call % len(offered)]) for call in range(max(asked, choice == "required")))
    if (name := codec.dig(choice, "function", "name")) not in offered:
        raise ApiError("`tool_choice` must be none, auto, required, or one of the `tools`.", "tool_choice")
    return (str(name),)


def _read_chat(body: dict[str, Any]) -> tuple[str, str, int]:
    """The prompt, its last message, and the number of answer tokens that are prefilled."""
    messages = body.get("messages")
    if not isinstance(messages, list) or not messages or not all(isinstance(m, dict) and "role" in m for m in messages):
        raise ApiError("`messages` must be a list of messages, each with a `role`.", "messages")
    turns = [(str(message["role"]), _content(message.get("content"))) for message in messages]
    if not body.get("continue_final_message"):
        return text.chat_prompt(turns), turns[-1][1], 0
    if body.get("add_generation_prompt", True):
        raise ApiError("Cannot set both `continue_final_message` and `add_generation_prompt` to True.")
    _, prefill = turns.pop()
    return text.chat_prompt(turns), turns[-1][1] if turns else "", len(prefill.split())


def _content(content: object) -> str:
    if isinstance(content, list):
        return "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return "" if content is None else str(content)


def _read_prompt(body: dict[str, Any]) -> tuple[str, str, int]:
    prompt = body.get("prompt")
    if isinstance(prompt, list) and len(prompt) == 1:
        prompt = prompt[0]
    if not isinstance(prompt, str) or not prompt:
        raise ApiError("The simulator takes one non-empty string as `prompt`.", "prompt")
    original, prefilled = text.split_continuation(prompt)
    return original, "", prefilled
