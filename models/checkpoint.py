"""Read a checkpoint, refusing any Llama that would compute something else in llama.cpp."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from .spec import ModelError

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"

Floats = NDArray[np.float32]


def unsupported(what: str) -> ModelError:
    return ModelError(
        f"Cannot convert this model: {what}. Use a ready-made GGUF of it (a .gguf file or owner/repo/file.gguf)."
    )


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise ModelError(
            f"{path.parent} has no {path.name}. A checkpoint needs config.json, tokenizer.json and {WEIGHTS}; "
            "for a GGUF model, name the file itself."
        ) from None
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise ModelError(f"{path} is damaged: it is not a JSON object. Replace it.")
    return content


@dataclass(frozen=True)
class Architecture:
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_width: int
    vocabulary: int
    context_tokens: int
    norm_epsilon: float
    rope_base: float
    llama3_rope: dict[str, float] | None
    tied_embeddings: bool


def read_architecture(folder: Path) -> Architecture:
    config = read_json(folder / "config.json")
    kind = (config.get("architectures") or [config.get("model_type")])[0]
    if kind not in ("LlamaForCausalLM", "llama"):
        raise unsupported(f"its architecture is {kind}, and only LlamaForCausalLM and BERT are supported")
    for feature in ("quantization_config", "attention_bias", "mlp_bias", "rope_interleaved", "auto_map"):
        if config.get(feature):
            raise unsupported(f"its config.json sets {feature}")
    if config.get("hidden_act", "silu") != "silu":
        raise unsupported(f"its activation is {config['hidden_act']}, not silu")
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type not in ("default", "llama3"):
        raise unsupported(f"it uses {rope_type} rope scaling")
    llama3_keys = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
    try:
        heads = int(config["num_attention_heads"])
        return Architecture(
            layers=int(config["num_hidden_layers"]),
            width=int(config["hidden_size"]),
            feed_forward=int(config["intermediate_size"]),
            heads=heads,
            kv_heads=int(config.get("num_key_value_heads") or heads),
            head_width=int(config.get("head_dim") or config["hidden_size"] // heads),
            vocabulary=int(config["vocab_size"]),
            context_tokens=int(config.get("max_position_embeddings", 2048)),
            norm_epsilon=float(config.get("rms_norm_eps", 1e-6)),
            rope_base=float(rope.get("rope_theta", config.get("rope_theta", 10_000))),
            llama3_rope={key: float(rope[key]) for key in llama3_keys} if rope_type == "llama3" else None,
            tied_embeddings=bool(config.get("tie_word_embeddings", False)),
        )
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise ModelError(f"{folder / 'config.json'} has a missing or bad value: {error}. Correct it.") from None


def weight_files(folder: Path) -> list[str]:
    if (folder / WEIGHTS_INDEX).exists() and not (folder / WEIGHTS).exists():
        return sorted(set(read_json(folder / WEIGHTS_INDEX)["weight_map"].values()))
    return [WEIGHTS]


class Weights:
    """A checkpoint's tensors, read one at a time so that memory follows the largest, not the model."""

    def __init__(self, folder: Path) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._files: dict[str, Path] = {}
        for path in (folder / name for name in weight_files(folder)):
            if not path.exists():
                raise ModelError(f"{folder} has no {path.name}. Save the whole checkpoint in safetensors format.")
            try:
                with safe_open(path, "numpy") as file:
                    tensors = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118  (not a dict)
                    for name, tensor in tensors.items():
                        if name.endswith("position_ids"):  # older BERTs store the integers from 0 up
                            continue
                        if tensor.get_dtype() not in ("BF16", "F16", "F32"):
                            raise unsupported(f"{name} is stored as {tensor.get_dtype()}")
                        if tensor.get_dtype() == "BF16":
                            import ml_dtypes  # noqa: F401  (teaches numpy bfloat16, and takes seconds to load)
                        self.shapes[name] = tuple(tensor.get_shape())
                        self._files[name] = path
            except SafetensorError as error:
                raise ModelError(f"{path} is truncated or damaged ({error}). Replace it.") from None

    def read(self, name: str) -> Floats:
        with safe_open(self._files[name], "numpy") as file:
            tensor: Floats = file.get_tensor(name).astype(np.float32)
        if not np.isfinite(tensor).all():
            raise ModelError(f"{self._files[name]} is damaged: {name} holds NaN or infinity. Replace it.")
        return tensor
