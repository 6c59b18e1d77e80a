"""Earlier answers: keep each live one, and find one for a request."""

import asyncio
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from fallback_ladder.router.core.need import Need, Reason
from fallback_ladder.router.live.ladder import LiveLadder
from fallback_ladder.router.request.fallbacks import closed_to
from fallback_ladder.router.request.terms import Terms
from fallback_ladder.rungs.cache.entry import CacheError, cache_key, fully_decoded
from fallback_ladder.rungs.codec import dumps
from fallback_ladder.rungs.protocols.base import Json, Request
from fallback_ladder.rungs.transport.failure import Failure

IN_PLACE_SECONDS = 0.1  # how long a request waits for a stored answer while a model rung below might take it
_SKETCH = "ladder_reference"  # in cached vectors: a sketch of the reference that they agreed with


class Recalled(NamedTuple):
    answer: Json
    age: float  # in seconds


def remember(
    live: LiveLadder, request: Request, terms: Terms, writers: Sequence[str], answer: Json, encoded: bytes | None = None
) -> None:
    """`writers` are the rungs that wrote the answer."""
    if not (live.cache and live.cache.config.enabled and request.protocol.is_worth_caching(answer)):
        return
    if (agreement := live.ladder.agreement) and agreement.reference:
        encoded = dumps(answer | {_SKETCH: agreement.reference.sketch()})
    if standing := _standing(live.ladder.names, *writers):
        live.cache.remember(_key(live, request, terms), encoded or dumps(answer), *standing)


async def recall(
    live: LiveLadder, request: Request, terms: Terms, need: Need, rung: str, is_in_place: bool
) -> Recalled | Reason:
    """This rung's answer, or why it has none. In its place above a model, it gives only what better rungs wrote."""
    ladder = live.ladder
    config = next((stored for stored in ladder.stored if stored.name == rung), None)  # the file may have changed
    if config and (excluded := closed_to(need, config, ladder)):
        return excluded
    if config is None or terms.max_age < 0:
        return Reason.SKIPPED
    writers = frozenset(filter(need.allows, ladder.above(rung))) if is_in_place else need.allowed
    try:
        async with asyncio.timeout(IN_PLACE_SECONDS if is_in_place else None):
            found = await _read(live, request, terms, key := _key(live, request, terms), writers)
            if not found and (body := fully_decoded(request.body)):
                other = _key(live, replace(request, body=body), terms)
                found = await _read(live, request, terms, other, writers) if other != key else None
            return found or Reason.MISS
    except TimeoutError:
        return Reason.TIMEOUT
    except CacheError:
        return Reason.DOWN


async def _read(
    live: LiveLadder, request: Request, terms: Terms, key: bytes, writers: frozenset[str] | None
) -> Recalled | None:
    """The cache's entry, if it is young enough and only `writers` wrote it. None allows any."""
    if not (live.cache and (found := await live.cache.recall(key))):
        return None
    entry, age = found
    if age > terms.max_age or not (writers is None or writers.issuperset(entry.rungs)):
        return None
    try:
        answer, agreement = request.protocol.read_answer(entry.answer), live.ladder.agreement
    except Failure:
        return None  # a damaged entry
    if agreement and not agreement.vouches_for(answer.pop(_SKETCH, None), live.clock.now() - age):
        return None
    return Recalled(request.protocol.reissue(answer), age)


def _key(live: LiveLadder, request: Request, terms: Terms) -> bytes:
    identity, agreement = request.protocol.cache_identity, live.ladder.agreement
    return cache_key(
        terms.tenant, live.ladder.name, f"{identity} {agreement.model}" if agreement else identity, request.body
    )


@lru_cache(maxsize=1024)
def _standing(ladder: tuple[str, ...], *writers: str) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
    """The rungs that wrote an answer, best first, and those above the last. None if one has left the ladder."""
    rungs = tuple(name for name in ladder if name in writers)
    return (rungs, ladder[: ladder.index(rungs[-1])]) if len(rungs) == len(set(writers)) else None
