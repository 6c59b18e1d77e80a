"""How a stream that broke can go on, given what the client already has.

| The client has | The next server is asked to |
| --- | --- |
| Only reasoning, or white space | Start again, within what is left of the token limit |
| Text | Continue from that text, with the tools still offered |
| Anything else | Nothing can be asked: see `obstacle` |
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from fallback_ladder.rungs.codec import count
from fallback_ladder.rungs.protocols import tool_calls
from fallback_ladder.rungs.protocols.base import Json, Request, estimate_tokens
from fallback_ladder.rungs.protocols.generation import generation_of, with_limit
from fallback_ladder.rungs.protocols.seam import ContinuationSeam, RestartSeam, Seam
from fallback_ladder.rungs.protocols.thinking import is_still_thinking
from fallback_ladder.rungs.protocols.transcript import Transcript

END_TOKENS = 2  # an end-of-turn token or two, which a server counts and does not show


@dataclass(frozen=True, slots=True)
class Resumption:
    request: Request
    continues: bool  # from the text; otherwise it starts again
    new_seam: Callable[[], Seam]


def obstacle(request: Request, transcript: Transcript) -> str | None:
    """Why this stream cannot go on safely."""
    body, choices = request.body, transcript.choices.values()
    if not transcript.is_complete:
        return "the answer is too long"
    if not transcript.is_plain:
        return "the client has part of a tool call, or other output that is not text"
    if not any(written.is_finished or written.text.getvalue().strip() for written in choices):
        return None
    if "json" in request.features:
        return "the request asks for structured output"
    if request.choices > 1 or (count(body.get("best_of")) or 1) > 1:
        return "the request asks for several choices"
    if body.get("echo") or generation_of(request).text_to_extend(body) is None:
        return "the prompt is of a kind that cannot be extended"
    if is_still_thinking(text_of(transcript)):
        return "it broke inside a think block that the server sent as text, having no reasoning parser"
    return None


def text_of(transcript: Transcript) -> str:
    return transcript.choices[0].text.getvalue() if 0 in transcript.choices else ""


def longest_stop(body: Json) -> int:
    stops = stop if isinstance(stop := body.get("stop"), list) else [stop]
    return max((len(one) for one in stops if isinstance(one, str)), default=0)


def plan(request: Request, transcript: Transcript, limit: int | None, dropped_call: bool) -> Resumption | None:
    """The next request, or None if the token limit is spent. `request` is always the client's own."""
    protocol, body, text = generation_of(request), request.body, text_of(transcript)
    spent = transcript.usage.earlier_tokens // request.choices
    if limit:
        if spent >= limit:
            return None
        body = with_limit(body, limit := limit - spent)
    if least := count(body.get("min_tokens")):
        body = body | {"min_tokens": max(least - spent, 0)}
    # Trailing white space would derail the model, since most words' tokens begin with their own space.
    if not (kept := text.rstrip()):
        reasoned = [index for index, written in transcript.choices.items() if written.reasoning.tell()]
        restart = partial(RestartSeam, protocol, text, transcript.reasoning_fields, reasoned)
        return Resumption(replace(request, body=body, max_tokens=limit), False, restart)
    reasoning = transcript.choices[0].reasoning.getvalue()
    tokens = request.prompt_tokens + estimate_tokens(kept) + estimate_tokens(reasoning)
    rest = replace(request, body=protocol.extended(body, kept, reasoning), prompt_tokens=tokens, max_tokens=limit)
    tools = tool_calls.offered_names(body)
    needs_call = dropped_call or (bool(tools) and tool_calls.is_call_required(body))
    seam = partial(ContinuationSeam, protocol, text, tools, needs_call, END_TOKENS + longest_stop(body))
    return Resumption(rest, True, seam)
