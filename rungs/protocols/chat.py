"""Chat completions: `/v1/chat/completions`."""

from collections.abc import Iterator
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from fallback_ladder.rungs.codec import dig, dumps
from fallback_ladder.rungs.protocols import content, prefixes, thinking, tool_calls
from fallback_ladder.rungs.protocols.base import InvalidRequest, Json, Prefixes, Request, estimate_tokens
from fallback_ladder.rungs.protocols.generation import (
    CANARY_PROMPT,
    OPENING_CHARACTERS,
    Generation,
    Output,
    Piece,
    Prompt,
)
from fallback_ladder.rungs.protocols.texts import estimate_undecoded
from fallback_ladder.rungs.protocols.thinking import REASONING_FIELDS
from fallback_ladder.rungs.transport.failure import Failure
from fallback_ladder.rungs.transport.prefill_form import FLAGS, without_flags

_TOKENS_PER_MESSAGE, _TOKENS_PER_IMAGE = 4, 256
_FIELDS = {
    Output.REASONING: (*REASONING_FIELDS, "reasoning_details"),
    Output.TEXT: ("content",),
    Output.CALL: ("tool_calls", "function_call"),
}
_OUTPUTS = {name: output for output, names in _FIELDS.items() for name in names}
_WORDS = {name: _OUTPUTS[name] for name in ("content", *REASONING_FIELDS)}


