"""One endpoint's probes and canaries. This makes the calls; `core.probes` says what they mean."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from fallback_ladder.router.clock import Clock
from fallback_ladder.router.core import probes
from fallback_ladder.router.core.endpoint import Endpoint
from fallback_ladder.router.core.health import State
from fallback_ladder.router.core.probes import Result
from fallback_ladder.router.http.errors import Scrubber
from fallback_ladder.rungs.canary import send_canary
from fallback_ladder.rungs.engines.facts import Description
from fallback_ladder.rungs.engines.identify import ENGINES, describe
from fallback_ladder.rungs.transport.failure import Failure, Kind
from fallback_ladder.rungs.transport.pools import Connections, Pools
from fallback_ladder.rungs.transport.upstream import Caller, Upstream

_DESCRIBE_SECONDS = 30.0  # a server can change its model or context without ever being down
_LONGEST_QUOTE = 200
_CANARY_RESULTS = {Kind.TIMEOUT: Result.LOST, Kind.OVERLOADED: Result.BUSY, Kind.REFUSED: Result.REFUSED}
_PROBE_RESULTS = _CANARY_RESULTS | {Kind.BROKEN: Result.LOST}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProberContext:
    """What all the probers of one replica share."""

    clock: Clock
    pools: Pools
    scrub: Scrubber
    on_change: Callable[[], None]
    on_hang: Callable[[str], None]  # given the URL


class Prober:
    """Makes the router's own calls to one endpoint.

    - Health and load are read in separate loops, so that a slow metrics page never makes a server fall.
    - When several rungs name one URL, each checks health with its own key, and only one reads the load.
    - At most one canary is in flight, on a new connection.
    - A call that fails because the router itself is out of files changes nothing.
    """

    def __init__(self, endpoint: Endpoint, server: Upstream, context: ProberContext, is_first_round: bool) -> None:
        self.endpoint, self.server = endpoint, server
        self.clock, self.pools = context.clock, context.pools
        self.neighbours = [self]  # every prober of this URL
        self.probed = asyncio.Event()  # set after the first probe
        self._context = context
        self._description: Description | None = None  # None until the server is asked again, as after a fall
        self._described_at = -math.inf
        self._has_engine_check = True  # until the server shows otherwise
        self._reported: tuple[State, str | None] | None = None
        self._canary: asyncio.Task[None] | None = None
        self._canary_due = -math.inf
        self._canary_timeouts = self._canary_failures = 0  # in a row
        self._rejection_canary_due = -math.inf
        self._was_canary_rejected = False
        self._is_first_round = is_first_round
        self._loops = [asyncio.create_task(self._repeat(step)) for step in (self._probe, self._read_load)]

    def use(self, server: Upstream) -> None:
        if server != self.server:
            if self.endpoint.sample and (server.model, server.rules) != (self.server.model, self.server.rules):
                probes.fall(self.endpoint, "its `model` or `body` changed, so a canary is due", self.clock.now())
            self.server, self._description = server, None
            self._canary_due, self._canary_failures = -math.inf, 0
            if self.endpoint.health.state is not State.DOWN and probes.wants_first_canary(self.endpoint):
                self.endpoint.suspect = True  # nothing else would test a new key

    def tick(self, now: float) -> None:
        if self._loops and not self._canary and now >= self._canary_due and probes.wants_canary(self.endpoint, now):
            self._canary = asyncio.create_task(self._run_canary())

    def suspect(self, failure: Failure) -> None:
        """A request failed here, which may be its own fault."""
        probes.suspect(self.endpoint, self.clock.now())
        if failure.kind is Kind.MISCONFIGURED:
            self.endpoint.problem, self._description = failure.summary, None
            self._report_change()
        self.tick(self.clock.now())

    def note_rejection(self) -> None:
        """A request got a 400 here. A suspended account gives that to every request, so a canary tests for it.

        Such canaries are seconds apart, so that a flood of invalid requests costs the server little.
        """
        now = self.clock.now()
        if self._loops and not self._canary and now >= self._rejection_canary_due:
            self._rejection_canary_due = now + probes.REJECTION_CANARY_SECONDS
            self._canary = asyncio.create_task(self._run_canary(only_for_rejection=True))

    async def rejects_everything(self) -> bool:
        """Whether the latest canary was rejected too, which takes the endpoint down. Waits for one in flight."""
        if self._canary:
            await asyncio.wait([self._canary], timeout=self.endpoint.timings.probe_timeout_seconds)
        return self._was_canary_rejected

    def fall(self, problem: str) -> None:
        """Take down every endpoint that has this URL, whichever rung it belongs to."""
        for prober in self.neighbours:
            probes.fall(prober.endpoint, problem, self.clock.now())
            prober._report_change()

    def stop(self) -> list[asyncio.Task[None]]:
        tasks, self._loops = [*self._loops, *filter(None, [self._canary])], []
        for task in tasks:
            task.cancel()
        self.probed.set()
        return tasks

    async def _repeat(self, step: Callable[[], Awaitable[None]]) -> None:
        while True:
            started = self.clock.now()
            await step()
            # It sleeps a second at most, so that a shorter interval in a reloaded file takes effect soon.
            while (left := started + self.endpoint.timings.probe_interval_seconds - self.clock.now()) > 0:  # noqa: ASYNC110
                await asyncio.sleep(min(max(left, 0.002), 1))

    async def _probe(self) -> None:
        endpoint, started = self.endpoint, self.clock.now()
        if not probes.wants_probes(endpoint):
            return
        timeout = endpoint.timings.probe_timeout_seconds
        check = partial(self._check, probes.engine_check_seconds(endpoint, started))
        failure = await self._call(check, self.pools.probes, timeout)
        if probes.needs_repeat(endpoint, _result(failure, _PROBE_RESULTS)):
            failure = await self._call(check, self.pools.fresh, timeout)
        result = _result(failure, _PROBE_RESULTS)
        if failure and failure.kind is Kind.OURS:
            if endpoint.health.state is State.DOWN:
                endpoint.problem = endpoint.problem or f"it could not be probed: {failure.summary}"
        elif self._is_first_round and result in (Result.PASSED, Result.BUSY) and endpoint.model:
            self._is_first_round = False
            await self._start_up()
        else:
            self._is_first_round = False
            probes.judge_probe(endpoint, result, self._explain("probe", failure), started, self.clock.now())
        self._report_change()
        self.probed.set()
        self.tick(self.clock.now())

    async def _start_up(self) -> None:
        """The first probe has passed."""
        self.endpoint.problem = None
        if self.endpoint.sample:  # it comes up only once its vectors are seen to agree
            self.endpoint.health.probe_passed(self.clock.now())
            self.tick(self.clock.now())
            if self._canary:
                await asyncio.wait([self._canary])
            return
        failure = await self._send_canary(may_repeat=True) if probes.wants_first_canary(self.endpoint) else None
        result = Result.PASSED if failure and failure.kind is Kind.OURS else _result(failure, _CANARY_RESULTS)
        probes.judge_first_canary(self.endpoint, result, self._explain("canary", failure), self.clock.now())
        await self._read_load()

    async def _check(self, engine_seconds: float | None, caller: Caller) -> None:
        engine = ENGINES[(await self._describe(caller)).engine]
        if engine_seconds and self._has_engine_check:
            self._has_engine_check = await engine.check_engine(caller, engine_seconds)
            if self._has_engine_check:
                return
        await engine.check(caller)

    async def _describe(self, caller: Caller) -> Description:
        description = self._description
        if description is None or description.is_guess or self.clock.now() - self._described_at >= _DESCRIBE_SECONDS:
            description = await describe(caller, description)
            if caller.server is self.server:
                self._description = self.endpoint.description = description
                self._described_at = self.clock.now()
        return description

    async def _read_load(self) -> None:
        endpoint = self.endpoint

        async def read(caller: Caller) -> None:
            endpoint.capacity.probe_started()
            engine = ENGINES[endpoint.description.engine if endpoint.description else "openai"]
            endpoint.report(await engine.load(caller), self.clock.now())

        # A server that is down may still be finishing its requests, and its counters are the evidence of that.
        readers = (one for one in self.neighbours if one.endpoint.health.reachable or one.endpoint.in_flight)
        if self is next((prober for prober in readers if not prober.endpoint.is_balanced), None):
            await self._call(read, self.pools.probes, endpoint.timings.probe_timeout_seconds)

    async def _run_canary(self, only_for_rejection: bool = False) -> None:
        """`only_for_rejection` ignores a timeout, so that an invalid request cannot take a slow server down."""
        endpoint, started = self.endpoint, self.clock.now()
        ignored = (Kind.OURS, Kind.TIMEOUT) if only_for_rejection else (Kind.OURS,)
        if not only_for_rejection:
            endpoint.suspect = False
        endpoint.capacity.canary_started()
        try:
            failure = await self._send_canary(may_repeat=endpoint.health.state is not State.DOWN)
            if not (failure and failure.kind in ignored):
                self._judge_canary(failure, started)
        finally:
            endpoint.capacity.canary_ended()
            self._canary, self._canary_due = None, started + probes.canary_gap(endpoint, self._canary_failures)

    async def _send_canary(self, may_repeat: bool) -> Failure | None:
        """Behind a balancer a failure is tried again, since the next connection may reach another server."""
        timeout = probes.canary_timeout(self.endpoint, self._canary_timeouts)
        failure = await self._call(self._generate, self.pools.fresh, timeout)
        if failure and may_repeat and self.endpoint.is_balanced:
            failure = await self._call(self._generate, self.pools.fresh, timeout)
        return failure

    async def _generate(self, caller: Caller) -> None:
        description = self._description or await self._describe(caller)
        vectors = await send_canary(caller, description, self.endpoint.task)
        if self.endpoint.sample and caller.server is self.server:
            self.endpoint.sample.vectors = vectors
        self._described_at = -math.inf  # it may have loaded the model, and so know its context

    def _judge_canary(self, failure: Failure | None, started: float) -> None:
        result, problem = _result(failure, _CANARY_RESULTS), self._explain("canary", failure)
        self._canary_timeouts = self._canary_timeouts + 1 if result is Result.LOST else 0
        self._was_canary_rejected = failure is not None and failure.kind in (Kind.REJECTED, Kind.MISCONFIGURED)
        if probes.judge_canary(self.endpoint, result, problem, started, self.clock.now()):
            self.fall(problem)
            self._context.on_hang(self.endpoint.url)
        has_failed = result is Result.FAILED or (self.endpoint.sample and self.endpoint.sample.objection)
        self._canary_failures = self._canary_failures + 1 if has_failed else 0
        self._report_change()

    async def _call(
        self, call: Callable[[Caller], Awaitable[Any]], pool: Connections, seconds: float
    ) -> Failure | None:
        try:
            async with self.clock.timeout(seconds):
                await call(Caller(self.server, pool))
        except TimeoutError:
            return Failure(Kind.TIMEOUT, f"no answer in {seconds:g} s")
        except Failure as failure:
            return failure
        except Exception as error:  # whatever a server sends, its prober must go on
            log.exception("A probe could not be read")
            return Failure(Kind.FAILED, f"the reply could not be read ({type(error).__name__})")
        return None

    def _explain(self, call: str, failure: Failure | None) -> str:
        """The problem as status shows it. It may quote the server, since a probe holds no client's prompt."""
        if failure is None:
            return ""
        scrub = self._context.scrub
        quote = " ".join(scrub(failure.error.message).split())[:_LONGEST_QUOTE] if failure.error else ""
        return f"{call} failed: {scrub(failure.summary)}" + (f" ({quote})" if quote else "")

    def _report_change(self) -> None:
        health = self.endpoint.health
        if health.state is State.DOWN and not health.reachable:
            self._description, self._has_engine_check = None, True
        if self._reported != (current := (health.state, self.endpoint.problem)):
            self._reported = current
            self._context.on_change()


def _result(failure: Failure | None, results: dict[Kind, Result]) -> Result:
    return results.get(failure.kind, Result.FAILED) if failure else Result.PASSED
