"""A model's reasoning: in a field of its own, or inside the text if the server has no reasoning parser."""

from fallback_ladder.rungs.protocols.base import Json
from fallback_ladder.rungs.transport.failure import Failure, Kind

REASONING_FIELDS = ("reasoning", "reasoning_content")  # vLLM and Ollama use the first, SGLang and llama.cpp the second
_OPEN, _CLOSE = "<think>", "</think>"
_OPENINGS = (_OPEN, "<thinking>", "[THINK]", "<seed:think>")


class RestCalledReasoning(Failure):
    """The server's template left no closed think block before the prefill, so its parser still expects one."""

    def __init__(self) -> None:
        super().__init__(Kind.UNSUPPORTED, "the server took the rest of the text for reasoning")


def split_think_block(text: str) -> tuple[str, str]:
    """The reasoning that a text opens with, if any, and the answer after it."""
    thought, closed, answer = text.partition(_CLOSE)
    return (thought.strip().removeprefix(_OPEN), answer.lstrip()) if closed else ("", text)


def is_still_thinking(text: str) -> bool:
    """Whether the text is a think block with no answer after it yet. Such text cannot be prefilled as an answer."""
    if _CLOSE in text:
        return not split_think_block(text)[1]
    opening = text.lstrip()
    return any(opening.startswith(tag) and _closing(tag) not in opening for tag in _OPENINGS)


def with_think_block(message: Json) -> Json:
    """A prefill with its reasoning written into the text, for a template that has no place for it."""
    if not isinstance(text := message.get("content"), str) or text.startswith(_OPEN):
        return message
    return {"role": "assistant", "content": f"{_OPEN}\n{message.get('reasoning', '')}\n{_CLOSE}\n\n{text}"}


def _closing(tag: str) -> str:
    return f"{tag[0]}/{tag[1:]}"
