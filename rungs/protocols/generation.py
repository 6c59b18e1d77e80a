"""What chat and text completions share: choices, finish reasons, token limits, and an answer's two forms."""

import os
import time
import zlib
from abc import abstractmethod
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

from msgspec import Struct

from fallback_ladder.rungs.codec import count, dig, dumps
from fallback_ladder.rungs.protocols.base import (
    InvalidRequest,
    Json,
    Prefixes,
    Protocol,
    Request,
    read_object,
)
from fallback_ladder.rungs.protocols.prefixes import LEAST_TOKENS
from fallback_ladder.rungs.transport.failure import Failure, Kind

CANARY_PROMPT = "Say OK."
LIMIT_FIELDS = ("max_completion_tokens", "max_tokens")
OPENING_CHARACTERS = 512  # how much of a prompt identifies its conversation
_MAX_FIXED_CHOICES = 128
_NO_FEATURES, _IMAGES = frozenset[str](), frozenset({"images"})
_STANDARD = ("stop", "length", "tool_calls", "content_filter", "function_call")
_FINISHES = (
    {name: name for name in _STANDARD}
    | dict.fromkeys(("stop_sequence", "eos_token", "eos", "end_turn", "complete", "completed"), "stop")
    | dict.fromkeys(("max_tokens", "max_output_tokens", "model_length", "repetition"), "length")
    | dict.fromkeys(("model_context_window_exceeded", "token_limit"), "length")
    | dict.fromkeys(("tool_use", "tool_call"), "tool_calls")
    | dict.fromkeys(("refusal", "safety", "recitation", "blocklist", "prohibited_content", "spii"), "content_filter")
    | dict.fromkeys(("guardrail_intervened", "content_filtered", "sensitive"), "content_filter")
)
# How the engines spell "the output must match this".
_CONSTRAINTS = frozenset(
    {"guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"}
    | {"json_schema", "grammar", "regex", "ebnf"}
)


class Output(Enum):
    """What one piece of a stream adds to the answer."""

    NOTHING = auto()  # a role, a bare finish reason, an empty delta
    REASONING = auto()
    TEXT = auto()
    OTHER = auto()  # such as audio or a refusal
    CALL = auto()


# A streamed choice that holds one kind of output, with its text or reasoning, and whether it holds unknown output too.
Piece = tuple[Json, Output, str, bool]


class Prompt(Struct):
    tokens: int
    opening: str  # text that every turn of the conversation shares
    prompts: int = 1
    has_images: bool = False
    is_outlined: bool = False