class Chat(Generation):
    route, prompt_field = "/chat/completions", "messages"
    cache_identity: bool | str = True  # as version 1 of the cache wrote it
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def read_prompt(self, body: Json) -> Prompt:
        messages = body.get("messages")
        if not messages or not isinstance(messages, list):
            raise InvalidRequest("`messages` must be a list with at least one message.", "messages")
        tokens, images, calls, opening = _TOKENS_PER_MESSAGE * len(messages), 0, [], ""
        undecoded: list[Raw] = []
        for message in messages:
            if type(message) is not dict:
                raise InvalidRequest("Each of `messages` must be an object.", "messages")
            if type(content := message.get("content")) is Raw:
                undecoded.append(content)
            elif type(content) is str:
                tokens += estimate_tokens(content)
            elif type(content) is list:
                texts = [dig(part, "text") for part in content]
                undecoded += [text for text in texts if type(text) is Raw]
                tokens += estimate_tokens("".join(text for text in texts if type(text) is str))
                images += sum("image" in str(dig(part, "type")) for part in content)
            if "tool_calls" in message and (made := message["tool_calls"]):
                calls.append(made)
            if not opening and message.get("role") == "user":
                text = content if type(content) is str else prefixes.text_in(content)
                opening = text[:OPENING_CHARACTERS] + text[-OPENING_CHARACTERS:]
        tokens += estimate_undecoded(undecoded) if undecoded else 0
        tokens += len(dumps(calls)) // 4 if calls else 0
        return Prompt(tokens + images * _TOKENS_PER_IMAGE, opening, 1, images > 0, bool(undecoded))

    def read_prefixes(self, body: Json, tools: bytes, tokens: int) -> Prefixes:
        return prefixes.of_messages(body["messages"], tools, tokens)

    def tidy(self, choice: Any) -> bool:
        if type(choice) is not dict or type(message := choice.get("message")) is not dict:
            return False
        if type(message.setdefault("content", None)) is list:
            content.flatten(message)
        return True

    def conform(self, body: Json, answer: Json) -> Json:
        for choice in answer["choices"]:
            message, finish = choice["message"], choice["finish_reason"]
            message["role"] = "assistant"
            if calls := message.get("tool_calls"):
                tool_calls.complete(calls, body, is_cut=finish == "length")
            choice["finish_reason"] = tool_calls.finish_after(finish, bool(calls))
        return super().conform(body, answer)

    def canaries(self, max_tokens: int) -> list[Json]:
        unlimited: Json = {"messages": [{"role": "user", "content": CANARY_PROMPT}]}
        return [unlimited | {"max_tokens": max_tokens}, unlimited]

    def amend(self, request: Request, failure: Failure) -> Request | None:
        if not isinstance(failure, thinking.RestCalledReasoning):
            return super().amend(request, failure)
        messages = request.body["messages"]
        amended = [*messages[:-1], thinking.with_think_block(messages[-1])]
        return None if amended == messages else replace(request, body=request.body | {"messages": amended})

    def is_worth_caching(self, answer: Json) -> bool:
        for choice in answer["choices"]:
            message = choice["message"]
            if message.get("content") or message.get("tool_calls") or message.get("function_call"):
                return True
        return False

    def whole_fields(self, text: str, streamed: Json) -> Json:
        message = streamed.get("delta", {}) | {"role": "assistant"}
        if calls := message.get("tool_calls"):
            message["tool_calls"] = tool_calls.assemble(calls)
        message["content"] = text or message.get("content") or (None if calls else "")
        return {"message": message} | {name: value for name, value in streamed.items() if name != "delta"}

    def text_fields(self, text: str) -> Json:
        return {"delta": {"content": text} if text else {}}

    def text_place(self, choice: Json) -> tuple[Json, str]:
        return choice["delta"], "content"

    def streamed_choices(self, choice: Json) -> Iterator[Json]:
        delta = dict(choice["message"])
        if isinstance(calls := delta.get("tool_calls"), list):
            delta["tool_calls"] = [call | {"index": at} for at, call in enumerate(calls) if isinstance(call, dict)]
        # The SDK's stream helper counts the first chunk's logprobs twice, so that chunk carries nothing.
        yield {"delta": {}}
        yield {"delta": delta, "logprobs": choice.get("logprobs")}

    def split(self, choice: Json) -> list[Piece]:
        delta = choice.get("delta")
        if not isinstance(delta, dict):
            delta = choice["delta"] = {}
        delta.pop("role", None)  # the transcript puts it back, once
        if type(delta.get("content")) is list:
            content.flatten(delta)
        found = [_OUTPUTS.get(name, Output.OTHER) for name, value in delta.items() if value]
        if Output.TEXT in found and not isinstance(delta["content"], str):
            found[found.index(Output.TEXT)] = Output.OTHER
        has_other = Output.OTHER in found
        *earlier, last = [output for output in _FIELDS if output in found] or [found[0] if found else Output.NOTHING]
        pieces: list[Piece] = []
        for output in earlier:
            part = {name: delta.pop(name) for name in _FIELDS[output] if name in delta}
            alone = {"index": choice["index"], "delta": part, "finish_reason": None}
            pieces.append((alone, output, _words(part, output), False))
        return [*pieces, (choice, last, _words(delta, last), has_other)]

    def bare_words(self, choice: Json) -> tuple[Output, str] | None:
        if type(delta := choice.get("delta")) is dict and len(delta) == 1:
            [name] = delta
            if (words := delta[name]) and type(words) is str and name in _WORDS:
                return _WORDS[name], words
        return None

    def open_choice(self, choice: Json) -> None:
        choice["delta"]["role"] = "assistant"

    def text_to_extend(self, body: Json) -> str | None:
        last = body["messages"][-1]
        if last.get("role") != "assistant":
            return None if body.get("continue_final_message") else ""
        # Without the flag, engines disagree on whether a final assistant message is a closed turn or a beginning.
        return text if body.get("continue_final_message") and isinstance(text := last.get("content"), str) else None

    def extended(self, body: Json, text: str, reasoning: str) -> Json:
        messages = body["messages"]
        earlier = messages[:-1] if body.get("continue_final_message") else messages
        begun = {"role": "assistant", "content": f"{self.text_to_extend(body)}{text}"}
        if reasoning := reasoning.strip():  # many templates put it back before the text, as the model wrote it
            begun |= dict.fromkeys(REASONING_FIELDS, reasoning)
        # A server that takes the rest for reasoning must show it, or half an answer would end with `stop`.
        shown = {name: value for name, value in body.items() if name != "include_reasoning"}
        return shown | {"messages": [*earlier, begun], **FLAGS}

    def shortened(self, body: Json, length: int) -> Json:
        *earlier, last = body["messages"]
        if text := last["content"][:-length]:
            return body | {"messages": [*earlier, last | {"content": text}]}
        return without_flags(body, earlier)


def _words(delta: Json, output: Output) -> str:
    if output is Output.REASONING or output is Output.TEXT:
        for name in _FIELDS[output]:
            if (text := delta.get(name)) and isinstance(text, str):
                return text
    return ""


CHAT = Chat()
