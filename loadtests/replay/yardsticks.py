"""What a ladder is measured against: no ladder at all, and an oracle."""

from collections import defaultdict

from fallback_ladder.loadtests.plan.fleet import StandIn
from fallback_ladder.loadtests.replay.player import Call, Leg, Player
from fallback_ladder.loadtests.replay.world import VirtualServer
from fallback_ladder.loadtests.results.room import accepts
from fallback_ladder.loadtests.sim.faults import State

_RETRY_SECONDS = 0.5


class Yardstick(Player):
    def is_degraded(self) -> bool:
        names = [each.name for each in self.fleet.stand_ins]
        good = names[: names.index(self.policy.degraded_below or names[0]) + 1]
        return not any(self._is_up(self.fleet[name]) for name in good)

    def _is_up(self, stand_in: StandIn) -> bool:
        servers = self.servers[stand_in.name]
        return stand_in.rung.enabled and any(server.condition.state is State.UP for server in servers)


class NoLadder(Yardstick):
    """The top rung alone, behind a load balancer that knows which servers pass their health check."""

    def is_degraded(self) -> bool:
        return not self._is_up(self.fleet.top)

    def route(self, call: Call) -> None:
        top = self.fleet.top
        call.outcome.lead = top.name
        servers = [server for server in self.servers[top.name] if server.accepts]
        if not servers or not accepts(top, call.request, self.policy, None):
            self.fail(call, "the prompt is too long" if servers else f"{top.name} is down")
            return
        leg = Leg(self, call, min(servers, key=lambda server: server.engine.running + server.engine.waiting))
        self.clock.after(top.rung.timings(self.policy).request_timeout_seconds, self._give_up, leg)

    def broke(self, call: Call) -> None:
        self.fail(call, "its server went away")

    def _give_up(self, leg: Leg) -> None:
        if not leg.is_over:
            leg.abandon()
            self.fail(leg.call, "timed out")


class Oracle(Yardstick):
    """Sees every server's true state and queue, and every answer's length. It needs no probe, streak or ramp.

    It takes the best rung where the request would start within `max_queue_seconds`. It does not see the future.
    """

    def start(self) -> None:
        self._legs: defaultdict[VirtualServer, dict[Leg, None]] = defaultdict(dict)
        self._patience = {each.name: each.rung.timings(self.policy).max_queue_seconds for each in self.fleet.stand_ins}
        self._leave_hung_servers()

    def route(self, call: Call) -> None:
        call.outcome.lead = call.outcome.lead or next((s.name for s in self.fleet.stand_ins if self._is_up(s)), None)
        budget = self.policy.resume_wait_seconds if call.begun_on else self.policy.max_wait_seconds
        self._place(call, self.clock.now + budget)

    def _place(self, call: Call, until: float) -> None:
        is_worth_waiting = False
        for stand_in in self.fleet.stand_ins:
            if not accepts(stand_in, call.request, self.policy, call.begun_on):
                continue
            servers = [server for server in self.servers[stand_in.name] if server.condition.state is State.UP]
            if not servers:
                continue
            is_worth_waiting = True
            waits = {server: self._wait(server) for server in servers}
            best = min(servers, key=lambda server: (waits[server], server.engine.running))
            if waits[best] <= self._patience[stand_in.name]:
                self._legs[best][Leg(self, call, best)] = None
                return
        if self.answer_from_cache(call):
            return
        if self.clock.now < until and (is_worth_waiting or call.begun_on):
            self.clock.after(_RETRY_SECONDS, self._place, call, until)
        else:
            self.fail(call, "no rung had room")

    def _wait(self, server: VirtualServer) -> float:
        """About how long the requests queued there will take to start."""
        engine, legs = server.engine, self._legs[server]
        if len(legs) > 2 * (engine.running + engine.waiting):
            legs = self._legs[server] = {leg: None for leg in legs if not leg.is_over}
        held, limit = engine.running + engine.waiting, server.stand_in.rung.max_concurrency
        if limit and held >= limit:
            return float("inf")
        if not engine.waiting:
            return 0.0
        queued = [leg.job for leg in legs if leg.first_token_at is None and not leg.is_over]
        profile = engine.profile
        seconds = sum(job.prompt_tokens for job in queued) / profile.prefill_tokens_per_second
        if held >= engine.slots or engine.is_short_of_kv:  # each must also wait for an answer to end
            batch = engine.slots if held >= engine.slots else max(engine.running, 1)
            step = profile.step_seconds + profile.step_seconds_per_request * batch
            seconds += sum(job.output_tokens for job in queued) * step / batch
        return seconds / engine.speed

    def _leave_hung_servers(self) -> None:
        for server, legs in list(self._legs.items()):
            if server.condition.is_frozen:
                for leg in [leg for leg in legs if not leg.is_over]:
                    leg.cut()
        self.clock.after(_RETRY_SECONDS, self._leave_hung_servers)
