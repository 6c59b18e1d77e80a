"""Read what a sentence-transformers checkpoint does around its BERT, refusing steps that we do not have."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import PoolingType

from .checkpoint import read_json, unsupported
from .spec import ModelError

_MODULES, _TRANSFORMER, _GENERAL = "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"
_POOLINGS = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS}


@dataclass(frozen=True)
class Steps:
    pooling: PoolingType
    normalize: bool = False
    lowercase: bool = False
    sigmoid: bool = False
    longest: int | None = None


def is_sentence_file(name: str) -> bool:
    return name in (_MODULES, _TRANSFORMER, _GENERAL) or re.fullmatch(r"\d+_Pooling/config\.json", name) is not None


def embedding_steps(folder: Path) -> Steps:
    modules = _modules(folder)
    kinds = [kind for kind, _ in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise unsupported(f"its modules are {', '.join(kinds)}, not Transformer, Pooling and perhaps Normalize")
    pooling = read_json(folder / modules[1][1] / "config.json")
    modes = [key.split("_", 2)[2] for key, chosen in pooling.items() if key.startswith("pooling_mode_") and chosen]
    mode = str(pooling.get("pooling_mode") or " and ".join(modes)).removesuffix("_tokens").removesuffix("_token")
    if mode not in _POOLINGS:
        raise unsupported(f"its pooling is {mode or 'not stated'}, and only mean and cls are supported")
    if _optional(folder / _GENERAL).get("default_prompt_name"):
        raise unsupported("it puts a prompt before every text")
    transformer = _optional(folder / _TRANSFORMER)
    return Steps(
        _POOLINGS[mode],
        normalize="Normalize" in kinds,
        lowercase=bool(transformer.get("do_lower_case")),
        longest=transformer.get("max_seq_length") or _tokenizer_limit(folder),
    )


def reranking_steps(folder: Path, config: dict[str, Any]) -> Steps:
    stated = (
        _optional(folder / _GENERAL).get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    activation = str(stated or "Sigmoid").rpartition(".")[2]
    if activation not in ("Sigmoid", "Identity"):
        raise unsupported(f"it passes its score through {activation}")
    return Steps(PoolingType.CLS, sigmoid=activation == "Sigmoid", longest=_tokenizer_limit(folder))


def _modules(folder: Path) -> list[tuple[str, str]]:
    """Each module's kind and folder."""
    try:
        listed = json.loads((folder / _MODULES).read_bytes())
        return [(module["type"].rpartition(".")[2], str(module["path"])) for module in listed]
    except FileNotFoundError:
        raise unsupported(f"it has no {_MODULES}, which says how a sentence-transformers model pools") from None
    except (ValueError, TypeError, KeyError, AttributeError):
        raise ModelError(f"{folder / _MODULES} is damaged: it is not a list of modules. Replace it.") from None


def _tokenizer_limit(folder: Path) -> int | None:
    return _optional(folder / "tokenizer_config.json").get("model_max_length")


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
