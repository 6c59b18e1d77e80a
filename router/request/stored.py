"""Earlier answers: keep each live one, and find one for a request."""

import asyncio
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from fallback_ladder.router.core.need import Need, Reason
from fallback_ladder.router.core.selector import closed_to, writers_for
from fallback_ladder.router.live.ladder import LiveLadder
from fallback_ladder.router.request.terms import Terms
from fallback_ladder.rungs.cache.earlier import earlier_forms
from fallback_ladder.rungs.cache.entry import CacheError, cache_key, digested
from fallback_ladder.rungs.codec import dumps
from fallback_ladder.rungs.protocols.base import Json, Request
from fallback_ladder.rungs.protocols.chat import CHAT
from fallback_ladder.rungs.similar.client import Overloaded, Unavailable
from fallback_ladder.rungs.similar.question import digest_of, is_question, text_of
from fallback_ladder.rungs.transport.failure import Failure

IN_PLACE_SECONDS = 0.1  # how long a request waits for a stored answer while a model rung below might take it
LAST_SECONDS = 1.0  # and for `similar` once none can. The cache has a limit of its own
_SKETCH = "ladder_reference"  # in cached vectors: a sketch of the reference that they agreed with


class Recalled(NamedTuple):
    answer: Json
    age: float  # in seconds
    similarity: float | None = None  # of the earlier question, if that was another


def remember(
    live: LiveLadder, request: Request, terms: Terms, writers: Sequence[str], answer: Json, encoded: bytes | None = None
) -> None:
    """`writers` are the rungs that wrote the answer."""
    if not (live.cache and live.cache.config.enabled and request.protocol.is_worth_caching(answer)):
        return
    if not live.ladder.drained.isdisjoint(writers):  # its model may have been withdrawn, and its answers forgotten
        return
    if (agreement := live.ladder.agreement) and agreement.reference:
        encoded = dumps(answer | {_SKETCH: agreement.reference.sketch()})
    if not (standing := _standing(live.ladder.names, *writers)):
        return
    body = digested(request.body) if request.is_outlined else request.body
    key, encoded = _key(live, request, terms, body), encoded or dumps(answer)
    live.cache.remember(key, encoded, *standing)
    if live.similar and terms.fills_similar and not any(map(live.ladder.is_degraded, writers)) and is_question(request):
        live.similar.learn(key, terms.tenant, request.body, encoded, standing[0])


async def recall(
    live: LiveLadder, request: Request, terms: Terms, need: Need, rung: str, is_in_place: bool
) -> Recalled | Reason:
    """This rung's answer, or why it has none. In its place above a model, it gives only what better rungs wrote."""
    ladder = live.ladder
    config = next((stored for stored in ladder.stored if stored.name == rung), None)  # the file may have changed
    if config is None or ladder.cache is None:
        return Reason.SKIPPED
    if excluded := closed_to(need, config, ladder) or closed_to(need, ladder.cache, ladder):
        return excluded
    if terms.max_age < 0:
        return Reason.SKIPPED
    writers = writers_for(ladder, need, rung, is_in_place)
    seconds = IN_PLACE_SECONDS if is_in_place else None if config is ladder.cache else LAST_SECONDS
    try:
        async with asyncio.timeout(seconds):
            if config is not ladder.cache:
                return await _find_similar(live, request, terms, writers, seconds or LAST_SECONDS)
            missed = set[bytes]()  # two forms often have one key
            for body in chain([digested(request.body)], earlier_forms(request)):
                key = _key(live, request, terms, body)
                if key not in missed and (found := await _read(live, request, terms, key, writers)):
                    return found
                missed.add(key)
            return Reason.MISS
    except TimeoutError:
        return Reason.TIMEOUT
    except (CacheError, Unavailable):
        return Reason.DOWN
    except Overloaded:
        return Reason.FULL


async def _find_similar(
    live: LiveLadder, request: Request, terms: Terms, writers: frozenset[str] | None, seconds: float
) -> Recalled | Reason:
    if not (live.similar and is_question(request)):
        return Reason.UNSUPPORTED
    for match in await live.similar.find(terms.tenant, request.body, seconds):
        found = await _read(live, request, terms, match.key, writers)
        if found and (text := text_of(found.answer)) and digest_of(text) == match.digest:
            # Only the text has passed the guards. Reasoning, for one, would retell the earlier question.
            answer = CHAT.fixed_answer(text, found.answer.get("model", ""), choices=1)
            answer["usage"] = found.answer.get("usage") or answer["usage"]
            return Recalled(answer, found.age, match.similarity)
    return Reason.MISS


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


def _key(live: LiveLadder, request: Request, terms: Terms, body: Json) -> bytes:
    identity, agreement = request.protocol.cache_identity, live.ladder.agreement
    return cache_key(terms.tenant, live.ladder.name, f"{identity} {agreement.model}" if agreement else identity, body)


@lru_cache(maxsize=1024)
def _standing(ladder: tuple[str, ...], *writers: str) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
    """The rungs that wrote an answer, best first, and those above the last. None if one has left the ladder."""
    rungs = tuple(name for name in ladder if name in writers)
    return (rungs, ladder[: ladder.index(rungs[-1])]) if len(rungs) == len(set(writers)) else None
