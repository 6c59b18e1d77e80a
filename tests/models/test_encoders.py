"""Embedding and reranking models on the CPU, against what the originals give (see original_encoders.py)."""

import base64
import json
import shutil
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np
import openai
import pytest
from huggingface_hub import snapshot_download

from fallback_ladder.models import ModelError, ModelProcess, ModelSpec, prepare
from fallback_ladder.models.encoder import Encoder
from support.checkpoints import edit_json

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
ORIGINAL = json.loads(Path(__file__).with_name("original_encoders.json").read_bytes())
LONG = ORIGINAL["embeddings"]["longer than the model reads"]["text"]
POOLING = "1_Pooling/config.json"


@pytest.fixture(scope="module")
def urls():
    with ExitStack() as stack:
        processes = {model: ModelProcess(ModelSpec(model), api_key="key") for model in (EMBEDDER, RERANKER)}
        for process in processes.values():
            stack.callback(process.stop)
            process.start()
        for process in processes.values():
            assert process.wait_settled(240)
            assert process.problem is None
        yield {model: process.url for model, process in processes.items()}


def post(url, path, key="key", **body):
    return httpx.post(url + path, json=body, headers={"authorization": f"Bearer {key}"}, timeout=60, trust_env=False)


@pytest.fixture
def folder(tmp_path):
    """A copy of the embedding model's checkpoint that a test may edit."""
    source = snapshot_download(EMBEDDER, allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["o*/*"])
    copy = Path(shutil.copytree(source, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors", "*.bin")))
    (copy / "model.safetensors").symlink_to(Path(source, "model.safetensors"))
    return copy


def test_vectors_agree_with_the_originals_on_every_kind_of_text(urls):
    cases = ORIGINAL["embeddings"]
    with openai.OpenAI(base_url=f"{urls[EMBEDDER]}/v1", api_key="key") as client:
        texts = [case["text"] for case in cases.values()]
        reply = client.embeddings.create(model="any", input=texts, extra_body={"truncate_prompt_tokens": -1})
    cosines = {}
    for (name, case), item in zip(cases.items(), reply.data, strict=True):
        original = np.frombuffer(base64.b64decode(case["float16"]), "<f2").astype(float)
        assert np.linalg.norm(item.embedding) == pytest.approx(1, abs=1e-3)
        cosines[name] = original @ item.embedding / np.linalg.norm(original)
    print(f"lowest cosine: {min(cosines.values()):.6f}")
    assert {name: cosine for name, cosine in cosines.items() if cosine < 0.9999} == {}


def test_scores_agree_with_the_originals(urls):
    case = ORIGINAL["rerank"]
    results = post(urls[RERANKER], "/v1/rerank", query=case["query"], documents=case["documents"], top_n=3).json()
    assert [each["index"] for each in results["results"]] == [1, 3, 0]
    for each in results["results"]:
        assert each["relevance_score"] == pytest.approx(case["scores"][each["index"]], abs=0.02)
        assert each["document"]["text"] == case["documents"][each["index"]]


def test_a_large_batch_keeps_its_order_and_counts_its_tokens(urls):
    reply = post(urls[EMBEDDER], "/v1/embeddings", input=["cat", "a red truck"] * 80).json()
    vectors = np.array([item["embedding"] for item in reply["data"]])
    assert [item["index"] for item in reply["data"]] == list(range(160))
    assert (vectors @ vectors[0] > 0.9999).tolist() == [True, False] * 80
    assert reply["usage"]["prompt_tokens"] == (3 + 5) * 80


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/v1/embeddings", {"input": ["cat", LONG]}, 400, "maximum context length is 256 tokens. However, input 1"),
        ("/v1/embeddings", {"input": "cat", "dimensions": 64}, 400, "384 dimensions"),
        ("/v1/embeddings", {"input": "cat", "encoding_format": "int8"}, 400, "encoding_format"),
        ("/v1/embeddings", {"input": "cat", "truncate_prompt_tokens": 300}, 400, "to 256"),
        ("/v1/embeddings", {"input": "cat", "use_activation": False}, 400, "cannot turn off `use_activation`"),
        ("/v1/embeddings", {"input": [1, 2]}, 400, "input"),
        ("/v1/embeddings", {"input": []}, 400, "input"),
        ("/v1/embeddings", {"input": "cat", "key": "wrong"}, 401, "key"),
        ("/v1/chat/completions", {}, 404, "answers only /v1/embeddings"),
    ],
)
def test_what_the_server_cannot_do_is_refused(urls, path, body, status, message):
    reply = post(urls[EMBEDDER], path, **body)
    assert reply.status_code == status
    assert message in reply.json()["error"]["message"]


