"""One request as its client sees it. The client knows the right text, so it can tell a wrong answer."""

import asyncio
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from fallback_ladder.loadtests.drill.host import Host
from fallback_ladder.loadtests.drill.servers import SimServers
from fallback_ladder.loadtests.plan.fleet import Fleet
from fallback_ladder.loadtests.plan.traffic import Request
from fallback_ladder.loadtests.results.outcome import Ending, Outcome, lead_of
from fallback_ladder.loadtests.results.room import had_room
from fallback_ladder.loadtests.sim import text
from fallback_ladder.rungs.codec import dig, dumps, loads

_LONGEST_PROBLEM = 160
_JSON = {"content-type": "application/json"}


@dataclass
class Received:
    """A response, so far."""

    headers: Mapping[str, str] = field(default_factory=dict)
    pieces: list[str] = field(default_factory=list)
    first_at: float | None = None
    finish: str | None = None
    last: Any = None
    """The body or chunk that held the finish."""
    error: str | None = None

    def take(self, body: Any) -> None:
        if error := dig(body, "error"):
            # Without its measurements, so that errors of one kind are counted together.
            self.error = re.sub(r"\b\d+\.\d\d+", "N", str(dig(error, "message") or error))[:_LONGEST_PROBLEM]
        for choice in dig(body, "choices") or ():
            if piece := dig(choice, "delta", "content") or dig(choice, "message", "content"):
                self.first_at = self.first_at or time.monotonic()
                self.pieces.append(str(piece))
            if finish := dig(choice, "finish_reason"):
                self.finish, self.last = finish, body


def prompt_for(number: int, request: Request) -> str:
    """Requests that ask the same one of a fixed set of prompts get the same words, so the cache can answer."""
    name = f"Request {number}" if request.prompt is None else f"Prompt {request.prompt}"
    opening = f"{name} in {request.answer_tokens} tokens:"
    return opening + " and" * (request.prompt_tokens - text.count_tokens(text.chat_prompt([("user", opening)])))


def verdict_on(received: Received, expected: str, may_be_cut: bool) -> tuple[Ending, str]:
    said = "".join(received.pieces)
    if not expected.startswith(said):
        return Ending.CORRUPT, "corrupt: text was lost, repeated or changed"
    if received.error:
        return (
            (Ending.BROKEN, f"broken stream: {received.error}")
            if said
            else (Ending.REFUSED, f"refused: {received.error}")
        )
    if received.finish and (said == expected or (may_be_cut and said and received.finish == "length")):
        return Ending.ANSWERED, ""
    return Ending.CORRUPT, "corrupt: it ended early, with no error"


class Clients:
    def __init__(self, session: aiohttp.ClientSession, servers: SimServers, host: Host) -> None:
        self._session, self._servers, self._host, self._fleet = session, servers, host, servers.fleet
        policy = self._fleet.ladder.policy
        attempt = max(each.rung.timings(policy).request_timeout_seconds for each in self._fleet.stand_ins)
        self._timeout = attempt + policy.max_wait_seconds + policy.resume_wait_seconds
        self._lead: str | None = self._fleet.top.name

    async def ask(self, outcome: Outcome, due: float) -> None:
        """Fills in `outcome`, even if cancelled. Times count from `due`, so a late start hides no delay."""
        received, prompt = Received(), prompt_for(outcome.number, outcome.request)
        try:
            async with asyncio.timeout(self._timeout):
                await self._call(outcome.request, prompt, received)
        except TimeoutError:
            received.error = f"no complete answer in {self._timeout:g} s"
        except aiohttp.ClientError as error:
            received.error = received.error or f"the connection to the router failed ({type(error).__name__})"
        except ValueError:
            received.error = "the response is not JSON"
        except asyncio.CancelledError:
            received.error = "the drill stopped first"
            raise
        finally:
            self._judge(outcome, received, prompt, due)

    async def _call(self, request: Request, prompt: str, received: Received) -> None:
        messages = [{"role": "user", "content": prompt}]
        body = {"model": self._fleet.name, "messages": messages, "max_tokens": request.answer_tokens}
        if request.stream:  # with running counts, a stand-in may put several tokens in one event
            body |= {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
        async with self._session.post("/v1/chat/completions", data=dumps(body), headers=_JSON) as response:
            received.headers = response.headers
            if response.status != 200:
                received.error = f"HTTP {response.status}"
            if response.content_type == "text/event-stream":
                await _read_events(response.content, received)
            elif response.content_type == "application/json":
                received.take(loads(await response.read()))

    def _judge(self, outcome: Outcome, received: Received, prompt: str, due: float) -> None:
        fleet, request, label = self._fleet, outcome.request, self._host.label(received.headers, received.last)
        if label.reasons is not None:
            self._lead = lead_of(self._servers.by_rung, label.reasons)
        outcome.lead, outcome.rung, outcome.resumed = self._lead, label.last_rung, label.resumed
        outcome.seconds = time.monotonic() - due
        first_at = self._servers.first_tokens.pop(str(dig(received.last, "id")), received.first_at)
        outcome.first_token = first_at and first_at - due
        if fleet.static and label.last_rung == fleet.static.name:
            outcome.ending, outcome.problem = Ending.REFUSED, "refused: the static answer"
        else:
            expected = text.chat_answer(prompt, request.answer_tokens)
            outcome.ending, outcome.problem = verdict_on(
                received, expected, _may_be_cut(fleet, label.last_rung, request)
            )
        if outcome.ending is not Ending.ANSWERED:
            began = outcome.ending is Ending.BROKEN and label.first_rung in self._servers.by_rung
            begun_on = fleet[label.first_rung] if began and label.first_rung else None
            outcome.had_room = had_room(self._servers.states(), request, fleet.ladder.policy, begun_on)


async def _read_events(content: aiohttp.StreamReader, received: Received) -> None:
    rest = b""
    async for block in content.iter_any():
        *lines, rest = (rest + block).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                received.take(loads(data))


def _may_be_cut(fleet: Fleet, rung: str | None, request: Request) -> bool:
    """Whether the ladder file itself can explain an answer that stops short with `length`."""
    writers = [each for each in fleet.stand_ins if each.name == rung] or fleet.stand_ins  # any may fill the cache
    return any(each.may_cut(request.prompt_tokens + request.answer_tokens) for each in writers)
