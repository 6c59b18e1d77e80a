"""Carry a broken stream on from the text that the client already has."""

from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from fallback_ladder.router.core.need import LIMIT_FIELDS, Origin
from fallback_ladder.router.request.body import Ask, estimate_tokens
from fallback_ladder.router.request.stream import Stream
from fallback_ladder.rungs.codec import count


@dataclass(frozen=True, slots=True)
class Continuation:
    ask: Ask
    seam: str  # trailing white space that the client has and the server is not shown, since it would derail it


def obstacle(ask: Ask, stream: Stream, policy: str) -> str | None:
    """Why this stream cannot be continued safely."""
    body, need = ask.body, ask.need
    if policy == "never":
        return "this ladder has `resume: never`"
    if "tools" in need.features:
        return "the request has tools"
    if "json" in need.features:
        return "the request asks for structured output"
    if need.choices > 1 or (count(body.get("best_of")) or 1) > 1:
        return "the request asks for several choices"
    if not stream.is_plain:
        return "the answer holds more than plain text"
    if stream.text is None:
        return "the answer is too long"
    if body.get("echo") or _text_to_extend(ask) is None:
        return "the prompt is of a kind that cannot be extended"
    return None


def is_spent(ask: Ask, stream: Stream) -> bool:
    return ask.need.max_tokens is not None and stream.tokens >= ask.need.max_tokens


def continuation(ask: Ask, stream: Stream, same_as: Origin | None) -> Continuation:
    """`ask` is the client's own request, however often the stream has been continued."""
    delivered, spent = stream.text or "", stream.tokens
    kept = delivered.rstrip()
    body, extended = dict(ask.body), f"{_text_to_extend(ask)}{kept}"
    if not ask.chat:
        body["prompt"] = extended
    elif kept:
        earlier = body["messages"][:-1] if body.get("continue_final_message") else body["messages"]
        body["messages"] = [*earlier, {"role": "assistant", "content": extended}]
        body.update(continue_final_message=True, add_generation_prompt=False)
    left = ask.need.max_tokens and ask.need.max_tokens - spent
    body.update({name: left for name in LIMIT_FIELDS if left and body.get(name) is not None})
    if least := count(body.get("min_tokens")):
        body["min_tokens"] = max(least - spent, 0)
    tokens = ask.need.prompt_tokens + estimate_tokens(kept)
    need = replace(ask.need, prompt_tokens=tokens, max_tokens=left, continuing=True, same_as=same_as)
    return Continuation(Ask(ask.chat, body, need), delivered[len(kept) :])


def _text_to_extend(ask: Ask) -> str | None:
    text: Any
    if not ask.chat:
        text = ask.body["prompt"]
        text = text[0] if isinstance(text, list) else text
    elif ask.body.get("continue_final_message"):
        last = ask.body["messages"][-1]
        text = last.get("content") if last.get("role") == "assistant" else None
    else:
        # Engines disagree on whether a final assistant message is a closed turn or the start of the answer.
        text = None if ask.body["messages"][-1].get("role") == "assistant" else ""
    return text if isinstance(text, str) else None
