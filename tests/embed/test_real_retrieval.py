"""LangChain, real vLLM and the real CPU models behind one router."""

import asyncio

import openai
import pytest
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings

from support.vllm import Vllm

from .embedders import post

MINILM, CROSS_ENCODER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
ANSWERS = {
    "I forgot how to log in": "Passwords can be reset from the account page.",
    "When will my parcel come?": "Orders are delivered within three working days.",
    "Can I get my money back?": "Refunds are paid to the card that was used.",
    "What do cats eat?": "Kittens need meat at every meal.",
    "서울은 어디입니까": "서울은 한국의 수도입니다",
}


@pytest.fixture
def server(tmp_path):
    server = Vllm(tmp_path, "--runner=pooling", model=MINILM).launch()
    yield server
    server.kill()


@pytest.mark.timeout(900)
async def test_an_index_that_vllm_built_is_searched_from_the_cpu_once_vllm_is_killed(ladder, server, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    await asyncio.to_thread(server.wait_until_ready)
    rungs = {"gpu": {"url": server.url}, "cpu": {"kind": "local", "model": MINILM}}
    router = await ladder(rungs, policy={"probe_interval_seconds": 0.5, "probe_timeout_seconds": 30})
    assert await router.states() == {"gpu": "up", "cpu": "up"}
    options = {"base_url": f"{router.url}/v1", "api_key": "none", "model": "vectors", "max_retries": 0}
    store = InMemoryVectorStore(OpenAIEmbeddings(**options, check_embedding_ctx_length=False))

    async def search(too_long):
        found = [(await store.asimilarity_search_with_score(question, k=1))[0] for question in ANSWERS]
        assert [document.page_content for document, _ in found] == list(ANSWERS.values())
        with pytest.raises(openai.APIStatusError, match=too_long):
            await store.asimilarity_search("a " * 300)
        with pytest.raises(openai.BadRequestError, match="dimensions"):
            await OpenAIEmbeddings(**options, check_embedding_ctx_length=False, dimensions=64).aembed_query("a")
        status, cut, _ = await post(router, input="one ship " * 2000, truncate_prompt_tokens=-1)
        assert (status, cut["usage"]["prompt_tokens"]) == (200, 256)
        return [score for _, score in found] + cut["data"][0]["embedding"]

    await store.aadd_texts(list(ANSWERS.values()))
    before = await search("maximum context length is 256")
    server.kill()
    assert await search("gpu=down, cpu=too_long") == pytest.approx(before, abs=2e-3)
    answered = [line["rung"] for line in await router.logged("request", 17) if line["status"] == 200]
    assert answered == ["gpu"] * 7 + ["cpu"] * 6


async def test_the_cpu_model_reranks(ladder):
    router = await ladder({"cpu": {"kind": "local", "model": CROSS_ENCODER}}, task="rerank", weights=None)
    _, answer, _ = await post(router, "rerank", query="How long is delivery?", documents=[*ANSWERS.values()], top_n=1)
    assert [result["index"] for result in answer["results"]] == [1]
    assert answer["ladder"]["rung"] == "cpu"
