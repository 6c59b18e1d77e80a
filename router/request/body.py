"""What the router reads of a request's body. The body itself is relayed, not modelled."""

import zlib
from dataclasses import dataclass
from typing import Any

from fallback_ladder.router.core.need import Need
from fallback_ladder.router.http.errors import ApiError, invalid
from fallback_ladder.rungs.codec import count, dig, dumps, is_deeper_than, loads

MAX_DEPTH = 128
MAX_VALUES = 2_000_000  # each takes far more memory parsed than written
# How the engines spell "the output must match this".
_CONSTRAINTS = frozenset(
    {"guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"}
    | {"json_schema", "grammar", "regex", "ebnf"}
)
_TOKENS_PER_MESSAGE, _TOKENS_PER_IMAGE = 4, 256
_KEY_CHARACTERS = 512


@dataclass(slots=True)
class Ask:
    chat: bool
    body: dict[str, Any]
    need: Need

    @property
    def wants_usage(self) -> bool:
        return bool(dig(self.body, "stream_options", "include_usage"))

    @property
    def wants_running_usage(self) -> bool:
        return self.wants_usage and bool(dig(self.body, "stream_options", "continuous_usage_stats"))


def parse_body(raw: bytes) -> dict[str, Any]:
    if len(raw) > MAX_VALUES and sum(map(raw.count, b"{[,")) > MAX_VALUES:
        raise ApiError(413, "request_too_large", f"The request body has more than {MAX_VALUES:,} commas and brackets.")
    try:
        body = loads(raw)
    except ValueError as error:
        raise invalid(f"The request body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise invalid("The request body must be a JSON object.")
    if _has_many_brackets(raw) and is_deeper_than(body, MAX_DEPTH):
        raise invalid(f"The request body is nested more than {MAX_DEPTH} levels deep.")
    return body


def read_ask(body: dict[str, Any], chat: bool, allowed: frozenset[str] | None) -> Ask:
    stream = body.get("stream")
    if stream is not None and not isinstance(stream, bool):
        raise invalid("`stream` must be true or false.", "stream")
    features: set[str] = set()
    tokens, prompts, opening = _read_messages(body, features) if chat else _read_prompt(body)
    if tools := body.get("tools") or body.get("functions"):
        features.add("tools")
        tokens += len(dumps(tools)) // 4
    if _is_constrained(body):
        features.add("json")
    key = body.get("prompt_cache_key")
    need = Need(
        prompt_tokens=tokens,
        max_tokens=count(body.get("max_completion_tokens")) or count(body.get("max_tokens")),
        stream=bool(stream),
        choices=(count(body.get("n")) or 1) * prompts,
        features=frozenset(features),
        allowed=allowed,
        conversation=zlib.crc32((key if key and isinstance(key, str) else opening).encode(errors="replace")),
    )
    return Ask(chat, body, need)


def estimate_tokens(text: str) -> int:
    """About four bytes to a token, and fewer outside ASCII."""
    if text.isascii():
        return len(text) // 4
    size = len(text.encode(errors="replace"))
    return size // 4 + (size - len(text)) // 8


def _has_many_brackets(raw: bytes) -> bool:
    """Enough to nest too deeply. Removing a rare byte is several times quicker than counting it."""
    return len(raw) - len(raw.replace(b"{", b"", MAX_DEPTH + 1).replace(b"[", b"", MAX_DEPTH + 1)) > MAX_DEPTH


def _read_messages(body: dict[str, Any], features: set[str]) -> tuple[int, int, str]:
    """Tokens, prompts, and text that every turn of the conversation shares: its first user message."""
    messages = body.get("messages")
    if not messages or not isinstance(messages, list):
        raise invalid("`messages` must be a list with at least one message.", "messages")
    tokens, opening = 0, ""
    for message in messages:
        if not isinstance(message, dict):
            raise invalid("Each of `messages` must be an object.", "messages")
        text = message.get("content")
        if not isinstance(text, str):
            parts = text if isinstance(text, list) else []
            text = "".join(said for part in parts if isinstance(said := dig(part, "text"), str))
            if images := sum("image" in str(dig(part, "type")) for part in parts):
                features.add("images")
                tokens += images * _TOKENS_PER_IMAGE
        tokens += _TOKENS_PER_MESSAGE + estimate_tokens(text)
        if calls := message.get("tool_calls"):
            tokens += len(dumps(calls)) // 4
        if not opening and message.get("role") == "user":
            opening = text[:_KEY_CHARACTERS] + text[-_KEY_CHARACTERS:]
    return tokens, 1, opening


def _read_prompt(body: dict[str, Any]) -> tuple[int, int, str]:
    prompt = body.get("prompt")
    if not isinstance(prompt, str | list) or prompt == []:
        raise invalid("`prompt` must be text, or a list of texts or tokens.", "prompt")
    prompts = [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt
    sizes = (
        estimate_tokens(one) if isinstance(one, str) else len(one) for one in prompts if isinstance(one, str | list)
    )
    return max(sizes, default=0), len(prompts), str(prompts[0])[:_KEY_CHARACTERS]


def _is_constrained(body: dict[str, Any]) -> bool:
    if "response_format" in body and dig(body, "response_format", "type") not in (None, "text"):
        return True
    return not _CONSTRAINTS.isdisjoint(body) and any(body.get(name) not in (None, "") for name in _CONSTRAINTS)
