"""Where a later server's events meet what the client already has. Each object serves one call to one server."""

from collections.abc import Collection, Sequence

from fallback_ladder.rungs.protocols.generation import Generation, Output
from fallback_ladder.rungs.protocols.joiner import Event, text_event
from fallback_ladder.rungs.protocols.thinking import REASONING_FIELDS, RestCalledReasoning
from fallback_ladder.rungs.transport.failure import Failure, Kind

_COMPARED_CHARACTERS, _FEWEST_COMPARED = 32, 3  # of the answer's opening, to see whether a server starts again
_MAX_UNPROVED_CHARACTERS = 2**20


class Seam:
    def __init__(self, protocol: Generation, white_space: str) -> None:
        """`white_space` ends the client's text. The server is not shown it, and may write it again."""
        self._protocol, self._white_space = protocol, white_space

    def accept(self, event: Event) -> list[Event]:
        """The events that may now go on to the client. Raises Failure."""
        if self._white_space and event.output is Output.TEXT and event.choice:
            text = event.text
            while text and self._white_space and text[0] == self._white_space[0]:
                text, self._white_space = text[1:], self._white_space[1:]
            if text:
                self._white_space = ""
            else:
                event.output = Output.NOTHING
            holder, field = self._protocol.text_place(event.choice)
            event.text = holder[field] = text
        return [event]


class RestartSeam(Seam):
    """The answer starts again. New reasoning follows the old after a blank line, and under the same field names."""

    def __init__(self, protocol: Generation, white_space: str, fields: Sequence[str], choices: Collection[int]) -> None:
        super().__init__(protocol, white_space)
        self._fields, self._unseparated = fields, set(choices)

    def accept(self, event: Event) -> list[Event]:
        if event.output is Output.REASONING and event.text and event.choice and self._fields:
            if (index := event.choice["index"]) in self._unseparated:
                self._unseparated.remove(index)
                event.text = f"\n\n{event.text}"
            others = {name: value for name, value in event.choice["delta"].items() if name not in REASONING_FIELDS}
            event.choice["delta"] = others | dict.fromkeys(self._fields, event.text)
        return super().accept(event)


class ContinuationSeam(Seam):
    """The server was asked for the rest of the text. Its events are kept back until they prove to be that.

    It has failed, and the client gets none of them, if:
    - it begins with the answer's own opening, and so has started again;
    - it gives reasoning and then text or a call, so the reasoning may be either a thought or the missing text;
    - it gives only reasoning, and that was cut short or names a tool (a call that the server did not parse);
    - it counts tokens that it never showed;
    - it ends with no call, where one was dropped or is required.

    Otherwise, reasoning with nothing after it is the rest of the text under the wrong name, and is sent as text.
    """

    def __init__(
        self, protocol: Generation, text: str, tools: Sequence[str], needs_call: bool, hidden_tokens: int
    ) -> None:
        """`text` is all that the client has. A server may rightly count `hidden_tokens` that it does not show."""
        kept = text.rstrip()
        super().__init__(protocol, text[len(kept) :])
        opening = kept[:_COMPARED_CHARACTERS]
        # A very short or repetitive opening may well come again in a true continuation.
        is_telling = len(opening.strip()) >= _FEWEST_COMPARED and kept.find(opening[: len(opening) // 2 + 2], 1) < 0
        self._opening = opening if is_telling and any(map(str.isalpha, opening)) else None
        self._tools, self._needs_call, self._hidden_tokens = tools, needs_call, hidden_tokens
        self._unproved: list[Event] | None = []
        self._reasoning: list[str] = []
        self._new_opening, self._size = "", 0
        self._has_reasoned = self._has_written = False

    def accept(self, event: Event) -> list[Event]:
        if (unproved := self._unproved) is None:
            return super().accept(event)
        self._size += len(event.text) + 1
        if self._size > _MAX_UNPROVED_CHARACTERS:
            raise Failure(Kind.UNSUPPORTED, "the server wrote too much that may not be the rest of the answer")
        if event.output is Output.REASONING:
            self._reasoning.append(event.text)
            self._has_reasoned = self._has_reasoned or bool(event.text.strip())
        elif event.output is not Output.NOTHING:
            unproved.append(event)
            self._has_written = self._has_written or event.output is not Output.TEXT or bool(event.text.strip())
            self._needs_call = self._needs_call and event.output is not Output.CALL
        if self._has_reasoned and self._has_written:
            raise RestCalledReasoning
        if event.finish:
            self._check_ending(event)
        elif self._may_be_starting_again(event) or self._needs_call or not self._has_written:
            return []
        return self._release(unproved, event)

    def _may_be_starting_again(self, event: Event) -> bool:
        if self._opening is None or event.output is Output.CALL:
            return False
        if event.output is Output.TEXT and len(self._new_opening) < len(self._opening):
            self._new_opening += event.text
        if self._new_opening.startswith(self._opening):
            raise Failure(Kind.UNSUPPORTED, "the server started the answer again")
        return self._opening.startswith(self._new_opening)

    def _check_ending(self, event: Event) -> None:
        # The token limit may cut a fresh start short of the whole opening.
        is_cut = event.finish == "length"
        if self._may_be_starting_again(event) and is_cut and len(self._new_opening.strip()) >= _FEWEST_COMPARED:
            raise Failure(Kind.UNSUPPORTED, "the server started the answer again")
        reasoning = "".join(self._reasoning)
        if self._has_reasoned:
            is_new_answer = self._opening is not None and reasoning.startswith(self._opening)
            if event.finish != "stop" or is_new_answer or any(name in reasoning for name in self._tools):
                raise RestCalledReasoning
        elif not self._has_written and event.tokens > self._hidden_tokens + self._size:
            raise RestCalledReasoning
        if self._needs_call and event.finish != "length":
            raise Failure(Kind.UNSUPPORTED, "the server made no tool call, though one was due")

    def _release(self, events: list[Event], last: Event) -> list[Event]:
        self._unproved = None
        has_text = any(event.output is Output.TEXT for event in events)
        if (reasoning := "".join(self._reasoning)) and (self._has_reasoned or not has_text):
            events.insert(0, text_event(self._protocol, last.chunk, reasoning, last.tokens))
        if last.output is Output.REASONING and last.choice:  # only its finish is left to send
            last.choice.update(self._protocol.text_fields(""))
            last.output, last.text = Output.NOTHING, ""
        if last.output is Output.NOTHING:
            events.append(last)
        return [passed for event in events for passed in Seam.accept(self, event)]
