"""/v1/embeddings and /v1/rerank, as clients use them."""

import asyncio
import base64
import struct

import openai
import pytest

from support.router import until

from .embedders import post, who_answers


async def test_the_openai_client_gets_vectors_and_is_told_of_a_fall(ladder, embedder):
    best, floor = await embedder(), await embedder(model="small")
    router = await ladder({"best": best, "floor": floor}, keys=[{"name": "web", "key": "secret-key"}], key="secret-key")
    for rung, server in (("best", best), ("floor", floor)):
        response = await router.openai.embeddings.with_raw_response.create(model="vectors", input=["a", "b"], user="u")
        answer = response.parse()
        assert [item.embedding for item in answer.data] == [pytest.approx(best.vector(text)) for text in "ab"]
        assert response.headers["x-ladder-rung"] == answer.ladder["rung"] == rung
        assert server.calls == [{"model": server.model, "input": ["a", "b"], "user": "u", "encoding_format": "base64"}]
        await server.kill()
    assert (await post(router, input="a"))[0] == 401
    lines = await router.logged("request", 2)
    assert [(line["tenant"], line["rung"], line["prompt_tokens"]) for line in lines[:2]] == [
        ("web", "best", 3),
        ("web", "floor", 3),
    ]


@pytest.mark.parametrize("served", ["float", "base64"])
async def test_the_encoding_is_the_one_asked_for_whatever_the_server_sends(ladder, embedder, served):
    server = await embedder(encoding=served)
    router = await ladder({"only": server})
    packed = (await post(router, input="a", encoding_format="base64"))[1]["data"][0]["embedding"]
    assert struct.unpack("<64f", base64.b64decode(packed)) == pytest.approx(server.vector("a"))
    assert (await post(router, input="a"))[1]["data"][0]["embedding"] == pytest.approx(server.vector("a"))


async def test_ignored_dimensions_are_an_error_that_does_not_count_against_the_server(ladder, embedder):
    router = await ladder({"only": await embedder()})
    with pytest.raises(openai.BadRequestError, match="ignored `dimensions`: its vectors have 64"):
        await router.openai.embeddings.create(model="vectors", input="a", dimensions=16)
    assert (await post(router, input="a", dimensions=64))[0] == 200


async def test_vectors_come_in_the_order_of_the_inputs(ladder, embedder):
    server = await embedder()
    server.change = lambda answer: answer["data"].reverse()
    _, answer, _ = await post(await ladder({"only": server}), input=["a", "b"])
    assert [item["embedding"] for item in answer["data"]] == [server.vector("a"), server.vector("b")]


async def test_a_damaged_answer_goes_to_the_next_rung(ladder, embedder):
    best = await embedder()
    router = await ladder({"best": best, "floor": await embedder()})
    nan = base64.b64encode(struct.pack("<64f", *[float("nan")] * 64)).decode()
    damages = [{"embedding": value} for value in ([], [None] * 64, [0] * 64, [1.0] * 63, nan, "!", {"a": 1})]
    changes = [lambda answer, damage=damage: answer["data"][1].update(damage) for damage in [*damages, {"index": 0}]]
    for calls, best.change in enumerate([*changes, lambda answer: answer["data"].pop(), dict.clear], 1):
        assert await who_answers(router, ["a", "b"]) == "floor"
        assert len(best.calls) == calls


async def test_a_bad_request_is_refused_by_name_before_any_server_sees_it(ladder, embedder):
    server = await embedder()
    router = await ladder({"only": server})
    for body, param, words in [
        ({"input": [[1, 2], [3]]}, "input", "check_embedding_ctx_length=False"),
        ({"input": [1, 2]}, "input", "token ids"),
        ({"input": []}, "input", "one or more texts"),
        ({}, "input", "must be text"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format", "float or base64"),
        ({"input": "a", "embed_dtype": "float16"}, "embed_dtype", "float32"),
        ({"input": "a", "dimensions": "8"}, "dimensions", "whole number"),
        ({"input": "a", "stream": True}, "stream", "does not stream"),
    ]:
        status, answer, _ = await post(router, **body)
        assert (status, answer["error"]["param"]) == (400, param)
        assert words in answer["error"]["message"]
    assert server.calls == []


async def test_a_route_and_a_ladder_must_have_the_same_task(ladder, embedder, serve, backend):
    router = await ladder({"only": await embedder()})
    with pytest.raises(openai.BadRequestError, match=r"`task: embed`.*/v1/embeddings"):
        await router.ask()
    assert "/v1/embeddings" in (await post(router, "rerank", query="a", documents=["b"]))[1]["error"]["message"]
    chat = await serve({"a": await backend()})
    with pytest.raises(openai.BadRequestError, match=r"`task: generate`.*/v1/chat/completions"):
        await chat.openai.embeddings.create(model="chat", input="a")


async def test_the_context_limits_each_text_and_not_the_batch(ladder, embedder):
    router = await ladder({"only": await embedder(context=256)})
    assert await who_answers(router, ["word " * 100] * 50) == "only"
    for words in (250, 2500):  # the server refuses one, and the router the other
        status, answer, _ = await post(router, input=["a", "word " * words])
        assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")


async def test_a_server_is_full_by_its_backlog_of_tokens_and_not_by_its_count_of_texts(ladder, embedder):
    best = await embedder()
    best.gate, best.metrics = asyncio.Event(), "vllm:num_requests_running 256\nvllm:num_requests_waiting 744\n"
    router = await ladder({"best": best, "floor": await embedder()})
    router.clock.hold()
    batches = []
    for words in (1, 200):
        batches.append(asyncio.create_task(who_answers(router, ["word " * words] * 1000)))
        await until(lambda: len(best.calls) == len(batches))
    assert (await post(router, input="a"))[2]["x-ladder-reason"] == "best=full"
    best.gate.set()
    assert await asyncio.gather(*batches) == ["best", "best"]


async def test_an_answer_is_due_as_soon_as_a_first_token_would_be(ladder, embedder):
    best = await embedder()
    best.gate = asyncio.Event()
    router = await ladder({"best": best, "floor": await embedder()}, policy={"first_token_timeout_seconds": 0.3})
    assert (await post(router, input="a"))[2]["x-ladder-reason"] == "best=timeout"


async def test_reranking_gives_the_best_documents_first_and_falls_to_another_model(ladder, embedder, cache):
    best, floor = await embedder(), await embedder(model="other")
    router = await ladder({"best": best, "floor": floor, "cached": cache}, task="rerank", weights=None)
    for rung, server in (("best", best), ("floor", floor), ("cached", floor)):
        _, answer, headers = await post(router, "rerank", query="q", documents=["bb", "a", "ccc"], top_n=2)
        assert [result["index"] for result in answer["results"]] == [2, 0]
        assert headers["x-ladder-rung"] == answer["ladder"]["rung"] == rung
        await server.kill()
    assert (await post(router, "rerank", query="q", documents=[]))[1]["error"]["param"] == "documents"
    await best.start()
    await router.until_rung("best", state="up")
    best.change = lambda answer: answer["results"].pop()
    assert (await post(router, "rerank", query="q", documents=["a", "b"]))[0] == 503
