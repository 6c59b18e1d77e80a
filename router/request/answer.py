"""An answer in its two forms, whole and as a stream's chunks."""

import os
import time
from collections.abc import Iterator
from itertools import chain
from typing import Any

from fallback_ladder.rungs.codec import dig

_MAX_FIXED_CHOICES = 128


def new_id(chat: bool) -> str:
    return f"{'chatcmpl' if chat else 'cmpl'}-{os.urandom(12).hex()}"


def chunk_object(chat: bool) -> str:
    return "chat.completion.chunk" if chat else "text_completion"


def whole_object(chat: bool) -> str:
    return "chat.completion" if chat else "text_completion"


def fixed(text: str, model: str, choices: int, chat: bool) -> dict[str, Any]:
    """An answer that no model wrote."""
    said = {"message": {"role": "assistant", "content": text}} if chat else {"text": text}
    return {
        "id": new_id(chat),
        "object": whole_object(chat),
        "created": int(time.time()),
        "model": model,
        "choices": [
            {"index": index, **said, "logprobs": None, "finish_reason": "stop"}
            for index in range(min(choices, _MAX_FIXED_CHOICES))
        ],
        "usage": {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0},
    }


def finish_chunk(finish: str, chat: bool) -> dict[str, Any]:
    return {"choices": [{"index": 0, **({"delta": {}} if chat else {"text": ""}), "finish_reason": finish}]}


def says_something(whole: dict[str, Any]) -> bool:
    for choice in whole["choices"]:
        message = choice.get("message") or {}
        if choice.get("text") or message.get("content") or message.get("tool_calls") or message.get("function_call"):
            return True
    return False


def chunks(whole: dict[str, Any], chat: bool) -> Iterator[dict[str, Any]]:
    envelope = {name: value for name, value in whole.items() if name not in ("choices", "usage", "ladder")}
    for index, choice in enumerate(whole["choices"]):
        rest = {name: value for name, value in choice.items() if name not in ("message", "text", "logprobs")}
        if chat:
            delta = dict(choice["message"])
            if isinstance(calls := delta.get("tool_calls"), list):
                delta["tool_calls"] = [call | {"index": at} for at, call in enumerate(calls) if isinstance(call, dict)]
            # The SDK's stream helper counts the first chunk's logprobs twice, so that chunk carries nothing.
            yield envelope | {"choices": [{"index": index, "delta": {"role": "assistant"}, "finish_reason": None}]}
        said: dict[str, Any] = {"delta": delta} if chat else {"text": choice["text"]}
        silent: dict[str, Any] = {"delta": {}} if chat else {"text": ""}
        yield envelope | {
            "choices": [{"index": index, **said, "logprobs": choice.get("logprobs"), "finish_reason": None}]
        }
        yield envelope | {"choices": [{**rest, "index": index, **silent}]}
    if whole.get("usage"):
        yield envelope | {"choices": [], "usage": whole["usage"]}


def assemble(
    last_chunk: dict[str, Any], texts: dict[int, str], details: list[Any], usage: dict[str, Any] | None, chat: bool
) -> dict[str, Any]:
    """`details` are the stream's choices that held more than text."""
    choices = []
    for index, pieces in sorted(_by_index(details).items()):
        choice = _combine(pieces)
        if chat:
            message = choice["message"] = choice.pop("delta") | {"role": "assistant"}
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [_combine(parts) for parts in _by_index(calls).values()]
                for call in message["tool_calls"]:
                    del call["index"]
            message["content"] = texts[index] or message.get("content") or (None if calls else "")
        else:
            choice["text"] = texts[index]
        choices.append(choice)
    envelope = {name: value for name, value in last_chunk.items() if name not in ("usage", "ladder")}
    return envelope | {"object": whole_object(chat), "choices": choices} | ({"usage": usage} if usage else {})


def _by_index(pieces: list[Any]) -> dict[int, list[Any]]:
    groups: dict[int, list[Any]] = {}
    for piece in pieces:
        groups.setdefault(dig(piece, "index"), []).append(piece)
    return groups


def _combine(values: list[Any]) -> Any:
    """Join texts and lists, combine objects field by field, and otherwise keep the latest."""
    values = [value for value in values if value is not None]
    if len(values) <= 1 or any(type(value) is not type(values[0]) for value in values):
        return values[-1] if values else None
    if isinstance(values[0], str):
        return "".join(values)
    if isinstance(values[0], list):
        return list(chain.from_iterable(values))
    if not isinstance(values[0], dict):
        return values[-1]
    fields: dict[str, list[Any]] = {}
    for name, value in chain.from_iterable(value.items() for value in values):
        fields.setdefault(name, []).append(value)
    return {name: _combine(each) for name, each in fields.items()}
