"""The ladder in virtual time. Every decision is the routing core's; this stands in for the sockets around it."""

from functools import partial
from pathlib import Path

from msgspec.structs import replace

from fallback_ladder.loadtests.replay.player import Call, Leg, Player
from fallback_ladder.loadtests.replay.prober import Prober
from fallback_ladder.loadtests.results.outcome import lead_of
from fallback_ladder.router.core import probes
from fallback_ladder.router.core.endpoint import Endpoint
from fallback_ladder.router.core.ladder import Ladders, RungState
from fallback_ladder.router.core.need import Need, Reason
from fallback_ladder.router.core.queue import Waiter, WaitQueue
from fallback_ladder.router.core.selector import Placement, Tried, place, without_the_full
from fallback_ladder.rungs.config import Settings

_RECHECK_SECONDS = 0.25  # for a request that could move or is in the line


class Attempt(Leg):
    def __init__(self, walk: "Walk", rung: RungState, endpoint: Endpoint) -> None:
        self.walk, self.rung, self.endpoint = walk, rung, endpoint
        router = self.router = walk.router
        self.flight = endpoint.begin(walk.need, router.clock.now)
        self.deadlines = endpoint.deadlines(walk.need)
        super().__init__(router, walk.call, router.probers[endpoint].server)
        router.attempts[endpoint][self] = None
        router.clock.after(min(self.deadlines.move, self.deadlines.first_token), self._check_deadlines)

    def first_token(self) -> None:
        super().first_token()
        if self.call.request.stream and not self.is_over:
            self.endpoint.capacity.output(self.flight, self.router.clock.now)
            self.router.serve_line()

    def finished(self) -> None:
        if not self.is_over:
            now = self.router.clock.now
            self.endpoint.capacity.output(self.flight, now)
            self.rung.served(now - self.started)
            super().finished()
            self.router.serve_line()

    def cut(self) -> None:
        self.give_up(Reason.FAILED)

    def close(self) -> None:
        super().close()
        self.endpoint.end(self.flight, self.router.clock.now)
        del self.router.attempts[self.endpoint][self]

    def give_up(self, reason: Reason) -> None:
        if self.is_over:
            return
        self.abandon()
        if reason is not Reason.FULL:
            probes.suspect(self.endpoint, self.router.clock.now)
            self.router.probers[self.endpoint].check()
        self.walk.go_on(self.endpoint, reason)

    def _check_deadlines(self) -> None:
        if self.is_over:
            return
        now, deadlines = self.router.clock.now, self.deadlines
        due = self.started + deadlines.total
        if not self.flight.answering:
            due = min(due, self.started + deadlines.first_token)
        else:
            is_hung = self.server.condition.is_frozen
            due = min(due, (self.server.changed_at if is_hung else now) + deadlines.stall)
        if now >= due:
            self.give_up(Reason.TIMEOUT)
        elif self.endpoint.capacity.is_queued(self.flight) and self.walk.has_room_beyond(self.endpoint):
            self.give_up(Reason.FULL)
        else:
            may_move = self.first_token_at is None
            self.router.clock.at(min(due, now + _RECHECK_SECONDS) if may_move else due, self._check_deadlines)


