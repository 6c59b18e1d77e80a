"""A turn cut at every event, on real llama.cpp with Qwen3's template. The model is built to recite that one turn."""

import json
from collections import Counter

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from fallback_ladder.models import ModelSpec, prepare
from support.checkpoints import ALPHABET, write_checkpoint
from support.llama import LlamaServer
from support.turns import TOOLS, take_turn
from support.vllm import HOME, require_vllm

from .cutter import Cutter, verdict

TOKENS = ["<think>", "\nTwo", " things", " matter.", "\n</think>", "\n\nLet", " me", " look,", " then", " sum."]
TOKENS += ['\n<tool_call>\n{"name": "look"', ', "arguments": {"city', '": "Paris', '"}}\n</tool_call>']
TOKENS += ['\n<tool_call>\n{"name": "add"', ', "arguments": {"number', '": 1', "7}}\n</tool_call>"]
END, FIRST = len(ALPHABET) + 1, len(ALPHABET) + 3  # the ids of `</s>` and of the first of these tokens


def write_reciter(folder):
    """A model whose layers do nothing, so that each token leads straight to the next, and any other to the first."""
    write_checkpoint(folder, max_position_embeddings=4096)
    weights = {name: tensor * (tensor.ndim == 1) for name, tensor in load_file(folder / "model.safetensors").items()}
    weights["model.norm.weight"][:] = 1
    reads, writes = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    reads[:FIRST, 0] = 1
    for step, token in enumerate([*range(FIRST, FIRST + len(TOKENS)), END]):
        writes[token, step] = 8
        reads[token, step + 1] = token != END
    save_file({name: tensor.astype(np.float16) for name, tensor in weights.items()}, folder / "model.safetensors")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["added_tokens"] += [
        {"id": FIRST + at, "content": text, "special": False} for at, text in enumerate(TOKENS)
    ]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


@pytest.fixture
def llama(tmp_path, monkeypatch):
    require_vllm()  # for its copy of the template
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path))
    server = LlamaServer(prepare(ModelSpec(str(write_reciter(tmp_path / "reciter")))), tmp_path / "llama.log")
    yield server.start("--jinja", "--chat-template-file", HOME / "templates" / "qwen3.jinja", context=4096).url
    server.daemon.stop()


async def test_a_turn_with_reasoning_text_and_two_calls_is_exact_wherever_it_is_cut(serve, backend, llama):
    tools = [
        tool | {"function": tool["function"] | {"parameters": {"type": "object", "additionalProperties": True}}}
        for tool in TOOLS
    ]
    cutter = await Cutter.start(serve, await backend(model="smol", owner="llamacpp"), llama, {"url": llama})
    whole, cuts = await cutter.at_every_event(
        lambda router: take_turn(router.openai, "chat", tools=tools, temperature=0)
    )
    assert (whole.reasoning.strip(), whole.text.strip()) == ("Two things matter.", "Let me look, then sum.")
    calls = [(name, json.loads(arguments)) for name, arguments in whole.calls]
    assert calls == [("look", {"city": "Paris"}), ("add", {"number": 17})]
    verdicts = Counter(verdict(seen, whole) for seen in cuts)
    print(dict(verdicts))
    assert set(verdicts) == {"exact"}
