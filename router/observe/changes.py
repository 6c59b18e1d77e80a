"""Notice each change of state: a log line for every one, and an event when a rung or its count of servers changes."""

import time
from collections import deque

from fallback_ladder.router.observe.journal import Journal
from fallback_ladder.router.observe.view import Json

_MAX_UNREPORTED = 1000


class Changes:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._rungs: dict[tuple[str, str], str] = {}
        self._servers_up: dict[tuple[str, str], int] = {}
        self._endpoints: dict[tuple[str, str, str], tuple[str, str | None]] = {}
        self._causes: dict[tuple[str, str], str | None] = {}
        self._events: deque[Json] = deque(maxlen=_MAX_UNREPORTED)

    def compare(self, ladders: Json) -> None:
        """Something that is new is logged only if it is unwell."""
        rungs, self._rungs = self._rungs, {}
        endpoints, self._endpoints = self._endpoints, {}
        causes, self._causes = self._causes, {}
        servers_up, self._servers_up = self._servers_up, {}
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
                if rung["servers"] and rung["enabled"]:
                    up = self._servers_up[name, rung["name"]] = rung["servers"]["up"]
                    before = servers_up.get((name, rung["name"]), up)
                    if up != before and earlier == state:  # otherwise the rung's own event says it
                        counts = {
                            "up_before": before,
                            **rung["servers"],
                            "reason": _loss(rung) if up < before else None,
                        }
                        self._events.append({"time": time.time(), **where, **counts})

    def take_events(self) -> list[Json]:
        return [self._events.popleft() for _ in range(len(self._events))]


def _loss(rung: Json) -> str | None:
    """Why a rung has fewer servers, if that is known. A pod that has gone leaves only discovery's notice."""
    problems = (each["problem"] for each in rung["endpoints"] if each["health"] != "up")
    return next(filter(None, (*problems, rung["problem"], rung["notice"])), None)
