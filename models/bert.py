"""A BERT checkpoint, for embeddings or for reranking, as llama.cpp lays it out."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import msgspec
import numpy as np
from tokenizers import Tokenizer

from .checkpoint import Weights, read_json, unsupported
from .header import CONTEXT_KEY, RECIPE_KEY, TASK_KEY
from .layout import Layout, Tensor, check_shapes
from .recipe import Head, Recipe
from .sentence import Steps, embedding_steps, reranking_steps
from .spec import ModelError, Quantization

_TOKEN_TYPES = "embeddings.token_type_embeddings.weight"


@dataclass(frozen=True)
class Bert:
    layers: int
    width: int
    feed_forward: int
    heads: int
    vocabulary: int
    positions: int
    token_types: int
    norm_epsilon: float
    context_tokens: int
    reranks: bool
    steps: Steps
    tokenizer: str


def is_bert(folder: Path) -> bool:
    return read_json(folder / "config.json").get("model_type") == "bert"


def read_bert(folder: Path) -> Bert:
    """Needs none of the weights."""
    config = read_json(folder / "config.json")
    for setting, supported in (("hidden_act", "gelu"), ("position_embedding_type", "absolute")):
        if config.get(setting, supported) != supported:
            raise unsupported(f"its {setting} is {config[setting]}, not {supported}")
    for feature in ("quantization_config", "auto_map", "is_decoder"):
        if config.get(feature):
            raise unsupported(f"its config.json sets {feature}")
    reranks = config.get("architectures") == ["BertForSequenceClassification"]
    if reranks and len(config.get("id2label") or ()) != 1:
        raise unsupported("it sorts texts into classes, where a reranking model gives one score")
    steps = reranking_steps(folder, config) if reranks else embedding_steps(folder)
    try:
        positions, vocabulary = int(config["max_position_embeddings"]), int(config["vocab_size"])
        return Bert(
            layers=int(config["num_hidden_layers"]),
            width=int(config["hidden_size"]),
            feed_forward=int(config["intermediate_size"]),
            heads=int(config["num_attention_heads"]),
            vocabulary=vocabulary,
            positions=positions,
            token_types=int(config.get("type_vocab_size", 2)),
            norm_epsilon=float(config.get("layer_norm_eps", 1e-12)),
            context_tokens=min(int(steps.longest or positions), positions),
            reranks=reranks,
            steps=steps,
            tokenizer=_tokenizer(folder, steps, vocabulary),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise ModelError(f"{folder / 'config.json'} has a missing or bad value: {error}. Correct it.") from None


def _tokenizer(folder: Path, steps: Steps, rows: int) -> str:
    # Whatever padding and truncation the file has are left over from training.
    tokenizer = read_json(folder / "tokenizer.json") | {"padding": None, "truncation": None}
    if steps.lowercase:
        normalizers = filter(None, [{"type": "Lowercase"}, tokenizer.get("normalizer")])
        tokenizer["normalizer"] = {"type": "Sequence", "normalizers": list(normalizers)}
    text = json.dumps(tokenizer)
    try:
        size = Tokenizer.from_str(text).compile().get_vocab_size()
    except Exception as error:  # the library raises no narrower class
        raise unsupported(f"its tokenizer.json cannot be loaded ({error})") from None
    if size > rows:
        raise unsupported(f"its tokenizer has {size} tokens but its vocab_size is {rows}")
    return text


def bert_layout(folder: Path, quantization: Quantization) -> tuple[Layout, Weights]:
    # Its vectors share an index with the original's. At 8 bits some are only 0.998 alike, and at 4 bits 0.91.
    if quantization == "q4_0":
        raise ModelError("An embedding or reranking model keeps 16-bit weights. Leave out the quantization q4_0.")
    model, weights = read_bert(folder), Weights(folder)
    prefix = "bert." if f"bert.{_TOKEN_TYPES}" in weights.shapes else ""
    tensors = [replace(tensor, source=prefix + tensor.source) for tensor in _tensors(model)]
    head = _head_shapes(model, prefix) if model.reranks else {}
    spare = ("pooler.dense.weight", "pooler.dense.bias")
    check_shapes(weights, {tensor.source: tensor.shape for tensor in tensors} | head, "BERT", spare)
    offset = model.vocabulary if model.reranks and model.token_types > 1 else 0
    if offset:
        # llama.cpp adds the first token type to every token. A second copy of the words makes up the difference.
        first, second = weights.read(prefix + _TOKEN_TYPES)[:2]
        tensors[0] = replace(tensors[0], copies=2, change=lambda words: np.concatenate([words, words + second - first]))
    scorer = None
    if head:
        dense, dense_bias, output, output_bias = (weights.read(name).tolist() for name in head)
        scorer = Head(dense, dense_bias, output[0], output_bias[0], model.steps.sigmoid)
    recipe = Recipe(1, model.tokenizer, model.steps.normalize, scorer, offset)
    return Layout("bert", lambda writer: _describe(model, recipe, writer), tensors, "f16"), weights


def _tensors(model: Bert) -> Iterator[Tensor]:
    width, inner = model.width, model.feed_forward
    yield Tensor("embeddings.word_embeddings.weight", "token_embd.weight", (model.vocabulary, width))
    yield Tensor(
        "embeddings.position_embeddings.weight", "position_embd.weight", (model.positions, width), is_exact=True
    )
    yield Tensor(_TOKEN_TYPES, "token_types.weight", (model.token_types, width), is_exact=True)
    parts: list[tuple[str, str, tuple[int, ...]]] = [("embeddings.LayerNorm", "token_embd_norm", (width,))]
    for layer in range(model.layers):
        parts += [
            (f"encoder.layer.{layer}.{source}", f"blk.{layer}.{name}", shape)
            for source, name, shape in (
                ("attention.self.query", "attn_q", (width, width)),
                ("attention.self.key", "attn_k", (width, width)),
                ("attention.self.value", "attn_v", (width, width)),
                ("attention.output.dense", "attn_output", (width, width)),
                ("attention.output.LayerNorm", "attn_output_norm", (width,)),
                ("intermediate.dense", "ffn_up", (inner, width)),
                ("output.dense", "ffn_down", (width, inner)),
                ("output.LayerNorm", "layer_output_norm", (width,)),
            )
        ]
    for source, name, shape in parts:
        yield Tensor(f"{source}.weight", f"{name}.weight", shape)
        yield Tensor(f"{source}.bias", f"{name}.bias", shape[:1])


def _head_shapes(model: Bert, prefix: str) -> dict[str, tuple[int, ...]]:
    return {
        f"{prefix}pooler.dense.weight": (model.width, model.width),
        f"{prefix}pooler.dense.bias": (model.width,),
        "classifier.weight": (1, model.width),
        "classifier.bias": (1,),
    }


def _describe(model: Bert, recipe: Recipe, writer: gguf.GGUFWriter) -> None:
    writer.add_block_count(model.layers)
    writer.add_context_length(model.positions)
    writer.add_embedding_length(model.width)
    writer.add_feed_forward_length(model.feed_forward)
    writer.add_head_count(model.heads)
    writer.add_layer_norm_eps(model.norm_epsilon)
    writer.add_causal_attention(False)
    writer.add_pooling_type(model.steps.pooling)
    writer.add_token_type_count(model.token_types)
    # llama.cpp is given token ids, so it needs only their number.
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(model.vocabulary + recipe.second_text_offset)
    writer.add_string(TASK_KEY, "rerank" if model.reranks else "embed")
    writer.add_uint32(CONTEXT_KEY, model.context_tokens)
    writer.add_string(RECIPE_KEY, msgspec.json.encode(recipe).decode())