class Generation(Protocol):
    id_prefix: str
    whole_object: str
    chunk_object: str

    @abstractmethod
    def read_prompt(self, body: Json) -> Prompt:
        """Raises InvalidRequest."""

    @abstractmethod
    def read_prefixes(self, body: Json, tools: bytes, tokens: int) -> Prefixes:
        """For a long prompt that `read_prompt` has accepted. `tools` is their JSON."""

    @abstractmethod
    def tidy(self, choice: Any) -> bool:
        """Put a whole answer's choice in the usual form. False if it is malformed."""

    @abstractmethod
    def whole_fields(self, text: str, streamed: Json) -> Json:
        """A whole answer's choice, from its text and the combination of its streamed choices."""

    @abstractmethod
    def text_fields(self, text: str) -> Json:
        """The fields that carry this text in a streamed choice."""

    @abstractmethod
    def text_place(self, choice: Json) -> tuple[Json, str]:
        """The object and the field that hold a streamed choice's text."""

    @abstractmethod
    def streamed_choices(self, choice: Json) -> Iterator[Json]:
        """A whole answer's choice as streamed ones, without the finish."""

    @abstractmethod
    def split(self, choice: Json) -> list[Piece]:
        """One streamed choice, cut so that no piece mixes reasoning, text and calls. The last is `choice` itself."""

    @abstractmethod
    def bare_words(self, choice: Json) -> tuple[Output, str] | None:
        """The text or reasoning of a streamed choice that plainly holds nothing else. It is a quicker `split`."""

    def open_choice(self, choice: Json) -> None:
        """Add what the first streamed choice of an answer must carry."""

    @abstractmethod
    def text_to_extend(self, body: Json) -> str | None:
        """The part of the prompt that the answer carries on from, or None if it cannot be extended."""

    @abstractmethod
    def extended(self, body: Json, text: str, reasoning: str) -> Json:
        """The body that asks for the rest of an answer that began with `text`."""

    @abstractmethod
    def shortened(self, body: Json, length: int) -> Json:
        """A body that asks for the rest of an answer, without the last `length` characters of its start."""

    def read(self, body: Json) -> Request:
        stream = body.get("stream")
        if stream is not None and not isinstance(stream, bool):
            raise InvalidRequest("`stream` must be true or false.", "stream")
        prompt = self.read_prompt(body)
        tokens, features = prompt.tokens, _IMAGES if prompt.has_images else _NO_FEATURES
        tools = dumps(offered) if (offered := body.get("tools") or body.get("functions")) else b""
        if tools:
            features |= {"tools"}
            tokens += len(tools) // 4
        if _is_constrained(body):
            features |= {"json"}
        key, choices = body.get("prompt_cache_key"), (count(body["n"]) or 1) if "n" in body else 1
        opening = key if key and isinstance(key, str) else prompt.opening
        return Request(
            self,
            body,
            prompt_tokens=tokens,
            max_tokens=limit_of(body),
            stream=bool(stream),
            choices=choices * prompt.prompts,
            features=features,
            conversation=zlib.crc32(opening.encode(errors="replace")),
            prefixes=self.read_prefixes(body, tools, tokens) if tokens >= LEAST_TOKENS else (),
            is_outlined=prompt.is_outlined,
        )

    def read_answer(self, raw: bytes) -> Json:
        answer = read_object(raw)
        choices = answer.get("choices")
        if not choices or not isinstance(choices, list):
            raise Failure(Kind.FAILED, "HTTP 200 with no answer in it")
        for choice in choices:
            if not self.tidy(choice):
                raise Failure(Kind.FAILED, "HTTP 200 with no answer in it")
            choice["finish_reason"] = standard_finish(choice.get("finish_reason"))
        return answer

    def conform(self, body: Json, answer: Json) -> Json:
        """With every field that the API promises."""
        answer["object"] = self.whole_object
        if not (answer.get("id") and answer.get("created")):
            answer |= {"id": answer.get("id") or self.new_id(), "created": answer.get("created") or int(time.time())}
        for index, choice in enumerate(answer["choices"]):
            choice.setdefault("index", index)
        if type(usage := answer.get("usage")) is dict and usage and "total_tokens" not in usage:
            usage["total_tokens"] = sum(count(usage.get(name)) or 0 for name in ("prompt_tokens", "completion_tokens"))
        return answer

    def reissue(self, answer: Json) -> Json:
        return answer | {"id": self.new_id(), "created": int(time.time())}

    def new_id(self) -> str:
        return f"{self.id_prefix}-{os.urandom(12).hex()}"

    def fixed_answer(self, text: str, model: str, choices: int) -> Json:
        """An answer that no model wrote."""
        choice = self.whole_fields(text, {"logprobs": None, "finish_reason": "stop"})
        answer = {
            "object": self.whole_object,
            "model": model,
            "choices": [{"index": index, **choice} for index in range(min(choices, _MAX_FIXED_CHOICES))],
            "usage": {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0},
        }
        return self.reissue(answer)

    def chunks(self, answer: Json) -> Iterator[Json]:
        """A whole answer as the chunks of a stream."""
        envelope = {name: value for name, value in answer.items() if name not in ("choices", "usage", "ladder")}
        for index, choice in enumerate(answer["choices"]):
            for streamed in self.streamed_choices(choice):
                yield envelope | {"choices": [{"index": index, **streamed, "finish_reason": None}]}
            ending = {name: value for name, value in choice.items() if name not in ("message", "text", "logprobs")}
            yield envelope | {"choices": [{**ending, "index": index, **self.text_fields("")}]}
        if answer.get("usage"):
            yield envelope | {"choices": [], "usage": answer["usage"]}


def standard_finish(reason: Any) -> str:
    """Raises Failure for `abort` and whatever else is not a normal end."""
    finish = (_FINISHES.get(reason) or _FINISHES.get(reason.lower().partition(":")[0])) if type(reason) is str else None
    if finish is None:
        raise Failure(Kind.FAILED, "the answer was aborted" if reason else "the answer has no finish reason")
    return finish


def limit_of(body: Json) -> int | None:
    for name in LIMIT_FIELDS:
        if name in body and (limit := count(body[name])):
            return limit
    return None


def stops_of(body: Json) -> list[str]:
    stops = stop if isinstance(stop := body.get("stop"), list) else [stop]
    return [one for one in stops if one and isinstance(one, str)]


def longest_stop(body: Json) -> int:
    return max(map(len, stops_of(body)), default=0)


def with_limit(body: Json, limit: int) -> Json:
    """The body with another token limit, under whichever names the client used."""
    names = [name for name in LIMIT_FIELDS if body.get(name) is not None] or ["max_tokens"]
    return body | dict.fromkeys(names, limit)


def generation_of(request: Request) -> Generation:
    """For a request that streams, or that a static rung answers: only these protocols allow either."""
    assert isinstance(request.protocol, Generation)
    return request.protocol


def _is_constrained(body: Json) -> bool:
    if "response_format" in body and dig(body, "response_format", "type") not in (None, "text"):
        return True
    return not _CONSTRAINTS.isdisjoint(body) and any(body.get(name) not in (None, "") for name in _CONSTRAINTS)
