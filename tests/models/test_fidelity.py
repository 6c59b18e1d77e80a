"""The converted model computes what the original checkpoint does. Run with -s to see the figures.

LADDER_TEST_MODEL names a SmolLM2 repository to measure, and adds its 4-bit form.
"""

import json
import os
from pathlib import Path

import gguf
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from fallback_ladder.models import ModelSpec, prepare
from support.checkpoints import BYTES, SMOL, Reference, edit_json, write_checkpoint

MODEL = os.environ.get("LADDER_TEST_MODEL")
PASSAGE = (
    "The lighthouse keeper, Marta Quill, counted 47 ships on Monday and 12 on Tuesday. When the storm came she "
    "climbed the stairs, lit the lamp and wrote in her log: the lighthouse keeper, Marta Quill, counted 47 ships."
)
TEXTS = [
    PASSAGE,
    "It's 2024-01-15; they'll pay $1,234,567.89, WON'T they?",
    "def f(x):\n\tif x  >= 10:\r\n        return   [x**2]\n\n\n",
    "naïve café, 日本語, Привет, 🦙🚀",
    "<|im_start|>user\n  Hello<|im_end|>\n",
]
# The server reports no probabilities for a token that is half a character. They are taken before this bias.
ASCII = {"logit_bias": [[70, 100]], "temperature": 0}


@pytest.fixture(scope="module")
def original():
    files = ("config.json", "tokenizer.json", "model.safetensors")
    return [Path(hf_hub_download(MODEL or SMOL, name)) for name in files][-1].parent


@pytest.fixture(scope="module")
def reference(original):
    return Reference(original)


def divergence(client, reference, tokens, lengths):
    """Mean total variation distance between the reference's and the server's next-token distributions."""
    expected = reference.next_token_probabilities(tokens)
    distances = []
    for length in lengths:
        answer = client.post("/completion", json={"prompt": tokens[:length], "n_predict": 1, "n_probs": 100, **ASCII})
        top = answer.json()["completion_probabilities"][0]["top_logprobs"]
        served = np.exp([token["logprob"] for token in top])
        wanted = expected[length - 1, [token["id"] for token in top]]
        distances.append((np.abs(served - wanted).sum() + abs(served.sum() - wanted.sum())) / 2)
    return np.mean(distances)


def weight_errors(path, reference):
    """Each tensor's root-mean-square error after dequantizing, relative to the original's size."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, reference.config["num_hidden_layers"])
    assert len(stored) == len(reference.weights)
    for name, wanted in reference.weights.items():
        tensor = stored[f"{names.get_name(f'model.{name}')}.weight"]
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        if name.endswith(("q_proj", "k_proj")):
            heads = values.reshape(-1, 64, values.shape[-1])
            values = np.concatenate([heads[:, 0::2], heads[:, 1::2]], axis=1).reshape(values.shape)
        yield np.linalg.norm(values - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize(("quantization", "weight_limit", "output_limit"), [("q8_0", 0.01, 0.04), ("q4_0", 0.12, 0.25)])
def test_real_model_matches_its_checkpoint(serve, original, reference, quantization, weight_limit, output_limit):
    if quantization == "q4_0" and not MODEL:
        pytest.skip(f"set LADDER_TEST_MODEL={SMOL} to measure 4 bits on a real model")
    path = prepare(ModelSpec(MODEL or SMOL, quantization))
    worst = max(weight_errors(path, reference))

    client = serve(MODEL or SMOL, quantization=quantization, slots=1)
    tokenizer = Tokenizer.from_file(str(original / "tokenizer.json")).compile()
    tokens = tokenizer.encode(PASSAGE).ids
    distance = divergence(client, reference, tokens, range(2, len(tokens)))
    print(f"\n{quantization}: {path.stat().st_size / 1e6:.0f} MB, worst tensor error {worst:.4f}", end=", ")
    print(f"distance {distance:.4f} over {len(tokens) - 2} prefixes")
    assert worst < weight_limit
    assert distance < output_limit

    for text in TEXTS:
        served = client.post("/tokenize", json={"content": text, "add_special": True}).json()["tokens"]
        assert served == tokenizer.encode(text).ids

    question = {"role": "user", "content": "What is the capital of France? Answer in one word."}
    answer = client.post("/v1/chat/completions", json={"messages": [question], "temperature": 0, "max_tokens": 200})
    assert answer.json()["model"] == (MODEL or SMOL)
    assert "Paris" in answer.json()["choices"][0]["message"]["content"]
    assert answer.json()["choices"][0]["finish_reason"] == "stop"


def test_four_bits_are_smaller_and_still_follow_the_reference(serve, checkpoint):
    stored = gguf.GGUFReader(prepare(ModelSpec(str(checkpoint), "q4_0"))).tensors
    encodings = {
        (tensor.name.startswith("blk."), tensor.tensor_type.name) for tensor in stored if len(tensor.shape) > 1
    }
    assert encodings == {(True, "Q4_0"), (False, "Q8_0")}
    tokens = np.random.default_rng(0).integers(256, size=100).tolist()
    distance = divergence(serve(checkpoint, quantization="q4_0"), Reference(checkpoint), tokens, range(10, 100, 10))
    assert distance < 0.35  # random weights round badly


def test_llama3_features_match_the_reference(serve, tmp_path):
    """Scaled rope, untied embeddings, a head size of its own, shards, and rows that cannot be quantized."""
    scaling = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 64}
    folder = write_checkpoint(
        tmp_path / "tiny", shards=3, intermediate_size=100, rope_scaling={"rope_type": "llama3", **scaling}
    )
    client, reference = serve(folder), Reference(folder)
    tokens = np.random.default_rng(0).integers(256, size=100).tolist()
    assert divergence(client, reference, tokens, range(10, 100, 10)) < 0.03

    del reference.config["rope_scaling"]
    assert divergence(client, reference, tokens, range(10, 100, 10)) > 0.1, "the comparison must notice a wrong rope"


LLAMA3_SPLIT = {
    "type": "Split",
    "pattern": {
        "Regex": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    },
    "behavior": "Isolated",
    "invert": False,
}


@pytest.mark.parametrize(
    ("splitter", "ignore_merges"),
    [(BYTES, False), ({"type": "Sequence", "pretokenizers": [LLAMA3_SPLIT, BYTES | {"use_regex": False}]}, True)],
    ids=["gpt-2", "llama-3"],
)
def test_other_splitting_rules_match_the_tokenizer(serve, original, tmp_path, splitter, ignore_merges):
    folder = write_checkpoint(tmp_path / "tiny", vocab_size=49152)
    real = json.loads((original / "tokenizer.json").read_bytes())
    real["model"]["ignore_merges"] = ignore_merges
    edit_json(folder / "tokenizer.json", **real | {"pre_tokenizer": splitter})
    client, tokenizer = serve(folder), Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    for text in TEXTS:
        served = client.post("/tokenize", json={"content": text, "add_special": True}).json()["tokens"]
        assert served == tokenizer.encode(text).ids
