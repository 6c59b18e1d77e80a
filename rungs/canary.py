"""A real, very short generation: the only proof that a server works."""

from fallback_ladder.rungs.engines.facts import Description
from fallback_ladder.rungs.engines.identify import ENGINES
from fallback_ladder.rungs.engines.plain import is_absent
from fallback_ladder.rungs.protocols.chat import CHAT
from fallback_ladder.rungs.protocols.text import TEXT
from fallback_ladder.rungs.transport.failure import Failure, Kind
from fallback_ladder.rungs.transport.upstream import Caller


async def send_canary(caller: Caller, description: Description) -> None:
    """Raises Failure. A server that rejects one form may take the next: no token limit, or no chat template."""
    refusals = []
    for protocol in (CHAT, TEXT):
        for body in protocol.canaries(ENGINES[description.engine].canary_tokens):
            try:
                page = await caller.post(caller.server.api(protocol.route), {"model": description.model} | body)
                protocol.read_answer(page.body)
                return
            except Failure as failure:
                if failure.kind is not Kind.REJECTED and not is_absent(failure):
                    raise
                refusals.append(failure)
    raise refusals[0]
