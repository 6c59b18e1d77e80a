"""Tool calls: their deltas as the OpenAI SDK needs them, and their ids in a form that every server takes."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any

from fallback_ladder.rungs.codec import combine, dig
from fallback_ladder.rungs.protocols.base import Json
from fallback_ladder.rungs.protocols.history import readable
from fallback_ladder.rungs.transport.failure import Failure, Kind

MAX_CALLS = 4096
_ABOUT_IDS = re.compile(r"(tool.?(call|use)s?|\bcall)(\[\d+\]|\.\d+)?[ ._-]?ids?\b", re.IGNORECASE)
_PORTABLE_ID = re.compile(r"[A-Za-z0-9]{9}")  # Mistral's rule, which is the strictest


@dataclass(slots=True)
class _Call:
    index: int
    id: Any = None
    type: Any = None
    name: Any = None


class ToolCalls:
    """The streamed calls of one choice, with indexes from 0 without gaps, and each id and name said once."""

    def __init__(self) -> None:
        self._open: dict[int | None, _Call] = {}  # by the server's own index
        self._count = 0

    def join(self, deltas: Any) -> None:
        """Correct the deltas in place."""
        if not isinstance(deltas, list) or not all(isinstance(delta, dict) for delta in deltas):
            raise Failure(Kind.FAILED, "a tool call is malformed")
        for delta in deltas:
            function = delta["function"] if isinstance(delta.get("function"), dict) else {}
            call = self._call(delta, function)
            delta["index"] = call.index
            call.id, call.type = _once(delta, "id", call.id), _once(delta, "type", call.type)
            if name := function.get("name"):
                if name == call.name:
                    del function["name"]
                call.name = call.name or name

    def _call(self, delta: dict[str, Any], function: dict[str, Any]) -> _Call:
        theirs = delta["index"] if type(delta.get("index")) is int else None
        call = self._open.get(theirs)
        # Some servers give every call the same index, or none.
        if call is None or (call.id and function.get("name") and (delta.get("id") or call.id) != call.id):
            if self._count == MAX_CALLS:
                raise Failure(Kind.FAILED, f"the answer has more than {MAX_CALLS} tool calls")
            call = self._open[theirs] = _Call(self._count)
            self._count += 1
        return call


def assemble(deltas: list[Json]) -> list[Json]:
    """Whole calls, from deltas that `ToolCalls` has corrected."""
    calls: dict[int, list[Json]] = {}
    for delta in deltas:
        calls.setdefault(delta["index"], []).append({name: value for name, value in delta.items() if name != "index"})
    return [combine(parts) for parts in calls.values()]


def offered_names(body: Json) -> list[str]:
    """The names of the tools that the model may call."""
    tools = body.get("tools") or body.get("functions")
    if not isinstance(tools, list) or body.get("tool_choice") == "none":
        return []
    names = (dig(tool, "function", "name") or dig(tool, "custom", "name") or dig(tool, "name") for tool in tools)
    return [name for name in names if isinstance(name, str)]


def is_call_required(body: Json) -> bool:
    choice = body.get("tool_choice") or body.get("function_call")
    if isinstance(choice, dict):
        return bool(dig(choice, "allowed_tools", "mode") != "auto")
    return choice == "required"


def rejects_ids(failure: Failure, messages: list[Json]) -> bool:
    """Whether a server objects to the form of the call ids in a conversation's history."""
    if failure.kind is not Kind.REJECTED or not (error := failure.error):
        return False
    messages = readable(messages)
    is_about_ids = _ABOUT_IDS.search(f"{error.param} {error.message[:1000]}")
    calls = {str(dig(call, "id")) for message in messages for call in _calls_in(message)}
    results = {str(message.get("tool_call_id")) for message in messages if message.get("role") == "tool"}
    return bool(is_about_ids and calls) and calls == results  # a call with no result is the client's own mistake


def with_portable_ids(messages: list[Json]) -> list[Json]:
    """Each id always gets the same new one, so the server's prefix cache still matches on the next turn."""

    def renamed(holder: Any, field: str) -> Any:
        if not isinstance(old := dig(holder, field), str) or _PORTABLE_ID.fullmatch(old):
            return holder
        return holder | {field: hashlib.sha256(old.encode(errors="replace")).hexdigest()[:9]}

    return [
        message | {"tool_calls": [renamed(call, "id") for call in calls]}
        if (calls := _calls_in(message))
        else renamed(message, "tool_call_id")
        for message in messages
    ]


def _calls_in(message: Json) -> list[Any]:
    return calls if isinstance(calls := message.get("tool_calls"), list) else []


def _once(delta: dict[str, Any], name: str, said: Any) -> Any:
    if said:
        delta.pop(name, None)
    return said or delta.get(name)
