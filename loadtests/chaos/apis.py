"""The client's side of each API: how to ask, and what an answer said. Readers raise `Malformed`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fallback_ladder.rungs.codec import dig

Json = dict[str, Any]
DONE = "[DONE]"


class Malformed(Exception):
    """The response breaks its API's rules, whatever it says."""


@dataclass(slots=True)
class Choice:
    parts: dict[str, str] = field(default_factory=dict)
    """As `answers.joined` gives them."""
    finish: str | None = None
    """In chat's words."""

    def add(self, part: str, text: str | None) -> None:
        if text:
            require(self.finish is None, "output after the finish")
            self.parts[part] = self.parts.get(part, "") + text


@dataclass(slots=True)
class Said:
    choices: dict[int, Choice] = field(default_factory=dict)
    model: str | None = None
    label: Json | None = None
    usage: tuple[int, int] | None = None
    """Prompt and answer tokens."""
    error: str | None = None
    """The code of the error that ended a stream."""

    def choice(self, index: int = 0) -> Choice:
        return self.choices.get(index) or self.choices.setdefault(index, Choice())


@dataclass(frozen=True)
class Api:
    path: str
    body: Callable[[str, bool], Json]
    """From the prompt, and whether to stream."""
    read_whole: Callable[[Json], Said]
    read_events: Callable[[list[Any]], Said] | None


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Malformed(otherwise)


def _streaming(stream: bool) -> Json:
    return {"stream": True, "stream_options": {"include_usage": True}} if stream else {}


def _read_chunks(chunks: list[Any]) -> Said:
    """Chat and text completions. A whole response reads as a stream of one chunk."""
    said, names, roles, call_ids = Said(), dict[tuple[int, int], str](), list[int](), list[str]()
    for chunk in chunks:
        require(chunk != DONE and not (said.error or said.usage), "an event after the last")
        if "error" in chunk:
            said.error = chunk["error"]["code"]
            continue
        require(chunk["id"] == chunks[0]["id"], "more than one id")
        said.model, said.label = chunk["model"], chunk.get("ladder") or said.label
        if usage := chunk.get("usage"):
            said.usage = usage["prompt_tokens"], usage["completion_tokens"]
        for each in chunk["choices"]:
            choice = said.choice(index := each["index"])
            delta = each.get("delta") or each.get("message") or {}
            roles += [index] * ("role" in delta)
            choice.add("reasoning", delta.get("reasoning"))
            choice.add("text", delta.get("content") or each.get("text"))
            for place, call in enumerate(delta.get("tool_calls") or ()):
                key = index, call.get("index", place)
                if name := dig(call, "function", "name"):
                    require(key not in names and name not in names.values(), "a tool call begins twice")
                    names[key] = name
                    call_ids.append(call["id"])
                choice.add(names[key], dig(call, "function", "arguments"))
            if finish := each.get("finish_reason"):
                require(choice.finish is None, "more than one finish reason")
                choice.finish = finish
    require(len(set(roles)) == len(roles), "more than one role")
    require(len(set(call_ids)) == len(call_ids), "two tool calls share an id")
    return said


def _read_completion_events(events: list[Any]) -> Said:
    is_done = events[-1:] == [DONE]
    said = _read_chunks(events[:-1] if is_done else events)
    require(is_done or said.error, "the stream ends with neither [DONE] nor an error")
    return said


CHAT = Api(
    "/v1/chat/completions",
    lambda prompt, stream: {"messages": [{"role": "user", "content": prompt}], **_streaming(stream)},
    lambda whole: _read_chunks([whole]),
    _read_completion_events,
)
TEXT = Api(
    "/v1/completions",
    lambda prompt, stream: {"prompt": prompt, **_streaming(stream)},
    lambda whole: _read_chunks([whole]),
    _read_completion_events,
)
