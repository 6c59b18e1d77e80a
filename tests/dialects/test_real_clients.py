"""Unmodified SDKs and agents, through the router to real vLLM. Codex runs only if LADDER_TEST_CODEX names it."""

import asyncio
import contextlib
import json
import os
import re
import subprocess
from functools import partial

import agents
import aiohttp
import anthropic
import openai
import pytest

from fallback_ladder.router.dialects.responses import Responses
from support.backend import TEXT
from support.dialects import MESSAGES, RESPONSES
from support.router import until
from support.tools import ROOT
from support.vllm import MODEL, say, template
from support.vllm import turn as unpaced_turn

turn = partial(unpaced_turn, pace_ms=10)  # vLLM joins the tokens that come faster than it can send them
END_OF_CALLS = '"finish_reason":"tool_calls"'
CODEX = os.environ.get("LADDER_TEST_CODEX")
PATIENT = {"probe_interval_seconds": 1, "probe_timeout_seconds": 30}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CALLS = [("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})]
TURNS = {
    "text": (turn("It is 4.", "Two and two."), 200),
    "calls": (turn("Let me look.", "Two cities.", CALLS), 200),
    "cut": (turn("One two three four five six seven eight nine ten.", "Count."), 9),
}


@pytest.fixture
async def ladder(serve, relay, vllm):
    """A router over two rungs, and the relay in front of the first."""
    first = await relay(vllm)
    router = await serve({"first": first, "second": await relay(vllm)}, PATIENT)
    for rung in ("first", "second"):
        await router.until_rung(rung, state="up", seconds=120)
    return router, first


async def by_openai(url, model, prompt, limit):
    tools = [{"type": "function", "name": "weather", "parameters": CITY, "strict": False}]
    async with (
        openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none") as sdk,
        sdk.responses.stream(model=model, input=prompt, tools=tools, max_output_tokens=limit) as stream,
    ):
        final = [event async for event in stream][-1].response
    said = [
        (item.name, json.loads(item.arguments)) if item.type == "function_call" else (item.type, item.content[0].text)
        for item in final.output
    ]
    return said, final.status, final.usage.output_tokens


async def by_anthropic(url, model, prompt, limit):
    asked = {"messages": [{"role": "user", "content": prompt}], "tools": [{"name": "weather", "input_schema": CITY}]}
    async with (
        anthropic.AsyncAnthropic(base_url=url, api_key="none") as sdk,
        sdk.messages.stream(model=model, max_tokens=limit, **asked) as stream,
    ):
        final = await stream.get_final_message()
    said = [
        (block.name, block.input) if block.type == "tool_use" else (block.type, getattr(block, block.type))
        for block in final.content
    ]
    return said, final.stop_reason, final.usage.output_tokens


@pytest.mark.parametrize("ask", [by_openai, by_anthropic])
async def test_each_sdks_stream_helper_ends_with_what_vllm_itself_gives(ladder, vllm, ask):
    for prompt, limit in TURNS.values():
        direct = await ask(vllm, MODEL, prompt, limit)
        assert len(direct[0]) >= 2
        assert await ask(ladder[0].url, "chat", prompt, limit) == direct


@pytest.mark.parametrize("hold", ["calls", "none", "all"])
async def test_events_have_the_sdks_types_and_a_cut_call_is_mended_unless_it_was_released(ladder, api, hold):
    router, first = ladder
    expected = [("reasoning", "Two cities."), ("text", "Let me look."), *(("call", *call) for call in CALLS)]
    asked = {"prompt": TURNS["calls"][0], "tools": ["weather"], "headers": {"x-ladder-hold": hold}}
    for stream in (False, True):
        answer = await api.ask(router, stream=stream, **asked)
        assert (answer.blocks, answer.stop) == (expected, api.called)
    first.cut_before(END_OF_CALLS)
    answer = await api.ask(router, stream=True, **asked)
    if hold == "none":  # the client has half a call
        assert answer.error
    else:
        assert (answer.blocks, answer.stop, answer.body["ladder"]["rung"]) == (expected, api.called, "second")


@pytest.mark.parametrize("name", ["qwen3", "deepseekv3_v3"], ids=["closes_its_thinking", "leaves_thinking_open"])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_prefill_is_continued_as_text_whatever_the_reasoning_parser_calls_it(ladder, name, stream):
    turns = [{"role": "user", "content": say("One two three four.")}, {"role": "assistant", "content": "One two"}]
    answer = await MESSAGES.ask(ladder[0], messages=turns, stream=stream, chat_template=template(name))
    assert (answer.blocks, answer.stop) == ([("text", " three four.")], "end_turn")


async def test_a_stop_sequence_and_a_token_count_agree_with_vllm(ladder):
    asked = MESSAGES.body(turn("One two END three"), tools=["weather"], system="Be brief.")
    async with anthropic.AsyncAnthropic(base_url=ladder[0].url, api_key="none") as sdk:
        answer = await sdk.messages.create(**asked, stop_sequences=["END"])
        del asked["max_tokens"]
        counted = await sdk.messages.count_tokens(**asked)
    assert (answer.content[-1].text, answer.stop_reason, answer.stop_sequence) == ("One two ", "stop_sequence", "END")
    assert counted.input_tokens == answer.usage.input_tokens + answer.usage.cache_read_input_tokens
    assert counted.ladder == {"rung": "first", "estimated": False}


@pytest.mark.parametrize("name", ["qwen3_5_think", "gptoss", "llama3_1", "mistral_medium_3_5", "gemma4"])
async def test_strict_chat_templates_take_an_agents_history(vllm, name):
    history = [
        *({"role": role, "content": "a"} for role in ("developer", "user", "user")),
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "function_call", "call_id": "abcdefgh1", "name": "weather", "arguments": '{"city": "Oslo"}'},
        {"type": "function_call_output", "call_id": "abcdefgh1", "output": "Snow"},
        *({"role": role, "content": "a"} for role in ("assistant", "developer", "user")),
    ]
    asked = RESPONSES.body(history, tools=["weather"], instructions="a", model=MODEL, chat_template=template(name))
    async with aiohttp.request("POST", f"{vllm}/tokenize", json=Responses().read(asked)) as response:
        assert response.status == 200, await response.text()


async def writers(router, answers):
    """The rungs that wrote each answer, by the log."""

    def found():
        lines = [line for line in router.lines("request") if line["status"] == 200]
        return len(lines) >= answers and [[*line.get("resumed_from", ()), line["rung"]] for line in lines]

    return await until(found)


class Trip:
    """Three turns. Each tool result scripts the next, and the server dies inside the second turn's call."""

    FAR = "Llanfairpwllgwyngyll, on the island of Anglesey in the north of Wales"
    PROMPT = turn("First Oslo.", "Two cities.", CALLS[:1])

    def __init__(self, router, first):
        self.router, self.first, self.asked = router, first, []

    def weather(self, city):
        self.asked.append(city)
        if city != "Oslo":
            return turn("Snow, then rain.")
        self.first.cut_before(END_OF_CALLS, then="refuse")
        return turn("Now Wales.", calls=[("weather", {"city": self.FAR})])

    async def check(self, final_text):
        assert (self.asked, final_text) == (["Oslo", self.FAR], "Snow, then rain.")
        assert await writers(self.router, 3) == [["first"], ["first", "second"], ["second"]]


async def test_an_openai_agent_finishes_though_its_server_dies_inside_a_call(ladder):
    trip = Trip(*ladder)

    @agents.function_tool
    async def weather(city: str) -> str:
        return trip.weather(city)

    agents.set_tracing_disabled(True)
    model = agents.OpenAIResponsesModel("chat", trip.router.openai)
    run = agents.Runner.run_streamed(agents.Agent("Guide", tools=[weather], model=model), trip.PROMPT)
    async for _ in run.stream_events():
        pass
    await trip.check(run.final_output)


async def test_anthropics_tool_loop_finishes_though_its_server_dies_inside_a_call(ladder):
    trip = Trip(*ladder)

    @anthropic.beta_async_tool
    async def weather(city: str) -> str:
        """The weather in a city."""
        return trip.weather(city)

    asked = {"model": "chat", "max_tokens": 200, "messages": [{"role": "user", "content": trip.PROMPT}]}
    async with anthropic.AsyncAnthropic(base_url=trip.router.url, api_key="none", max_retries=0) as sdk:
        final = await sdk.beta.messages.tool_runner(**asked, tools=[weather], stream=True).until_done()
    await trip.check(final.content[-1].text)


async def test_the_manuals_example(serve, a, capsys):
    def run(example):
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            asyncio.set_event_loop(loop)
            exec(example, names := {})
            loop.run_until_complete(names["client"].close())
            names["claude"].close()

    router = await serve({"a": a})
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/apis.md").read_text(), re.DOTALL)
    await asyncio.to_thread(run, example.replace("http://127.0.0.1:8000", router.url))
    assert capsys.readouterr().out == f"{TEXT} a\n{TEXT}\n"


# The manual's settings, then what keeps Codex on loopback, and its prompt within the small model's context.
QUIET_CODEX = """
check_for_update_on_startup = false
model_instructions_file = "instructions.md"
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features = {plugins = false, apps = false, multi_agent = false, goals = false}
"""


@pytest.mark.skipif(not CODEX, reason="set LADDER_TEST_CODEX to the path of a codex program")
async def test_codex_finishes_though_its_server_dies_inside_a_call(ladder, tmp_path):
    router, first = ladder
    (settings,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/apis.md").read_text(), re.DOTALL)
    (home := tmp_path / "codex").mkdir()
    (home / "config.toml").write_text(QUIET_CODEX + settings.replace("http://127.0.0.1:8000", router.url))
    (home / "instructions.md").write_text("You read files.")
    (tmp_path / "next-turn.txt").write_text(turn("The file is read."))
    left_loopback = []
    async with await asyncio.start_server(lambda _, peer: left_loopback.append(peer.close()), "127.0.0.1") as trap:
        proxy = f"http://127.0.0.1:{trap.sockets[0].getsockname()[1]}"
        env = {"PATH": os.environ["PATH"], "HOME": str(home), "CODEX_HOME": str(home), "LADDER_API_KEY": "none"}
        env |= {"HTTPS_PROXY": proxy, "HTTP_PROXY": proxy, "NO_PROXY": "127.0.0.1"}
        first.cut_before(END_OF_CALLS, then="refuse")
        prompt = turn("I will read it.", "Use cat.", [("exec_command", {"cmd": "cat ./next-turn.txt", "login": False})])
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [CODEX, "exec", "--skip-git-repo-check", prompt]
        done = await asyncio.to_thread(subprocess.run, command, cwd=tmp_path, env=env, timeout=200, **pipes)
    assert (done.returncode, done.stdout, left_loopback) == (0, b"The file is read.\n", []), done.stderr.decode()
    assert await writers(router, 2) == [["first", "second"], ["second"]]
