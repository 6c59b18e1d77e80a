"""A real, very short generation: the only proof that a server works."""

from typing import Any

from fallback_ladder.rungs.engines.answers import read_whole
from fallback_ladder.rungs.engines.facts import Description
from fallback_ladder.rungs.engines.identify import ENGINES
from fallback_ladder.rungs.engines.plain import is_absent
from fallback_ladder.rungs.transport.failure import Failure, Kind
from fallback_ladder.rungs.transport.upstream import Caller

_PROMPT = "Say OK."


async def send_canary(caller: Caller, description: Description) -> None:
    """Raises Failure. A server that rejects one form may take the next: no token limit, or no chat template."""
    server, model = caller.server, {"model": description.model}
    limit = {"max_tokens": ENGINES[description.engine].canary_tokens}
    chat: dict[str, Any] = model | {"messages": [{"role": "user", "content": _PROMPT}]}
    text: dict[str, Any] = model | {"prompt": _PROMPT}
    refusals = []
    for url, body in ((server.chat, chat | limit), (server.chat, chat), (server.completions, text | limit)):
        try:
            read_whole((await caller.post(url, body)).body, chat=url is server.chat)
            return
        except Failure as failure:
            if failure.kind is not Kind.REJECTED and not is_absent(failure):
                raise
            refusals.append(failure)
    raise refusals[0]
