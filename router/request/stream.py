"""The one stream that a client sees, whichever servers write it: one id, one role, a standard finish, usage last.

Each server's part is a leg. Nothing is released until the first real output, which commits the response.
"""

import time
from dataclasses import dataclass, field
from io import StringIO
from typing import Any

from fallback_ladder.router.request import answer
from fallback_ladder.router.request.body import Ask
from fallback_ladder.router.request.sse import DONE_EVENT, MAX_EVENT_BYTES, frame
from fallback_ladder.router.request.tool_calls import ToolCalls
from fallback_ladder.router.request.usage import Usage
from fallback_ladder.rungs.codec import dumps, loads
from fallback_ladder.rungs.engines.answers import standard_finish
from fallback_ladder.rungs.transport.failure import Failure, Kind

MAX_KEPT_BYTES = 8 * 2**20  # a longer answer still streams, but can be neither continued nor cached


@dataclass(slots=True)
class _Choice:
    text: StringIO = field(default_factory=lambda: StringIO(newline=""))
    calls: ToolCalls | None = None
    has_role: bool = False
    is_finished: bool = False


class Stream:
    def __init__(self, ask: Ask) -> None:
        self.outputs = 0  # events that held real output
        self.is_plain = True  # nothing but text has been sent
        self.is_finished = False
        self.usage = Usage()
        self._chat, self._expected = ask.chat, ask.need.choices
        self._wants_usage, self._wants_running_usage = ask.wants_usage, ask.wants_running_usage
        self._envelope: dict[str, Any] = {}
        self._choices: dict[int, _Choice] = {}
        self._finishes = 0
        self._held = bytearray()
        self._details = bytearray()  # each choice that held more than text, as JSON, for the cache
        self._kept_bytes = 0
        self._last_chunk: dict[str, Any] = {}
        self._usage_chunk: dict[str, Any] | None = None
        self._model: str | None = None
        self._label: dict[str, Any] = {}
        self._moves_usage = False
        self._leg_began_at = 0
        self._seam = ""

    @property
    def text(self) -> str | None:
        """All that the first choice has said, unless it was too long to keep."""
        return self._choices[0].text.getvalue() if self._kept_bytes <= MAX_KEPT_BYTES else None

    @property
    def tokens(self) -> int:
        return self.usage.completion_tokens(self.outputs - self._leg_began_at)

    @property
    def has_no_open_choice(self) -> bool:
        return 0 < self._finishes == len(self._choices)

    def begin_leg(self, model: str | None, label: dict[str, Any], asked_for_usage: bool, seam: str = "") -> None:
        """`seam` is white space that the client already has, and that this server may write again."""
        self.usage.begin_leg(self.tokens)
        self._model, self._label, self._seam = model, label, seam
        self._moves_usage = asked_for_usage or self._wants_usage
        self._leg_began_at, self._usage_chunk = self.outputs, None

    def accept(self, chunk: dict[str, Any]) -> bytes:
        """What to send the client for one event. Raises Failure, and then the event counts for nothing."""
        choices = chunk.get("choices") or []
        if type(choices) is not list:
            raise _malformed()
        finishes, spoke = self._finishes, False
        for choice in choices:
            spoke |= self._join(choice)
        self.outputs += spoke
        chunk.update(self._envelope or self._open(chunk))
        if not chunk.get("model"):
            chunk["model"] = self._model
        if "usage" in chunk:
            if isinstance(usage := chunk["usage"], dict):
                self.usage.latest, self._usage_chunk = usage, chunk
            if usage and self._wants_running_usage:
                chunk["usage"] = self.usage.whole()
            elif self._moves_usage:
                del chunk["usage"]
            if usage and self._moves_usage and not choices:
                return b""  # it is sent last
        if self._finishes > finishes:
            chunk["ladder"], self._last_chunk = self._label, chunk
        if self.outputs == self._leg_began_at:
            self._hold(chunk)
            return b""
        if self._held:
            held, self._held = self._held, bytearray()
            return bytes(held) + frame(chunk)
        return frame(chunk)

    def closing(self) -> bytes:
        if not (self._wants_usage and self._usage_chunk and (usage := self.usage.whole())):
            return DONE_EVENT
        last = {name: value for name, value in self._usage_chunk.items() if name != "ladder"}
        return frame(last | {"choices": [], "usage": usage}) + DONE_EVENT

    def as_whole(self) -> dict[str, Any] | None:
        """The finished stream as a whole response, unless it was too long to keep."""
        if self._kept_bytes > MAX_KEPT_BYTES:
            return None
        texts = {index: choice.text.getvalue() for index, choice in self._choices.items()}
        details = loads(b"[%b]" % bytes(self._details[1:]))
        return answer.assemble(self._last_chunk, texts, details, self.usage.whole(), self._chat)

    def _open(self, chunk: dict[str, Any]) -> dict[str, Any]:
        self._envelope = {
            "id": chunk.get("id") or answer.new_id(self._chat),
            "object": answer.chunk_object(self._chat),
            "created": chunk.get("created") or int(time.time()),
        }
        return self._envelope

    def _join(self, choice: Any) -> bool:
        """Fit one choice of an event into the stream. Returns whether it holds real output."""
        if not isinstance(choice, dict) or type(index := choice.setdefault("index", 0)) is not int:
            raise _malformed()
        if finish := choice.get("finish_reason"):
            choice["finish_reason"] = standard_finish(finish)
        state = self._choices.get(index) or self._add_choice(index)
        if self._chat:
            holder, name = choice.get("delta"), "content"
            if not isinstance(holder, dict):
                holder = choice["delta"] = {}
            is_bare_text = state.has_role and len(holder) == 1 and name in holder
            more = not is_bare_text and self._join_delta(holder, state)
        else:
            holder, name, more = choice, "text", False
        text = holder.get(name)
        if text and isinstance(text, str):
            if self._seam:
                holder[name] = text = self._after_seam(text)
            if self._kept_bytes <= MAX_KEPT_BYTES:
                self._kept_bytes += state.text.write(text)
            spoke = True
        else:
            spoke = more = more or bool(text)
        if finish:
            self._finish(choice, state)
        if more:
            self.is_plain = False
        if (more or finish or choice.get("logprobs")) and self._kept_bytes <= MAX_KEPT_BYTES:
            self._details += (detail := b"," + dumps(choice))
            self._kept_bytes += len(detail)
        return spoke or more or bool(finish)

    def _join_delta(self, delta: dict[str, Any], state: _Choice) -> bool:
        """Returns whether it holds output other than text."""
        delta.pop("role", None)
        more = any(value for name, value in delta.items() if name != "content")
        if calls := delta.get("tool_calls"):
            state.calls = state.calls or ToolCalls()
            state.calls.join(calls)
        if not state.has_role:
            delta["role"], state.has_role = "assistant", True
        return more

    def _add_choice(self, index: int) -> _Choice:
        if not 0 <= index < self._expected:
            raise _malformed()
        state = self._choices[index] = _Choice()
        return state

    def _finish(self, choice: dict[str, Any], state: _Choice) -> None:
        if state.is_finished:
            choice["finish_reason"] = None
        else:
            state.is_finished = True
            self._finishes += 1
            self.is_finished = self._finishes == self._expected

    def _after_seam(self, text: str) -> str:
        while text and self._seam and text[0] == self._seam[0]:
            text, self._seam = text[1:], self._seam[1:]
        if text:
            self._seam = ""
        return text

    def _hold(self, chunk: dict[str, Any]) -> None:
        if self.outputs:
            return  # a later leg's opening
        self._held += frame(chunk)
        if len(self._held) > MAX_EVENT_BYTES:
            raise Failure(Kind.FAILED, "the stream holds only empty events")


def _malformed() -> Failure:
    return Failure(Kind.FAILED, "a stream event is malformed")
