"""The simulator's reasoning, tool calls and JSON, through the `openai` client."""

import json

import openai
import pytest

from fallback_ladder.loadtests.sim.answer import CALL_TOKENS, Answer
from fallback_ladder.loadtests.sim.profiles import H100
from fallback_ladder.loadtests.sim.server import SimServer

TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in "ab"]
TURN = [{"role": "user", "content": "Answer in 6 tokens, think for 4 tokens and make 3 calls."}]
PREFILL = {"continue_final_message": True, "add_generation_prompt": False}


@pytest.fixture
async def chat():
    async with (
        SimServer(H100.at_speed(100), model="m") as sim,
        openai.AsyncOpenAI(base_url=f"{sim.url}/v1", api_key="none", max_retries=0) as client,
    ):
        yield client.chat.completions


def parts(choice):
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
    return getattr(choice.message, "reasoning", None), choice.message.content, calls, choice.finish_reason


async def test_a_turn_is_the_same_whole_and_streamed(chat):
    whole = await chat.create(model="m", messages=TURN, tools=TOOLS)
    async with chat.stream(model="m", messages=TURN, extra_body={"tools": TOOLS}) as stream:
        streamed = await stream.get_final_completion()
    reasoning, content, calls, finish = parts(whole.choices[0])
    assert parts(streamed.choices[0]) == (reasoning, content, calls, "tool_calls") and finish == "tool_calls"
    assert [name for name, _ in calls] == ["a", "b", "a"]
    said = [reasoning, content, *(json.loads(arguments)["text"] for _, arguments in calls)]
    assert [len(each.split()) for each in said] == [4, 6, *[CALL_TOKENS] * 3] and len(set(said)) == 5
    assert whole.usage.completion_tokens == 10 + 3 * CALL_TOKENS
    assert len({call.id for each in (whole, streamed) for call in each.choices[0].message.tool_calls}) == 6


@pytest.mark.parametrize("delivered", [1, 3, 6])
async def test_a_prefill_is_continued_without_reasoning_and_ends_in_the_same_calls(chat, delivered):
    _, content, calls, _ = parts((await chat.create(model="m", messages=TURN, tools=TOOLS)).choices[0])
    head = " ".join(content.split()[:delivered])
    messages = [*TURN, {"role": "assistant", "content": head}]
    rest = await chat.create(model="m", messages=messages, tools=TOOLS, extra_body=PREFILL)
    assert parts(rest.choices[0]) == (None, content.removeprefix(head) or None, calls, "tool_calls")


@pytest.mark.parametrize(
    ("options", "names", "finish"),
    [
        ({}, [], "stop"),
        ({"tools": TOOLS, "tool_choice": "none"}, [], "stop"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "b"}}}, ["b"], "tool_calls"),
        (
            {"tools": TOOLS, "tool_choice": "required", "messages": [{"role": "user", "content": "Hi"}]},
            ["a"],
            "tool_calls",
        ),
        ({"tools": TOOLS, "max_tokens": 12}, ["a"], "length"),
    ],
)
async def test_the_request_decides_which_calls_are_made(chat, options, names, finish):
    _, _, calls, finished = parts((await chat.create(**{"model": "m", "messages": TURN} | options)).choices[0])
    assert ([name for name, _ in calls], finished) == (names, finish)


@pytest.mark.parametrize("options", [{"tools": [{}]}, {"tools": "a"}, {"tool_choice": "required"}, {"tool_choice": 3}])
async def test_bad_tools_are_refused(chat, options):
    with pytest.raises(openai.BadRequestError, match=next(iter(options))):
        await chat.create(model="m", messages=TURN, extra_body=options)


async def test_a_json_answer_holds_the_same_text(chat):
    plain = await chat.create(model="m", messages=TURN)
    answer = await chat.create(model="m", messages=TURN, response_format={"type": "json_object"})
    assert json.loads(answer.choices[0].message.content) == {"text": plain.choices[0].message.content}


def test_an_answer_is_the_same_wherever_it_is_split():
    answer = Answer(7, 1, 2, ("a", "b"), is_json=True)
    whole = "".join(piece.text for piece in answer.pieces(0, answer.tokens))
    for at in range(1, answer.tokens):
        pieces = [*answer.pieces(0, at), *answer.pieces(at, answer.tokens)]
        assert "".join(piece.text for piece in pieces) == whole
        assert sum(piece.is_first for piece in pieces) == 4
