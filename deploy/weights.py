"""How large a model's weights are, judged without contacting anything."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

_PARAMETERS = r"(?<![a-z\d.])(?:(\d{1,3})x)?(\d{1,4}(?:\.\d+)?)%s(?![a-z\d])"
_ACTIVE_ONLY = re.compile(r"\db-\d+e(?![a-z])")  # as in 17B-16E, which states one expert's share
_FOUR_BITS = re.compile(r"awq|gptq|int4|4-?bit|w4a\d|fp4|nf4|bnb|bitsandbytes|gguf|q4|gpt-oss")
_EIGHT_BITS = re.compile(r"fp8|int8|8-?bit|w8a\d|q8")
_USABLE_MEMORY = 0.9  # vLLM's default share of a GPU


def gigabytes_by_name(model: str) -> float | None:
    """From a name such as `Qwen/Qwen2.5-72B-Instruct-AWQ`."""
    name = model.lower().rstrip("/").rpartition("/")[2]
    for unit, billions in (("b", 1), ("m", 0.001)):  # beside a size in billions, 1M is the context
        if (stated := re.search(_PARAMETERS % unit, name)) and not _ACTIVE_ONLY.search(name):
            return int(stated[1] or 1) * float(stated[2]) * billions * _bytes_per_weight(name)
    return None


def gigabytes_by_config(model: str) -> float | None:
    """From the config.json of a folder, or of a hub model that this machine has downloaded."""
    from huggingface_hub import try_to_load_from_cache  # slow to import

    try:
        path = Path(model, "config.json") if model.startswith("/") else try_to_load_from_cache(model, "config.json")
        whole = json.loads(Path(str(path)).read_bytes())
        config = whole.get("text_config") or whole
        width, experts = config["hidden_size"], config.get("num_local_experts") or 1
        attention = 2 * width * width * (1 + config["num_key_value_heads"] / config["num_attention_heads"])
        layer = attention + 3 * width * config["intermediate_size"] * experts
        weights: float = config["num_hidden_layers"] * layer + config["vocab_size"] * width
    except (OSError, ValueError, KeyError, TypeError, AttributeError, ZeroDivisionError):
        return None
    quantization = whole.get("quantization_config")
    return weights / 1e9 * (_bytes_per_weight(str(quantization).lower(), otherwise=0.55) if quantization else 2)


def too_large(gigabytes: float | None, args: Sequence[str], memory_gb: int) -> str | None:
    """Why a server with these arguments cannot hold the weights in this much accelerator memory."""
    text = " ".join(args).lower().replace("_", "-")
    if gigabytes is None or "offload" in text:
        return None
    if method := re.search(r"(?:^| )(?:--quantization|-q)[= ](\S+)", text):  # it may shrink them as they load
        gigabytes *= _bytes_per_weight(method[1], otherwise=0.55) / 2
    if gigabytes <= memory_gb * 2**30 / 1e9 * _USABLE_MEMORY:
        return None
    return f"has about {gigabytes:.0f} GB of weights, too much for {memory_gb} GB of accelerator memory"


def _bytes_per_weight(text: str, otherwise: float = 2) -> float:
    return 1 if _EIGHT_BITS.search(text) else 0.55 if _FOUR_BITS.search(text) else otherwise
