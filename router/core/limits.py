"""The token limit that a server is sent, where the client's own would not fit in its context."""

from fallback_ladder.router.core.endpoint import Endpoint
from fallback_ladder.router.core.need import Need

SHORTEST_ANSWER_TOKENS = 16


def first_limit(need: Need, endpoint: Endpoint) -> int | None:
    """The request's own limit, unless that cannot possibly fit."""
    context = endpoint.context_tokens
    if need.max_tokens and context and need.max_tokens > context - need.fewest_prompt_tokens:
        return _likely_to_fit(need, endpoint) or min(need.max_tokens, context // 2)
    return need.max_tokens


def smaller_limit(need: Need, endpoint: Endpoint, refused: int | None) -> int | None:
    """What to try after a server counted the prompt plus `refused` as too long. None if nothing is left to try.

    The prompt may be denser than we estimate, so past the estimate the limit falls by a factor until it fits.
    """
    if refused is None or refused <= SHORTEST_ANSWER_TOKENS:
        return None
    likely = _likely_to_fit(need, endpoint)
    return likely if likely and likely < refused else max(refused // 3, SHORTEST_ANSWER_TOKENS)


def _likely_to_fit(need: Need, endpoint: Endpoint) -> int | None:
    if need.max_tokens and (context := endpoint.context_tokens):
        for prompt in (need.most_prompt_tokens, need.prompt_tokens, need.fewest_prompt_tokens):
            if context - prompt >= SHORTEST_ANSWER_TOKENS:
                return min(need.max_tokens, context - prompt)
    return None