def test_pooling_normalisation_and_length_are_the_checkpoints_own(folder):
    def embed(*texts):
        spec = ModelSpec(str(folder))
        return Encoder(spec, prepare(spec), threads=1).embed(texts)

    (folder / "modules.json").write_text(json.dumps(json.loads((folder / "modules.json").read_bytes())[:2]))
    edit_json(folder / "sentence_bert_config.json", max_seq_length=3)
    mean, cut = embed("cat", "cat and dog")
    original = np.frombuffer(base64.b64decode(ORIGINAL["embeddings"]["word"]["float16"]), "<f2")
    assert np.linalg.norm(mean) > 2
    assert mean / np.linalg.norm(mean) == pytest.approx(original, abs=2e-3)
    assert cut == pytest.approx(mean, abs=1e-2)

    edit_json(folder / POOLING, pooling_mode_mean_tokens=False, pooling_mode_cls_token=True)
    (first,) = embed("cat")
    assert first @ original / np.linalg.norm(first) < 0.9


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        (POOLING, {"pooling_mode_max_tokens": True}, "pooling is mean_tokens and max"),
        ("modules.json", [{"type": f"x.{kind}", "path": ""} for kind in ("Transformer", "Pooling", "Dense")], "Dense"),
        ("modules.json", None, "no modules.json"),
        ("config.json", {"hidden_act": "relu"}, "hidden_act is relu"),
        ("config.json", {"model_type": "mpnet", "architectures": ["MPNetModel"]}, "architecture is MPNetModel"),
        ("config.json", {"num_hidden_layers": 5}, "a tensor that BERT does not"),
        ("config.json", {"architectures": ["BertForSequenceClassification"]}, "into classes"),
        ("config_sentence_transformers.json", {"default_prompt_name": "query"}, "a prompt before every text"),
    ],
)
def test_a_model_that_would_give_other_vectors_is_refused(folder, tmp_path, file, change, message):
    from fallback_ladder.models.convert import convert

    if isinstance(change, dict):
        edit_json(folder / file, **change)
    elif change:
        (folder / file).write_text(json.dumps(change))
    else:
        (folder / file).unlink()
    with pytest.raises(ModelError, match=f"Cannot convert this model: .*{message}"):
        convert(folder, tmp_path / "model.gguf", "model", "q8_0")


def test_four_bits_are_refused(folder):
    with pytest.raises(ModelError, match="keeps 16-bit weights"):
        prepare(ModelSpec(str(folder), "q4_0"))


def test_a_gguf_file_from_elsewhere_is_served_with_its_own_tokenizer(folder, tmp_path, serve, monkeypatch):
    from fallback_ladder.models import bert, convert

    def describe_as_others_do(model, recipe, writer):
        describe(model, recipe, writer)
        for key in [key for key in writer.kv_data[0] if key.startswith(("fallback_ladder.", "tokenizer.ggml.model"))]:
            del writer.kv_data[0][key]
        vocabulary = json.loads(model.tokenizer)["model"]["vocab"]
        words = sorted(vocabulary, key=vocabulary.get)
        writer.add_tokenizer_model("bert")
        writer.add_token_list(
            [word if word[:1] + word[-1] == "[]" else f"▁{word}".removeprefix("▁##") for word in words]
        )

    describe = bert._describe
    monkeypatch.setattr(bert, "_describe", describe_as_others_do)
    convert.convert(folder, tmp_path / "other.gguf", "other", "q8_0")
    client, case = serve(tmp_path / "other.gguf"), ORIGINAL["embeddings"]["question"]
    vector = client.post("/v1/embeddings", json={"input": case["text"]}).json()["data"][0]["embedding"]
    assert np.frombuffer(base64.b64decode(case["float16"]), "<f2") @ vector > 0.999
    assert client.post("/v1/embeddings", json={"input": LONG * 2}).json()["error"]["code"] == "context_length_exceeded"
