"""Responses and Messages, whose answers are lists of blocks. Each block must open before its deltas, and close."""

from typing import Any

from fallback_ladder.loadtests.chaos.apis import Api, Json, Said, require
from fallback_ladder.rungs.codec import dig, dumps

_STOP_REASONS = {"end_turn": "stop", "max_tokens": "length", "tool_use": "tool_calls"}
_PARTS = {"thinking": "reasoning", "reasoning": "reasoning", "text": "text", "message": "text"}


class _Blocks:
    def __init__(self) -> None:
        self.said, self.count = Said(), 0
        self.open: str | None = None  # the part that the open block adds to

    def begin(self, index: int, block: Json) -> None:
        require(self.open is None and index == self.count, "a block opens out of turn")
        self.open = _PARTS.get(block["type"]) or block["name"]
        require(block["type"] in _PARTS or self.open not in self.said.choice().parts, "a tool call begins twice")

    def add(self, index: int, text: str) -> None:
        require(self.open and index == self.count, "a delta for a block that is not open")
        self.said.choice().add(self.open or "", text)

    def end(self, index: int) -> None:
        require(self.open and index == self.count, "a block closes that is not open")
        self.open, self.count = None, self.count + 1

    def whole(self, block: Json, text: str) -> None:
        self.begin(self.count, block)
        self.add(self.count, text)
        self.end(self.count)


def _tokens(usage: Json | None) -> tuple[int, int] | None:
    return (usage["input_tokens"], usage["output_tokens"]) if usage else None


def _read_message(message: Json) -> Said:
    blocks = _Blocks()
    for block in message["content"]:
        blocks.whole(block, dumps(block["input"]).decode() if "input" in block else block[block["type"]])
    said = blocks.said
    said.model, said.label, said.usage = message["model"], message["ladder"], _tokens(message["usage"])
    said.choice().finish = _STOP_REASONS[message["stop_reason"]]
    return said


def _read_message_events(events: list[Any]) -> Said:
    blocks, kinds = _Blocks(), [event["type"] for event in events]
    said = blocks.said
    require(kinds[0] == "message_start" and kinds.count("message_start") == 1, "not one opening event")
    require(kinds[-1] == "error" or kinds[-2:] == ["message_delta", "message_stop"], "no closing event")
    for event in events:
        require(not said.error, "an event after the error")
        match event["type"]:
            case "content_block_start":
                blocks.begin(event["index"], event["content_block"])
            case "content_block_delta":
                (text,) = (value for name, value in event["delta"].items() if name != "type")
                blocks.add(event["index"], text)
            case "content_block_stop":
                blocks.end(event["index"])
            case "message_delta":
                require(not (blocks.open or said.label), "the message ends twice, or inside a block")
                said.label, said.usage = event["ladder"], _tokens(event["usage"])
                said.choice().finish = _STOP_REASONS[event["delta"]["stop_reason"]]
            case "error":
                said.error = event["error"]["code"]
    return said


def _read_response(response: Json) -> Said:
    blocks = _Blocks()
    for item in response["output"]:
        blocks.whole(item, item.get("arguments") or "".join(part["text"] for part in item["content"]))
    said, has_calls = blocks.said, any(item["type"] == "function_call" for item in response["output"])
    said.model, said.label, said.usage = response["model"], response["ladder"], _tokens(response["usage"])
    said.choice().finish = {"completed": "tool_calls" if has_calls else "stop", "incomplete": "length"}[
        response["status"]
    ]
    return said


def _read_response_events(events: list[Any]) -> Said:
    blocks, kinds = _Blocks(), [event["type"] for event in events]
    require([event["sequence_number"] for event in events] == list(range(len(events))), "events are misnumbered")
    require(kinds[0] == "response.created" and kinds.count("response.created") == 1, "not one opening event")
    require(len({dig(event, "response", "id") for event in events} - {None}) == 1, "more than one id")
    for event in events:
        if event["type"] == "response.output_item.added":
            blocks.begin(event["output_index"], event["item"])
        elif event["type"].endswith(".delta"):
            blocks.add(event["output_index"], event["delta"])
        elif event["type"] == "response.output_item.done":
            blocks.end(event["output_index"])
    if kinds[-2:] == ["error", "response.failed"]:
        blocks.said.error = events[-2]["code"]
        return blocks.said
    require(kinds[-1] in ("response.completed", "response.incomplete") and not blocks.open, "no closing event")
    said = _read_response(events[-1]["response"])
    require(said.choice().parts == blocks.said.choice().parts, "the final object differs from the deltas")
    return said


MESSAGES = Api(
    "/v1/messages",
    lambda prompt, stream: {"messages": [{"role": "user", "content": prompt}], "max_tokens": 500, "stream": stream},
    _read_message,
    _read_message_events,
)
RESPONSES = Api(
    "/v1/responses", lambda prompt, stream: {"input": prompt, "stream": stream}, _read_response, _read_response_events
)
