"""The engine behind vLLM's HTTP API, in real time."""

import asyncio
import contextlib
import hmac
import math
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Self

from aiohttp import web

from fallback_ladder.loadtests.sim import faults, replies
from fallback_ladder.loadtests.sim.engine import Engine, Job, Phase
from fallback_ladder.loadtests.sim.faults import Condition, Fault, FaultKind, State, Step
from fallback_ladder.loadtests.sim.listener import Listener
from fallback_ladder.loadtests.sim.profiles import DEFAULT_MODEL, PROFILES, Profile
from fallback_ladder.loadtests.sim.protocol import (
    ApiError,
    Generation,
    read_probe_timeout,
    read_request,
    read_token_ids,
)
from fallback_ladder.rungs import codec

_HEADERS = {"x-simulated": "true"}
_COMPLETIONS = {"/v1/chat/completions": True, "/v1/completions": False}
# A stream looks again this soon, in case the engine has sped up or resumed meanwhile.
_LONGEST_WAIT_SECONDS = 0.25
# Event loops round timers to the millisecond; one that fired early would spin.
_TIMER_SLACK_SECONDS = 0.001


class SimServer:
    """One simulated server. Use it from one event loop, with `start` and `stop` or `async with`."""

    def __init__(
        self,
        profile: Profile | str = "h100",
        *,
        model: str = DEFAULT_MODEL,
        host: str = "127.0.0.1",
        port: int = 0,
        api_key: str | None = None,
        chunk_seconds: float = 0.0,
    ) -> None:
        """`chunk_seconds` is the least time between two writes to a stream; raising it saves CPU."""
        self.profile = PROFILES[profile] if isinstance(profile, str) else profile
        self.model = model
        self.engine: Engine[asyncio.Event] = Engine(self.profile, time.monotonic())
        self.condition = faults.HEALTHY
        self.requests_total = 0
        """Completion requests accepted."""
        self.on_whole_answer: Callable[[str, float], object] = lambda answer_id, first_token_at: None
        """Hears what the client of a whole answer cannot see: when its first token was made."""
        self._api_key = api_key
        self._chunk_seconds = chunk_seconds
        self._listener = Listener(self._handle, host, port)
        self._timer: asyncio.TimerHandle | None = None
        self._script: asyncio.Task[None] | None = None
        self._changing = asyncio.Lock()

    @property
    def url(self) -> str:
        """Without `/v1`. Known after `start`, and kept through every fault."""
        return self._listener.url

    async def start(self) -> None:
        await self._listener.open()

    async def stop(self) -> None:
        async with self._changing:
            self._drop_script()
            await self._listener.close()
            self.engine.clear(time.monotonic())
            self._sync()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def apply(self, fault: Fault | FaultKind, **options: float) -> None:
        """Start a fault, as in `apply("slow", factor=3)`. It replaces what is left of the one before."""
        if isinstance(fault, str):
            fault = Fault.model_validate({"fault": fault, **options})
        self._drop_script()
        steps = faults.steps(fault, self.condition)
        started = time.monotonic()
        await self.set_condition(next(steps).condition)
        self._drop_script()
        self._script = asyncio.create_task(self._follow(steps, started))

    async def set_condition(self, condition: Condition) -> None:
        async with self._changing:
            before, self.condition = self.condition, condition
            faults.set_condition(condition, self.engine, time.monotonic(), before)
            self._sync()
            if faults.ends_process(before, condition):
                self._listener.kill()
            if condition.is_listening:
                await self._listener.open()
            else:
                self._listener.stop_listening()

    async def _follow(self, steps: Iterator[Step], started: float) -> None:
        for step in steps:
            await asyncio.sleep(started + step.after - time.monotonic())
            await asyncio.shield(self.set_condition(step.condition))

    def _drop_script(self) -> None:
        if self._script is not None:
            self._script.cancel()
            self._script = None

    def _sync(self) -> None:
        """Bring the engine up to now, wake the requests that it moved, and set the timer for its next event."""
        now = time.monotonic()
        for event in self.engine.advance(now):
            event.job.tag.set()
        if self._timer is not None:
            self._timer.cancel()
        wait = self.engine.next_event_at() - now + _TIMER_SLACK_SECONDS
        self._timer = None if math.isinf(wait) else asyncio.get_running_loop().call_later(wait, self._sync)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        path = request.path
        if path.startswith("/v1/") and not self._is_authorized(request):
            return _json(codec.dumps({"error": "Unauthorized"}), 401)
        if request.method == "POST" and path.endswith("/render") and path.removesuffix("/render") in _COMPLETIONS:
            return await self._render(request, chat=_COMPLETIONS[path.removesuffix("/render")])
        if path not in (*_COMPLETIONS, "/health", "/health_generate", "/metrics", "/version", "/v1/models"):
            return _json(codec.dumps({"detail": "Not Found"}), 404)
        if request.method != ("POST" if path in _COMPLETIONS else "GET"):
            return _json(codec.dumps({"detail": "Method Not Allowed"}), 405)
        if path == "/health":
            return web.Response(headers=_HEADERS)
        if path == "/version":
            return _json(replies.VERSION)
        if path == "/metrics":
            self._sync()
            return web.Response(text=replies.metrics(self.engine, self.model), headers=_HEADERS)
        if path == "/v1/models":
            return _json(replies.model_list(self.model, self.profile.context_tokens, int(time.time())))
        try:
            if path == "/health_generate":
                return await self._health_generate(read_probe_timeout(request.query.get("timeout_s")))
            return await self._complete(request, chat=_COMPLETIONS[path])
        except ApiError as error:
            return _json(codec.dumps(error.body), error.status)

    async def _render(self, request: web.BaseRequest, *, chat: bool) -> web.Response:
        """A prompt's tokens, which a router may ask for in order to match prefixes."""
        try:
            rendered = {"model": self.model, "token_ids": read_token_ids(await request.read(), chat=chat)}
        except ApiError as error:
            return _json(codec.dumps(error.body), error.status)
        return _json(codec.dumps(rendered if chat else [rendered]))

    async def _health_generate(self, seconds: float) -> web.Response:
        if self.condition.state is State.DRAINING:
            return _json(replies.PROBE_FAILED, 503)
        deadline = time.monotonic() + seconds
        while self.condition.is_frozen:
            if (left := deadline - time.monotonic()) <= 0:
                return _json(replies.probe_timeout(seconds), 503)
            await asyncio.sleep(min(left, _LONGEST_WAIT_SECONDS))
        return web.Response(headers=_HEADERS)

    def _is_authorized(self, request: web.BaseRequest) -> bool:
        given = request.headers.get("authorization", "").encode(errors="replace")
        return not self._api_key or hmac.compare_digest(given, f"Bearer {self._api_key}".encode())

    async def _complete(self, request: web.BaseRequest, *, chat: bool) -> web.StreamResponse:
        raw = await request.read()
        if self.condition.state in (State.DRAINING, State.GONE):
            raise ApiError("The simulated server is shutting down.", status=500)
        generation = read_request(raw, chat=chat, model=self.model, context_tokens=self.profile.context_tokens)
        reply = replies.Reply(
            generation, request_id=f"sim{uuid.uuid4().hex}", model=self.model, created=int(time.time())
        )
        self.requests_total += 1
        sizes = generation.prompt_tokens, generation.output_tokens
        job = self.engine.submit(time.monotonic(), *sizes, asyncio.Event(), generation.parts)
        self._sync()
        try:
            if generation.stream:
                return await self._stream(request, generation, reply, job)
            while not self.engine.generated(job):
                await self._wait(job)
            first_token_at = time.monotonic()
            while self.engine.generated(job) < job.output_tokens:
                await self._wait(job)
            self.on_whole_answer(reply.id, first_token_at)
            return _json(reply.whole(job.cached_tokens))
        finally:
            self.engine.cancel(time.monotonic(), job)
            self._sync()

    async def _stream(
        self, request: web.BaseRequest, generation: Generation, reply: replies.Reply, job: Job[asyncio.Event]
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers={**_HEADERS, "content-type": "text/event-stream; charset=utf-8"})
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            sent = 0
            while sent < job.output_tokens:
                ready = self.engine.generated(job)
                if ready == sent:
                    await self._wait(job, self.engine.seconds_to_next_token(job) if sent else None)
                    continue
                data = (b"" if sent else reply.opening()) + reply.tokens(sent, min(ready, generation.output_tokens))
                sent = ready
                await response.write(data + (reply.closing(job.cached_tokens) if sent == job.output_tokens else b""))
            await response.write_eof()
        return response

    async def _wait(self, job: Job[asyncio.Event], seconds: float | None = None) -> None:
        """Wait for the job's next event, or for about `seconds`."""
        timer = None
        if seconds is not None and job.phase is not Phase.ENDED:
            wait = max(self._chunk_seconds, min(seconds + _TIMER_SLACK_SECONDS, _LONGEST_WAIT_SECONDS))
            timer = asyncio.get_running_loop().call_later(wait, job.tag.set)
        try:
            job.tag.clear()
            await job.tag.wait()
        finally:
            if timer is not None:
                timer.cancel()
        for event in self.engine.advance(time.monotonic()):
            event.job.tag.set()


def _json(body: bytes, status: int = 200) -> web.Response:
    return web.Response(body=body, status=status, content_type="application/json", headers=_HEADERS)
