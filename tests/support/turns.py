"""An agent's turn as the `openai` client's own stream helper puts it together."""

from dataclasses import dataclass, field

import openai

TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in ("look", "add")]


@dataclass
class Turn:
    reasoning: str = ""
    text: str = ""
    calls: list = field(default_factory=list)  # of (name, arguments)
    finish: str | None = None
    error: openai.APIError | None = field(default=None, compare=False)
    ids: list = field(default_factory=list, compare=False)
    label: dict | None = field(default=None, compare=False)
    usage: object = field(default=None, compare=False)
    chunks: list = field(default_factory=list, compare=False, repr=False)


async def take_turn(client, model, prompt="hello", hold=None, **options):
    """After an error event, the turn holds whatever had arrived."""
    turn, snapshot = Turn(), None
    options = {"messages": [{"role": "user", "content": prompt}], "stream_options": {"include_usage": True}} | options
    headers = {"x-ladder-hold": hold} if hold else {}
    async with client.chat.completions.stream(model=model, extra_headers=headers, **options) as stream:
        try:
            async for event in stream:
                if event.type == "chunk":
                    turn.chunks.append(event.chunk)
                    turn.label, snapshot = getattr(event.chunk, "ladder", turn.label), event.snapshot
        except openai.APIError as error:
            turn.error = error
    if snapshot and snapshot.choices:
        choice, message = snapshot.choices[0], snapshot.choices[0].message
        assert message.role == "assistant"
        turn.reasoning = getattr(message, "reasoning", None) or getattr(message, "reasoning_content", None) or ""
        turn.text, turn.finish, turn.usage = message.content or "", choice.finish_reason, snapshot.usage
        turn.calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
        turn.ids = [call.id for call in message.tool_calls or ()]
    assert len({chunk.id for chunk in turn.chunks}) <= 1
    return turn
