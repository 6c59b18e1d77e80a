"""All that one client has been sent of a streamed answer."""

import time
from dataclasses import dataclass, field
from io import StringIO

from fallback_ladder.rungs.codec import combine, dumps, loads
from fallback_ladder.rungs.protocols.base import Json
from fallback_ladder.rungs.protocols.generation import Generation, Output
from fallback_ladder.rungs.protocols.joiner import Event
from fallback_ladder.rungs.protocols.thinking import REASONING_FIELDS
from fallback_ladder.rungs.protocols.usage import Usage

MAX_KEPT_BYTES = 8 * 2**20  # a longer answer still streams, but can be neither continued nor cached


@dataclass(slots=True)
class Written:
    """One choice."""

    text: StringIO = field(default_factory=lambda: StringIO(newline=""))
    reasoning: StringIO = field(default_factory=lambda: StringIO(newline=""))
    details: bytearray = field(default_factory=bytearray)  # as JSON, each event that held more than those two
    is_finished: bool = False


class Transcript:
    """It gives the stream one id and each choice one role, and keeps enough to continue the answer or to cache it."""

    def __init__(self, protocol: Generation) -> None:
        self.choices: dict[int, Written] = {}
        self.events = 0  # those that held output or a finish
        self.is_plain = True  # it holds nothing but text and reasoning
        self.reasoning_fields: tuple[str, ...] = ()  # the names under which its reasoning came
        self.envelope: Json = {}
        self.usage = Usage()
        self._protocol = protocol
        self._kept_bytes = self._length = 0
        self._last_chunk: Json = {}

    @property
    def is_complete(self) -> bool:
        """False once the answer is too long to keep."""
        return self._kept_bytes <= MAX_KEPT_BYTES

    def add(self, event: Event) -> None:
        chunk, choice, output = event.chunk, event.choice, event.output
        chunk.update(self.envelope or self._open(chunk))
        if choice is None:
            return
        if (written := self.choices.get(choice["index"])) is None:
            written = self.choices[choice["index"]] = Written()
            self._protocol.open_choice(choice)
        has_more, is_kept = event.has_other, self._kept_bytes <= MAX_KEPT_BYTES
        if output is Output.TEXT:
            self._length += len(event.text)
            if is_kept:
                self._kept_bytes += written.text.write(event.text)
        elif output is Output.REASONING:
            delta = choice["delta"]
            self.reasoning_fields = self.reasoning_fields or tuple(filter(delta.get, REASONING_FIELDS))
            has_more = has_more or "reasoning_details" in delta
            if is_kept:
                self._kept_bytes += written.reasoning.write(event.text)
        elif output is not Output.NOTHING:
            has_more, self.is_plain = True, False
        if output is not Output.NOTHING or event.finish:
            self.events += 1
            self.usage.marks.append((self._length, event.tokens))
        if event.has_other:
            self.is_plain = False
        if event.finish:
            written.is_finished, self._last_chunk = True, chunk
        if (has_more or event.finish or choice.get("logprobs")) and is_kept:
            written.details += (detail := b"," + dumps(choice))
            self._kept_bytes += len(detail)

    def as_whole(self, usage: Json | None) -> Json | None:
        """The finished stream as a whole response, unless it was too long to keep."""
        if not self.is_complete:
            return None
        choices = []
        for _, written in sorted(self.choices.items()):
            streamed = combine(loads(b"[%b]" % bytes(written.details[1:])))
            if reasoning := written.reasoning.getvalue():
                streamed["delta"] |= dict.fromkeys(self.reasoning_fields, reasoning)
            choices.append(self._protocol.whole_fields(written.text.getvalue(), streamed))
        envelope = {name: value for name, value in self._last_chunk.items() if name not in ("usage", "ladder")}
        whole = envelope | {"object": self._protocol.whole_object, "choices": choices}
        return whole | {"usage": usage} if usage else whole

    def _open(self, chunk: Json) -> Json:
        self.envelope = {
            "id": chunk.get("id") or self._protocol.new_id(),
            "object": self._protocol.chunk_object,
            "created": chunk.get("created") or int(time.time()),
        }
        return self.envelope
