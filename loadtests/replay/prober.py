"""One endpoint's probes and canaries in virtual time. The routing core judges them."""

from collections.abc import Callable

from fallback_ladder.loadtests.replay.world import Client, Clock, VirtualServer
from fallback_ladder.loadtests.sim.engine import Job
from fallback_ladder.loadtests.sim.faults import State
from fallback_ladder.router.core import probes
from fallback_ladder.router.core.endpoint import Endpoint
from fallback_ladder.router.core.probes import Result
from fallback_ladder.rungs.engines.facts import Description, Load
from fallback_ladder.rungs.engines.vllm import Vllm

_CANARY_PROMPT_TOKENS, _CANARY_TOKENS = 4, 1
_ROUNDING = 1e-6  # so that a canary that is due at a probe's moment is not put off to the next


class Prober:
    def __init__(
        self, endpoint: Endpoint, server: VirtualServer, clock: Clock, on_result: Callable[["Prober", bool], None]
    ):
        """`on_result` is called after each probe or canary, with whether the server was found to be hung."""
        self.endpoint, self.server = endpoint, server
        self._clock, self._on_result = clock, on_result
        self._canary: Job[Client] | None = None
        self._canary_started = self._canary_due = 0.0
        self._timeouts = self._failures = 0
        self._is_probing = False
        stand_in = server.stand_in
        if stand_in.is_opaque:
            endpoint.description = Description("openai", stand_in.model)
        else:
            context = stand_in.profile.context_tokens
            endpoint.description = Description("vllm", stand_in.model, Vllm.traits, context)
        if server.accepts:
            endpoint.health.start_up()  # a simulated server that accepts would pass a first canary too
        self._tick()

    def _tick(self) -> None:
        if probes.wants_probes(self.endpoint) and not self._is_probing:
            self._probe()
        self.check()
        self._clock.after(self.endpoint.timings.probe_interval_seconds, self._tick)

    def _probe(self) -> None:
        endpoint, server, now = self.endpoint, self.server, self._clock.now
        server.catch_up()
        endpoint.capacity.probe_started()
        if server.condition.is_listening and not server.stand_in.is_opaque and not endpoint.is_balanced:
            engine = server.engine
            gauges = engine.running, engine.waiting, engine.kv_usage, engine.generation_tokens_total
            load = Load(*gauges, cache_tokens=engine.profile.kv_tokens)
            endpoint.capacity.report(load, now)
        timeout = None if server.stand_in.is_opaque else probes.engine_check_seconds(endpoint, now)
        if timeout and server.condition.state is State.HUNG:
            self._is_probing = True
            self._clock.after(2 * timeout, self._end_engine_check, now)  # a lost probe is repeated once
        else:
            self._judge_probe(Result.PASSED if server.condition.is_listening else Result.REFUSED, now)

    def _end_engine_check(self, started: float) -> None:
        self._is_probing = False
        self._judge_probe(Result.LOST if self.server.condition.state is State.HUNG else Result.PASSED, started)

    def _judge_probe(self, result: Result, started: float) -> None:
        probes.judge_probe(self.endpoint, result, "probe failed", started, self._clock.now)
        self._on_result(self, False)

    def check(self) -> None:
        """Send a canary, if one is called for."""
        now = self._clock.now
        if self._canary or now < self._canary_due - _ROUNDING or not probes.wants_canary(self.endpoint, now):
            return
        self.endpoint.suspect, self._canary_started = False, self._clock.now
        self.endpoint.capacity.canary_started()
        if not self.server.accepts:
            self._judge(Result.FAILED if self.server.condition.is_listening else Result.REFUSED)
            return
        self._canary = self.server.submit(_CANARY_PROMPT_TOKENS, _CANARY_TOKENS, self)
        self._clock.after(probes.canary_timeout(self.endpoint, self._timeouts), self._time_out, self._canary)

    def first_token(self) -> None:
        pass

    def finished(self) -> None:
        if self._canary:
            self._judge(Result.PASSED)

    def cut(self) -> None:
        self._judge(Result.FAILED)

    def _time_out(self, canary: Job[Client]) -> None:
        if canary is self._canary:
            self.server.cancel(canary)
            self._judge(Result.LOST)

    def _judge(self, result: Result) -> None:
        self._canary = None
        self._timeouts = self._timeouts + 1 if result is Result.LOST else 0
        self._failures = self._failures + 1 if result is Result.FAILED else 0
        self._canary_due = self._canary_started + probes.canary_gap(self.endpoint, self._failures)
        self.endpoint.capacity.canary_ended()
        hung = probes.judge_canary(self.endpoint, result, "canary failed", self._canary_started, self._clock.now)
        self._on_result(self, hung)
