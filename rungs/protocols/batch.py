"""What embeddings and reranking share: a request is a batch of texts, each read apart, and nothing is generated."""

from typing import Any

from fallback_ladder.rungs.protocols.base import InvalidRequest, Json, Protocol, Request, estimate_tokens

_SPECIAL_TOKENS = 2  # around each text


def is_texts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)


def batch_request(protocol: Protocol, body: Json, texts: list[str], query: str = "") -> Request:
    """The model reads `query` again with each text."""
    if body.get("stream"):
        raise InvalidRequest(f"/v1{protocol.route} does not stream.", "stream")
    extra = estimate_tokens(query) + _SPECIAL_TOKENS
    sizes = [estimate_tokens(text) + extra for text in texts]
    is_cut = body.get("truncate_prompt_tokens") is not None  # the client lets the server cut a text that is too long
    return Request(protocol, body, prompt_tokens=0 if is_cut else max(sizes), batch_tokens=sum(sizes))
