"""The ladder in virtual time. Every decision is the routing core's; this stands in for the sockets around it."""

from pathlib import Path

from fallback_ladder.loadtests.replay.player import Call, Leg, Player
from fallback_ladder.loadtests.replay.prober import Prober
from fallback_ladder.loadtests.results.outcome import lead_of
from fallback_ladder.router.core import probes, retries
from fallback_ladder.router.core.capacity import Flight
from fallback_ladder.router.core.endpoint import Endpoint
from fallback_ladder.router.core.ladder import Ladders, RungState
from fallback_ladder.router.core.need import Need
from fallback_ladder.router.core.queue import WaitQueue
from fallback_ladder.router.core.retries import Blame
from fallback_ladder.router.core.search import Search
from fallback_ladder.router.core.selector import Placement
from fallback_ladder.rungs.config import Settings
from fallback_ladder.rungs.transport.failure import Kind

_RECHECK_SECONDS = 0.25  # for a request that could move or is in the queue


class Attempt(Leg):
    def __init__(self, walk: "Walk", rung: RungState, endpoint: Endpoint) -> None:
        self.walk, self.rung, self.endpoint = walk, rung, endpoint
        router = self.router = walk.router
        self.flight = endpoint.begin(walk.search.need, router.clock.now)
        self.deadlines = endpoint.deadlines(walk.search.need)
        super().__init__(router, walk.call, router.probers[endpoint].server)
        router.attempts[endpoint][self] = None
        router.clock.after(min(self.deadlines.move, self.deadlines.first_token), self._check_deadlines)

    def first_token(self) -> None:
        super().first_token()
        if self.call.request.stream and not self.is_over:
            self.endpoint.capacity.output(self.flight, self.router.clock.now)
            self.router.serve_queue()

    def finished(self) -> None:
        if not self.is_over:
            now = self.router.clock.now
            self.endpoint.capacity.output(self.flight, now)
            self.rung.served(now - self.started)
            super().finished()
            self.router.serve_queue()

    def cut(self) -> None:
        self.give_up(Kind.BROKEN)

    def close(self) -> None:
        super().close()
        self.endpoint.end(self.flight, self.router.clock.now)
        del self.router.attempts[self.endpoint][self]

    def give_up(self, kind: Kind) -> None:
        if not self.is_over:
            self.walk.go_on(self.rung, self.endpoint, self.flight, kind, has_advanced=self.abandon())
            self.router.serve_queue()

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
            self.give_up(Kind.TIMEOUT)
        elif self.endpoint.capacity.is_queued(self.flight) and self.walk.has_room_beyond(self.endpoint):
            self.give_up(Kind.MOVED)
        else:
            may_move = self.first_token_at is None
            self.router.clock.at(min(due, now + _RECHECK_SECONDS) if may_move else due, self._check_deadlines)


class Walk:
    """One request's way down the ladder."""

    def __init__(self, router: "Router", call: Call) -> None:
        self.router, self.call = router, call
        request = call.request
        need = Need(request.prompt_tokens, request.output_tokens, request.stream, features=request.features)
        self.search = Search(router.ladder, router.queue, need)

    def begin(self) -> None:
        placement = self.search.place(self.router.clock.now)
        if self.call.request.turn == 1:
            self.call.outcome.lead = lead_of(self.router.servers, placement.reasons)
        self._follow(placement)

    def go_on(self, rung: RungState, endpoint: Endpoint, flight: Flight, kind: Kind, has_advanced: bool) -> None:
        router, call, search, now = self.router, self.call, self.search, self.router.clock.now
        match retries.blame(endpoint, flight, kind):
            case Blame.DOWN:
                probes.fall(endpoint, "refused", now)
            case Blame.FULL:
                endpoint.cool_off(None, now)
            case Blame.SUSPECT:
                probes.suspect(endpoint, now)
                router.probers[endpoint].check()
        search.rule_out(rung, endpoint, kind, has_advanced)
        if has_advanced:
            if obstacle := retries.resume_obstacle(router.policy, search.resumptions):
                router.fail(call, obstacle)
                return
            request = call.request
            continues = call.begun_on is not None
            if continues and "json" in request.features:
                router.fail(call, "part of a JSON answer was sent")
                return
            search.resume(
                endpoint, request.prompt_tokens + call.delivered, request.output_tokens - call.delivered, continues
            )
        self._follow(search.place(now))

    def has_room_beyond(self, endpoint: Endpoint) -> bool:
        return self.search.place_elsewhere(endpoint, self.router.clock.now).endpoint is not None

    def _follow(self, placement: Placement) -> None:
        router = self.router
        if placement.endpoint:
            self._settle(placement)
        elif self.search.need.is_resumed or not router.answer_from_cache(self.call):
            self.search.wait(router.policy.max_wait_seconds, router.clock.now, self._settle)
            router.watch_queue()

    def _settle(self, placement: Placement) -> None:
        rung, endpoint, now = placement.rung, placement.endpoint, self.router.clock.now
        if rung is None or endpoint is None:
            self.router.fail(self.call, ", ".join(f"{name}={why}" for name, why in placement.reasons.items()))
            return
        server = self.router.probers[endpoint].server
        if server.accepts and self.search.need.prompt_tokens < server.stand_in.profile.context_tokens:
            Attempt(self, rung, endpoint)
            return
        endpoint.end(flight := endpoint.begin(self.search.need, now), now)
        self.go_on(rung, endpoint, flight, Kind.TOO_LONG if server.accepts else Kind.REFUSED, has_advanced=False)


class Router(Player):
    def start(self) -> None:
        urls = {name: [f"http://{name}.{n}.invalid" for n in range(len(own))] for name, own in self.servers.items()}
        ladders = Ladders()
        ladders.configure(Settings.model_validate(self.fleet.ladder_file(urls, Path("unused"))))
        self.ladder = ladders.by_name[self.fleet.name]
        self.queue = WaitQueue(self.ladder)
        self.attempts: dict[Endpoint, dict[Attempt, None]] = {endpoint: {} for *_, endpoint in ladders.endpoints()}
        self._is_queue_watched = False
        self.probers = {
            endpoint: Prober(endpoint, server, self.clock, self._judged)
            for rung in self.ladder.rungs
            for endpoint, server in zip(rung.endpoints, self.servers[rung.name], strict=True)
        }

    def route(self, call: Call) -> None:
        Walk(self, call).begin()

    def is_degraded(self) -> bool:
        self.ladder.check_alert(self.clock.now)
        return self.ladder.alert.since is not None

    def serve_queue(self) -> None:
        self.queue.serve(self.clock.now)

    def watch_queue(self) -> None:
        """Look at the queue now and then for as long as anyone waits, as the live router's tick does."""
        if self.queue and not self._is_queue_watched:
            self._is_queue_watched = True
            self.clock.after(_RECHECK_SECONDS, self._recheck_queue)

    def _recheck_queue(self) -> None:
        self._is_queue_watched = False
        self.serve_queue()
        self.watch_queue()

    def _judged(self, prober: Prober, hung: bool) -> None:
        attempts = self.attempts[prober.endpoint]
        if hung:
            for attempt in list(attempts):
                attempt.give_up(Kind.TIMEOUT)
        elif prober.server.engine.speed and any(attempt.flight.answering for attempt in attempts):
            prober.endpoint.capacity.alive(self.clock.now)  # its streams' tokens are not replayed one by one
