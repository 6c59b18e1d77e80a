"""What is left when no model can answer: the cache, the static answer, or a refusal."""

import time
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from fallback_ladder.router.core.need import Reason
from fallback_ladder.router.core.selector import exclusion
from fallback_ladder.router.http.errors import ApiError, listing, unavailable
from fallback_ladder.router.live.registry import LiveLadder
from fallback_ladder.router.request import answer
from fallback_ladder.router.request.body import Ask
from fallback_ladder.router.request.record import Outcome, Record
from fallback_ladder.router.request.reply import Reply
from fallback_ladder.router.request.terms import Terms
from fallback_ladder.rungs.cache.entry import CacheError, cache_key
from fallback_ladder.rungs.codec import dumps
from fallback_ladder.rungs.config import CacheRung, StaticRung
from fallback_ladder.rungs.engines.answers import read_whole
from fallback_ladder.rungs.transport.failure import Failure

LASTING = frozenset({Reason.SKIPPED, Reason.UNSUPPORTED, Reason.TOO_LONG})  # asking again will not change these


class LastResort:
    def __init__(
        self, lane: LiveLadder, ask: Ask, terms: Terms, tenant: str | None, reply: Reply, record: Record
    ) -> None:
        self.rejection: ApiError | None = None  # a lower rung's 400
        self.too_long: ApiError | None = None  # as a server put it
        self._lane, self._ask, self._terms, self._tenant = lane, ask, terms, tenant
        self._reply, self._record = reply, record
        self._passed: dict[str, Reason] = {}

    def remember(self, whole: dict[str, Any] | None, encoded: bytes | None = None) -> None:
        cache, record = self._lane.cache, self._record
        if not (cache and cache.config.enabled and whole and answer.says_something(whole)):
            return
        if standing := _standing(self._lane.ladder.names, record.rung, *record.resumed_from):
            cache.remember(self._key(), encoded or dumps(whole), *standing)

    async def answer_from_cache(self, reasons: Mapping[str, Reason]) -> bool:
        rung = self._lane.ladder.cache
        if rung is None:
            return False
        found = self._exclusion(rung) or await self._recall()
        if isinstance(found, Reason):
            self._passed[rung.name] = found
            return False
        whole, age = found
        whole.update(id=answer.new_id(self._ask.chat), created=int(time.time()))
        self._reply.comes_from(rung.name, reasons)
        self._reply.headers.append((b"age", b"%d" % age))
        await self._reply.send_prepared(self._ask, whole)
        self._record.outcome = Outcome.CACHED
        return True

    async def give_up(self, model_reasons: Mapping[str, Reason]) -> None:
        """Send the static answer, or raise the error that fits."""
        ask, static = self._ask, self._lane.ladder.static
        reasons = {**model_reasons, **self._passed}
        is_hopeless = LASTING.issuperset(model_reasons.values())
        is_too_long = is_hopeless and Reason.TOO_LONG in reasons.values()
        if static and not is_too_long:
            if excluded := self._exclusion(static):
                reasons[static.name] = excluded
            else:
                self._reply.comes_from(static.name, reasons)
                whole = answer.fixed(static.text, static.name, ask.need.choices, ask.chat)
                await self._reply.send_prepared(ask, whole)
                self._record.outcome = Outcome.STATIC
                return
        self._record.reasons, why = reasons, listing(reasons)
        if is_too_long:
            message = f"The prompt is longer than the context of every rung that may take it: {why}."
            error = self.too_long or ApiError(400, None, message, param="messages" if ask.chat else "prompt")
            error.code = "context_length_exceeded"
        elif is_hopeless and (Reason.UNSUPPORTED in model_reasons.values() or LASTING.issuperset(reasons.values())):
            error = ApiError(400, "no_suitable_rung", f"No rung can ever take this request: {why}.")
        else:
            error = self.rejection or unavailable("ladder_exhausted", f"No rung can take this request now: {why}.")
        if error.status == 503 and self._record.waited:
            error.headers.append((b"x-should-retry", b"false"))
        error.headers.append((b"x-ladder-reason", why.encode()))
        raise error

    async def _recall(self) -> tuple[dict[str, Any], float] | Reason:
        cache = self._lane.cache
        if cache is None or self._terms.max_age < 0:
            return Reason.SKIPPED
        try:
            if not (found := await cache.recall(self._key())):
                return Reason.MISS
            entry, age = found
            if age > self._terms.max_age or not all(map(self._ask.need.allows, entry.rungs)):
                return Reason.MISS
            return read_whole(entry.answer, self._ask.chat), age
        except CacheError:
            return Reason.DOWN
        except Failure:
            return Reason.MISS  # a damaged entry

    def _exclusion(self, rung: CacheRung | StaticRung) -> Reason | None:
        is_open = rung.enabled and rung.name not in self._lane.ladder.drained
        return exclusion(rung.name, rung.supports, is_open, self._ask.need)

    def _key(self) -> bytes:
        return cache_key(self._tenant, self._lane.ladder.name, self._ask.chat, self._ask.body)


@lru_cache(maxsize=1024)
def _standing(ladder: tuple[str, ...], *writers: str) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
    """The rungs that wrote an answer, best first, and those above the last. None if one has left the ladder."""
    rungs = tuple(name for name in ladder if name in writers)
    return (rungs, ladder[: ladder.index(rungs[-1])]) if len(rungs) == len(set(writers)) else None
