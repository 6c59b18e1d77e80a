"""Notice each change of state: a log line for every one, and an event for a rung's."""

import time
from collections import deque

from fallback_ladder.router.observe.journal import Journal
from fallback_ladder.router.observe.view import Json

_MAX_UNREPORTED = 1000


class Changes:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._rungs: dict[tuple[str, str], str] = {}
        self._endpoints: dict[tuple[str, str, str], tuple[str, str | None]] = {}
        self._causes: dict[tuple[str, str], str | None] = {}
        self._events: deque[Json] = deque(maxlen=_MAX_UNREPORTED)

    def compare(self, ladders: Json) -> None:
        """Something that is new is logged only if it is unwell."""
        rungs, self._rungs = self._rungs, {}
        endpoints, self._endpoints = self._endpoints, {}
        causes, self._causes = self._causes, {}
        for name, ladder in ladders.items():
            for rung in ladder["rungs"]:
                where = {"ladder": name, "rung": rung["name"]}
                for endpoint in rung["endpoints"]:
                    key, state, reason = (name, rung["name"], endpoint["url"]), endpoint["state"], endpoint["reason"]
                    self._endpoints[key] = (state, reason)
                    if (state, reason) != endpoints.get(key, (state, None)):
                        self._journal.note("endpoint", **where, url=endpoint["url"], state=state, reason=reason)
                state = self._rungs[name, rung["name"]] = rung["state"]
                if (earlier := rungs.get((name, rung["name"]), state)) != state:
                    change = where | {"from": earlier, "to": state, "reason": rung["reason"]}
                    self._journal.note("rung", **change)
                    self._events.append({"time": time.time(), **change})
                cause = self._causes[name, rung["name"]] = rung["cause"]
                if cause and cause != causes.get((name, rung["name"])):  # it is often known only after the fall
                    why = rung["reason"] if state == "down" else rung["notice"]
                    self._journal.note("cause", **where, cause=cause, reason=why)

    def take_events(self) -> list[Json]:
        return [self._events.popleft() for _ in range(len(self._events))]
