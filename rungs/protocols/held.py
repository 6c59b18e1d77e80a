"""Events that are kept back from the client."""

from fallback_ladder.rungs.codec import dumps
from fallback_ladder.rungs.protocols.base import Json
from fallback_ladder.rungs.protocols.generation import Generation, Output
from fallback_ladder.rungs.protocols.joiner import Event

_Place = tuple[Json, str, object]  # the object and the field that hold an event's text, and what that text is part of


class Held:
    """They keep their order. Successive pieces of one text or one call become one event, which saves memory."""

    def __init__(self, protocol: Generation) -> None:
        self.events: list[Event] = []
        self.size = 0  # in bytes, roughly
        self._protocol = protocol
        self._place: _Place | None = None  # in the last event
        self._pieces: list[str] = []

    def add(self, event: Event) -> None:
        place = _place(self._protocol, event)
        if place and self._place and place[2] == self._place[2] and event.choice and not _names_a_call(event):
            self._pieces.append(piece := place[0][place[1]])
            self.size += len(piece)
            self.events[-1].tokens = event.tokens
            if not event.finish:
                return
            event.choice.update(self._protocol.text_fields(""))
            event.output, event.text, place = Output.NOTHING, "", None
        self._join_pieces()
        self.size += len(dumps(event.chunk))
        self.events.append(event)
        if place and not event.finish:
            self._place, self._pieces = place, [place[0][place[1]]]

    def take(self) -> list[Event]:
        self._join_pieces()
        events, self.events, self.size = self.events, [], 0
        return events

    def _join_pieces(self) -> None:
        if self._place:
            (holder, field, _), last = self._place, self.events[-1]
            holder[field] = "".join(self._pieces)
            last.text = "" if last.output is Output.CALL else holder[field]
            self._place, self._pieces = None, []


def _place(protocol: Generation, event: Event) -> _Place | None:
    """None if the event holds more than one piece of text, so that merging it would lose something."""
    choice = event.choice
    if choice is None or event.has_other or choice.get("logprobs") or choice.get("token_ids"):
        return None
    if event.output is Output.TEXT:
        return *protocol.text_place(choice), choice["index"]
    delta = {} if event.output is Output.NOTHING else choice["delta"]
    if len(fields := [name for name, value in delta.items() if value]) != 1:
        return None
    if event.text:
        return delta, fields[0], (choice["index"], fields[0])
    if fields == ["tool_calls"] and len(calls := delta["tool_calls"]) == 1:
        function = calls[0].get("function")
        if isinstance(function, dict) and isinstance(function.get("arguments") or "", str):
            function["arguments"] = function.get("arguments") or ""
            return function, "arguments", (choice["index"], calls[0]["index"])
    return None


def _names_a_call(event: Event) -> bool:
    """Whether it adds more to a call than a piece of its arguments."""
    if event.output is not Output.CALL or event.choice is None:
        return False
    call = event.choice["delta"]["tool_calls"][0]
    fields = {**call, **call["function"]}
    return any(value for name, value in fields.items() if name not in ("index", "function", "arguments"))