class Walk:
    """One request's way down the ladder."""

    def __init__(self, router: "Router", call: Call) -> None:
        self.router, self.call = router, call
        request = call.request
        self.need = Need(request.prompt_tokens, request.output_tokens, request.stream, features=request.features)
        self.tried: Tried = {}
        self.waited = 0.0

    def begin(self) -> None:
        placement = self._place(self.tried)
        if self.call.request.turn == 1:
            self.call.outcome.lead = lead_of(self.router.servers, placement.reasons)
        self._follow(placement)

    def go_on(self, endpoint: Endpoint, reason: Reason) -> None:
        call, policy = self.call, self.router.policy
        self.tried[endpoint] = (reason, endpoint.health.falls)
        if call.begun_on:
            if policy.resume == "never":
                self.router.fail(call, "`resume` is never")
                return
            if "json" in call.request.features:
                self.router.fail(call, "part of a JSON answer was sent")
                return
            self.waited = 0.0
            self.need = replace(
                self.need,
                prompt_tokens=call.request.prompt_tokens + call.delivered,
                max_tokens=call.request.output_tokens - call.delivered,
                continuing=True,
                same_as=call.begun_on.origin if policy.resume == "same_model" else None,
            )
        self._follow(self._place(self.tried))

    def has_room_beyond(self, endpoint: Endpoint) -> bool:
        return self._place({**self.tried, endpoint: (Reason.FULL, endpoint.health.falls)}).endpoint is not None

    def _place(self, tried: Tried) -> Placement:
        return place(self.router.ladder, self.need, tried, self.router.clock.now, self.waited)

    def _follow(self, placement: Placement) -> None:
        router, now = self.router, self.router.clock.now
        if not placement.endpoint and router.answer_from_cache(self.call):
            return
        budget = router.policy.resume_wait_seconds if self.need.continuing else router.policy.max_wait_seconds
        if not placement.endpoint and router.line.is_worth_joining(self.need, placement, self.waited, budget, now):
            since, self.tried = now - self.waited, without_the_full(self.tried)
            router.join(Waiter(self.need, self.tried, since, since + budget, partial(self._leave_line, since)))
        else:
            self._settle(placement)

    def _leave_line(self, since: float, placement: Placement) -> None:
        self.waited = self.router.clock.now - since
        self._settle(placement)

    def _settle(self, placement: Placement) -> None:
        rung, endpoint = placement.rung, placement.endpoint
        if rung is None or endpoint is None:
            self.router.fail(self.call, ", ".join(f"{name}={why}" for name, why in placement.reasons.items()))
            return
        server = self.router.probers[endpoint].server
        request = self.call.request
        if not server.accepts:
            probes.fall(endpoint, "refused", self.router.clock.now)
            self.go_on(endpoint, Reason.FAILED)
        elif request.prompt_tokens + self.call.delivered >= server.stand_in.profile.context_tokens:
            self.go_on(endpoint, Reason.TOO_LONG)
        else:
            Attempt(self, rung, endpoint)


class Router(Player):
    def start(self) -> None:
        urls = {name: [f"http://{name}.{n}.invalid" for n in range(len(own))] for name, own in self.servers.items()}
        ladders = Ladders()
        ladders.configure(Settings.model_validate(self.fleet.ladder_file(urls, Path("unused"))))
        self.ladder = ladders.by_name[self.fleet.name]
        self.line = WaitQueue(self.ladder)
        self.attempts: dict[Endpoint, dict[Attempt, None]] = {endpoint: {} for *_, endpoint in ladders.endpoints()}
        self._is_serving = self._is_line_watched = False
        self.probers = {
            endpoint: Prober(endpoint, server, self.clock, self._judged)
            for rung in self.ladder.rungs
            for endpoint, server in zip(rung.endpoints, self.servers[rung.name], strict=True)
        }

    def route(self, call: Call) -> None:
        self.serve_line()
        Walk(self, call).begin()

    def is_degraded(self) -> bool:
        self.ladder.check_alert(self.clock.now)
        return self.ladder.alert.since is not None

    def join(self, waiter: Waiter) -> None:
        self.line.join(waiter)
        if not self._is_line_watched:
            self._watch_line()

    def serve_line(self) -> None:
        if self.line and not self._is_serving:
            self._is_serving = True
            self.line.serve(self.clock.now)
            self._is_serving = False

    def _watch_line(self) -> None:
        self._is_line_watched = bool(self.line)
        if self._is_line_watched:
            self.clock.after(_RECHECK_SECONDS, self._watch_line)
            self.serve_line()

    def _judged(self, prober: Prober, hung: bool) -> None:
        attempts = self.attempts[prober.endpoint]
        if hung:
            for attempt in list(attempts):
                attempt.give_up(Reason.TIMEOUT)
        elif prober.server.engine.speed and any(attempt.flight.answering for attempt in attempts):
            prober.endpoint.capacity.alive(self.clock.now)  # its streams' tokens are not replayed one by one
