"""Real llama.cpp servers, started apart from the router, as its rungs."""

import pytest

from fallback_ladder.models import ModelSpec, prepare
from support.llama import LlamaServer
from support.served import SMALL_MODEL
from support.tools import program

STORY = [{"role": "user", "content": "Tell me a long story about a lighthouse keeper."}]
PROBES = {"probe_interval_seconds": 0.25, "max_queue_seconds": 60}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    program("llama-server")
    folder, model = tmp_path_factory.mktemp("llama"), prepare(ModelSpec(SMALL_MODEL))
    pair = [LlamaServer(model, folder / f"{name}.log").start() for name in ("upper", "lower")]
    yield pair
    for server in pair:
        server.daemon.stop()


async def test_its_stated_slots_and_context_are_honoured(serve, servers, b):
    router = await serve({"upper": servers[0], "b": b}, PROBES)
    endpoint = (await router.rungs())["upper"]["endpoints"][0]
    assert [endpoint[field] for field in ("engine", "model", "limit", "context_tokens")] == ["llamacpp", "smol", 1, 512]
    assert (await router.ask("7 " * 600)).reason == "upper=too_long"
    holder = await router.begin(messages=STORY, max_tokens=400, extra_body={"ignore_eos": True})
    assert (await router.ask()).reason == "upper=full"
    holder.cancel()


async def test_kill_9_in_mid_answer_gives_one_coherent_completion_and_the_rung_returns(serve, servers):
    upper, lower = servers
    router = await serve({"upper": upper, "lower": lower}, PROBES)
    await router.until_rung("upper", full=False)
    request, before = {"model": "chat", "messages": STORY, "max_tokens": 48, "temperature": 0}, []
    async with router.openai.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        async for event in stream:
            if event.type == "content.delta" and len(before) < 12:
                before.append(event.delta)
                if len(before) == 12:
                    upper.daemon.stop()
            elif event.type == "chunk" and event.chunk.choices and event.chunk.choices[0].finish_reason:
                label = event.chunk.ladder
        completion = stream.current_completion_snapshot
    message = completion.choices[0].message
    assert (label["rung"], label["resumed_from"], message.role) == ("lower", "upper", "assistant")
    assert completion.usage.completion_tokens == 48
    unbroken = await router.ask(messages=STORY, max_tokens=48, temperature=0)
    assert unbroken.rung == "lower"
    # Well past the seam. Later words may differ, since reading text rounds otherwise than writing it.
    assert message.content.split()[:20] == unbroken.text.split()[:20]

    upper.start()
    await router.until_rung("upper", state="up")
    assert (await router.ask(max_tokens=2)).rung == "upper"
