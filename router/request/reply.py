"""An answer on its way to the client, labelled with where it came from."""

from collections.abc import Mapping
from typing import Any

from fallback_ladder.router.clock import Clock
from fallback_ladder.router.core.ladder import LadderState
from fallback_ladder.router.http.client import Client
from fallback_ladder.router.http.errors import Headers, listing
from fallback_ladder.router.request import answer
from fallback_ladder.router.request.body import Ask
from fallback_ladder.router.request.record import Record
from fallback_ladder.router.request.stream import Stream
from fallback_ladder.rungs.codec import dumps


class Reply:
    def __init__(self, client: Client, ladder: LadderState, record: Record, clock: Clock) -> None:
        self.label: dict[str, Any] = {}
        self.headers: Headers = []
        self._client, self._ladder, self._record, self._clock = client, ladder, record, clock

    def comes_from(self, rung: str, reasons: Mapping[str, str]) -> None:
        record, degraded, reason = self._record, self._ladder.is_degraded(rung), listing(reasons)
        record.rung, record.reasons = rung, reasons
        if record.resumed_from:  # an answer is as degraded as its worst part
            degraded = degraded or any(map(self._ladder.is_degraded, record.resumed_from))
        self.label = {"rung": rung, "degraded": degraded, "reason": reason}
        if record.resumed_from:
            self.label["resumed_from"] = ",".join(record.resumed_from)
        self.headers = [(b"x-ladder-rung", rung.encode()), (b"x-ladder-degraded", b"true" if degraded else b"false")]
        if reason:
            self.headers.append((b"x-ladder-reason", reason.encode()))

    async def send_whole(self, whole: dict[str, Any]) -> bytes:
        whole["ladder"] = self.label
        await self._client.respond(200, self.headers, body := dumps(whole))
        return body

    async def send_events(self, events: bytes, more: bool = True) -> None:
        if self._client.status is None:
            self._record.first_token = (self._record.rung, self._clock.now() - self._record.started)
            await self._client.start_stream(self.headers)
        await self._client.write(events, more)

    async def send_prepared(self, ask: Ask, whole: dict[str, Any]) -> None:
        """An answer that already exists, in whichever form the client asked for."""
        if not ask.need.stream:
            await self.send_whole(whole)
            return
        stream = Stream(ask)
        stream.begin_leg(whole.get("model"), self.label, asked_for_usage=True)
        events = b"".join([stream.accept(chunk) for chunk in answer.chunks(whole, ask.chat)])
        await self._client.start_stream(self.headers)
        await self._client.write(events + stream.closing(), more=False)
