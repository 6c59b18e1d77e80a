"""Text completions: `/v1/completions`."""

import re
from collections.abc import Iterator
from typing import Any

from fallback_ladder.rungs.codec import dig
from fallback_ladder.rungs.protocols import prefixes
from fallback_ladder.rungs.protocols.base import InvalidRequest, Json, Prefixes, estimate_tokens
from fallback_ladder.rungs.protocols.generation import (
    CANARY_PROMPT,
    OPENING_CHARACTERS,
    Generation,
    Output,
    Piece,
    Prompt,
)
from fallback_ladder.rungs.transport.failure import Failure

_NO_SUCH_MODEL = re.compile(r"model_not_found|model \S+ (does not exist|not found)", re.IGNORECASE)
_CHAT_ONLY = re.compile(r"is a chat model|not support(ed)?\b.{0,20}\bcompletions", re.IGNORECASE)


class Text(Generation):
    route, prompt_field = "/completions", "prompt"
    cache_identity = False  # as version 1 of the cache wrote it
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def read_prompt(self, body: Json) -> Prompt:
        prompt = body.get("prompt")
        if not isinstance(prompt, str | list) or prompt == []:
            raise InvalidRequest("`prompt` must be text, or a list of texts or tokens.", "prompt")
        prompts = [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt
        sizes = (
            estimate_tokens(one) if isinstance(one, str) else len(one) for one in prompts if isinstance(one, str | list)
        )
        return Prompt(max(sizes, default=0), str(prompts[0])[:OPENING_CHARACTERS], len(prompts))

    def read_prefixes(self, body: Json, tools: bytes, tokens: int) -> Prefixes:
        return prefixes.of_text(body["prompt"], tokens) if isinstance(body["prompt"], str) else ()

    def canaries(self, max_tokens: int) -> list[Json]:
        return [{"prompt": CANARY_PROMPT, "max_tokens": max_tokens}]

    def is_unserved(self, failure: Failure) -> bool:
        if not (error := failure.error):
            return False
        words = f"{error.code} {error.message[:1000]}"
        return bool(_CHAT_ONLY.search(words)) or (error.status in (404, 405, 501) and not _NO_SUCH_MODEL.search(words))

    def tidy(self, choice: Any) -> bool:
        return isinstance(dig(choice, "text"), str)

    def is_worth_caching(self, answer: Json) -> bool:
        return any(choice["text"] for choice in answer["choices"])

    def whole_fields(self, text: str, streamed: Json) -> Json:
        return streamed | {"text": text}

    def text_fields(self, text: str) -> Json:
        return {"text": text}

    def text_place(self, choice: Json) -> tuple[Json, str]:
        return choice, "text"

    def streamed_choices(self, choice: Json) -> Iterator[Json]:
        yield {"text": choice["text"], "logprobs": choice.get("logprobs")}

    def split(self, choice: Json) -> list[Piece]:
        if not (text := choice.get("text")):
            return [(choice, Output.NOTHING, "", False)]
        return [(choice, Output.TEXT, text, False) if isinstance(text, str) else (choice, Output.OTHER, "", True)]

    def bare_words(self, choice: Json) -> tuple[Output, str] | None:
        return (Output.TEXT, text) if (text := choice.get("text")) and type(text) is str else None

    def text_to_extend(self, body: Json) -> str | None:
        prompt = body["prompt"][0] if isinstance(body["prompt"], list) else body["prompt"]
        return prompt if isinstance(prompt, str) else None

    def extended(self, body: Json, text: str, reasoning: str) -> Json:
        return body | {"prompt": f"{self.text_to_extend(body)}{text}"}

    def shortened(self, body: Json, length: int) -> Json:
        return body | {"prompt": body["prompt"][:-length]}


TEXT = Text()
