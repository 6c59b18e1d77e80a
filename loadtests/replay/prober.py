"""One server's probes and canaries in virtual time. The routing core says when they are due and what they mean."""

from fallback_ladder.loadtests.replay.world import Client, Clock, VirtualServer
from fallback_ladder.loadtests.sim.engine import Job
from fallback_ladder.loadtests.sim.faults import State
from fallback_ladder.router.core import probes, silence
from fallback_ladder.router.core.endpoint import Endpoint
from fallback_ladder.router.core.probes import Result
from fallback_ladder.rungs.engines.facts import Load

_CANARY_PROMPT_TOKENS, _CANARY_TOKENS = 4, 1
_ROUNDING = 1e-6  # so that a canary that is due at a probe's moment is not put off to the next


class Prober:
    def __init__(self, endpoint: Endpoint, simulated: VirtualServer, clock: Clock):
        self.endpoint, self.simulated, self._clock = endpoint, simulated, clock
        self._canary: Job[Client] | None = None
        self._canary_started = 0.0
        self._probe_started: float | None = None  # while one waits for a hung engine
        if simulated.accepts:
            endpoint.health.start_up()  # a simulated server that accepts would pass a first canary too
        self._repeat()

    def tick(self) -> None:
        """Send a canary, if one is due."""
        server, now = self.endpoint.server, self._clock.now
        if self.simulated.engine.speed and any(flight.answering for flight in server.flights):
            server.alive(now)  # its streams' tokens are not replayed one by one
        if not probes.next_canary(server, now + _ROUNDING):
            return
        self._canary_started = now
        probes.begin_canary(self.endpoint, now)
        if not self.simulated.accepts:
            self._end_canary(Result.FAILED if self.simulated.condition.is_listening else Result.REFUSED)
            return
        self._canary = self.simulated.submit(_CANARY_PROMPT_TOKENS, _CANARY_TOKENS, self)
        self._clock.after(probes.canary_timeout(self.endpoint), self._time_out, self._canary)

    def note_condition(self) -> None:
        """Tokens are not replayed one by one, so the core is told the server's pace only once they have stopped."""
        server, is_frozen = self.endpoint.server, self.simulated.condition.is_frozen
        if is_frozen and not server.gaps and any(flight.answering for flight in server.flights):
            server.alive(self._clock.now)
        server.pace, server.gaps = self.simulated.engine.profile.step_seconds, is_frozen * silence.KNOWN_AFTER_GAPS
        if self._probe_started is not None and self.simulated.condition.state is not State.HUNG:
            self._clock.after(0, self._end_wait, self._probe_started)

    def first_token(self) -> None:
        pass

    def finished(self) -> None:
        if self._canary:
            self._end_canary(Result.PASSED)

    def cut(self) -> None:
        self._end_canary(Result.FAILED)

    def _repeat(self) -> None:
        if probes.wants_probes(self.endpoint) and self._probe_started is None:
            self._probe()
        self.tick()
        self._clock.after(probes.interval(self.endpoint.server), self._repeat)

    def _probe(self) -> None:
        endpoint, simulated, now = self.endpoint, self.simulated, self._clock.now
        simulated.catch_up()
        if simulated.condition.is_listening and not simulated.stand_in.is_opaque and not endpoint.is_balanced:
            engine = simulated.engine
            gauges = engine.running, engine.waiting, engine.kv_usage, engine.generation_tokens_total
            endpoint.server.load_asked(now)
            probes.report_load(endpoint, Load(*gauges, cache_tokens=engine.profile.kv_tokens), now)
        timeout = None if simulated.stand_in.is_opaque else probes.engine_check_seconds(endpoint, now)
        if timeout and simulated.condition.state is State.HUNG:
            self._probe_started = now
            self._clock.after(2 * timeout, self._end_wait, now)  # a lost probe is repeated once
        else:
            self._end_probe(now, is_lost=False)

    def _end_wait(self, started: float) -> None:
        """The engine has answered after all, or the probe's time is up."""
        if started == self._probe_started:
            self._probe_started = None
            self._end_probe(started, is_lost=self.simulated.condition.state is State.HUNG)
            self.tick()

    def _end_probe(self, started: float, is_lost: bool) -> None:
        result = Result.LOST if is_lost else Result.PASSED if self.simulated.condition.is_listening else Result.REFUSED
        probes.judge_probe(self.endpoint, result, "probe failed", started, self._clock.now)

    def _time_out(self, canary: Job[Client]) -> None:
        if canary is self._canary:
            self.simulated.cancel(canary)
            self._end_canary(Result.LOST)

    def _end_canary(self, result: Result) -> None:
        self._canary, endpoint = None, self.endpoint
        probes.end_canary(endpoint.server, endpoint, result, "canary failed", self._canary_started, self._clock.now)
