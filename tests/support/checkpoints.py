"""Tiny random Llama checkpoints, and a reference forward pass that shares no code with the converter."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Byte-level BPE spells each byte as one visible character.
ALPHABET = [chr(code) for code in (*range(33, 127), *range(161, 173), *range(174, 324))]
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}


def write_checkpoint(folder, *, shards=1, **changes):
    config = {
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "vocab_size": 288,
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1000,
        "bos_token_id": 256,
        "eos_token_id": 257,
        **changes,
    }
    width, inner, rows = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    shapes = {"model.embed_tokens": (rows, width), "lm_head": (rows, width), "model.norm": (width,)}
    for layer in range(config["num_hidden_layers"]):
        shapes |= {
            f"model.layers.{layer}.{name}": shape
            for name, shape in {
                "input_layernorm": (width,),
                "self_attn.q_proj": (128, width),
                "self_attn.k_proj": (64, width),
                "self_attn.v_proj": (64, width),
                "self_attn.o_proj": (width, 128),
                "post_attention_layernorm": (width,),
                "mlp.gate_proj": (inner, width),
                "mlp.up_proj": (inner, width),
                "mlp.down_proj": (width, inner),
            }.items()
        }
    random = np.random.default_rng(0)
    tensors = {
        f"{name}.weight": random.normal(len(shape) == 1, 1.4 / shape[-1] ** 0.5, shape).astype(np.float16)
        for name, shape in shapes.items()
    }
    folder.mkdir()
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
    else:
        index = {name: f"model-{number % shards}.safetensors" for number, name in enumerate(tensors)}
        for file in set(index.values()):
            save_file({name: tensor for name, tensor in tensors.items() if index[name] == file}, folder / file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    vocab = {text: index for index, text in enumerate([*ALPHABET, "<s>", "</s>", "th"])}
    tokenizer = {
        "added_tokens": [{"id": vocab[text], "content": text, "special": True} for text in ("<s>", "</s>")],
        "pre_tokenizer": BYTES,
        "model": {"type": "BPE", "vocab": vocab, "merges": [["t", "h"]]},
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text("{}")
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


class Reference:
    """Llama in float32, with the checkpoint's own tensor layout."""

    def __init__(self, folder):
        import ml_dtypes  # noqa: F401  (teaches numpy bfloat16, and is too slow to load while tests are collected)

        self.config = json.loads((folder / "config.json").read_bytes())
        self.weights = {
            name.removeprefix("model.").removesuffix(".weight"): tensor.astype(np.float32)
            for file in folder.glob("*.safetensors")
            for name, tensor in load_file(file).items()
        }

    def next_token_probabilities(self, tokens):
        """One row for each prefix of `tokens`."""
        weights, heads, kv_heads = self.weights, self.config["num_attention_heads"], self.config["num_key_value_heads"]
        x = weights["embed_tokens"][tokens]
        future = np.triu(np.full((len(tokens), len(tokens)), -np.inf, np.float32), 1)
        for layer in (f"layers.{number}" for number in range(self.config["num_hidden_layers"])):
            h = self._norm(x, f"{layer}.input_layernorm")
            q, k, v = (
                (h @ weights[f"{layer}.self_attn.{name}_proj"].T)
                .reshape(len(tokens), count, -1)
                .swapaxes(0, 1)
                .repeat(heads // count, axis=0)
                for name, count in (("q", heads), ("k", kv_heads), ("v", kv_heads))
            )
            attention = _softmax(self._rotate(q) @ self._rotate(k).swapaxes(1, 2) / q.shape[-1] ** 0.5 + future)
            x = x + (attention @ v).swapaxes(0, 1).reshape(len(tokens), -1) @ weights[f"{layer}.self_attn.o_proj"].T
            h = self._norm(x, f"{layer}.post_attention_layernorm")
            gate, up = h @ weights[f"{layer}.mlp.gate_proj"].T, h @ weights[f"{layer}.mlp.up_proj"].T
            x = x + (gate * (1 + np.tanh(gate / 2)) / 2 * up) @ weights[f"{layer}.mlp.down_proj"].T
        return _softmax(self._norm(x, "norm") @ weights.get("lm_head", weights["embed_tokens"]).T)

    def _norm(self, x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"]) * self.weights[name]

    def _rotate(self, x):
        _, length, width = x.shape
        frequencies = self.config["rope_theta"] ** -(np.arange(0, width, 2) / width)
        if scaling := self.config.get("rope_scaling"):
            low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
            turns = scaling["original_max_position_embeddings"] * frequencies / (2 * np.pi)
            smooth = np.clip((turns - low) / (high - low), 0, 1)
            frequencies = (1 - smooth) * frequencies / scaling["factor"] + smooth * frequencies
        angles = np.tile(np.outer(np.arange(length), frequencies), 2).astype(np.float32)
        first, second = np.split(x, 2, axis=-1)
        return x * np.cos(angles) + np.concatenate([-second, first], axis=-1) * np.sin(angles)


def _softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)
