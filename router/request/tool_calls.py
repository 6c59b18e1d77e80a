"""Tool-call deltas as the OpenAI SDK needs them: indexes from 0 without gaps, and each id and name said once."""

from dataclasses import dataclass
from typing import Any

from fallback_ladder.rungs.transport.failure import Failure, Kind

MAX_CALLS = 4096


@dataclass(slots=True)
class _Call:
    index: int
    id: Any = None
    type: Any = None
    name: Any = None


class ToolCalls:
    """Those of one choice."""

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


def _once(delta: dict[str, Any], name: str, said: Any) -> Any:
    if said:
        delta.pop(name, None)
    return said or delta.get(name)
