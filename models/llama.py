"""A Llama checkpoint as llama.cpp lays it out."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import gguf
import numpy as np

from .checkpoint import Architecture, Floats, Weights, read_architecture
from .layout import Layout, Tensor, check_shapes
from .spec import Quantization
from .vocabulary import read_vocabulary


def llama_layout(folder: Path, quantization: Quantization) -> tuple[Layout, Weights]:
    model = read_architecture(folder)
    vocabulary = read_vocabulary(folder, model.vocabulary)
    weights = Weights(folder)
    tensors = list(_tensors(model))
    # Some checkpoints also store what follows from the rest: tied embeddings and rotary frequencies.
    spare = ("lm_head.weight", "rotary_emb.inv_freq")
    check_shapes(weights, {tensor.source: tensor.shape for tensor in tensors}, "Llama", spare)

    def describe(writer: gguf.GGUFWriter) -> None:
        _describe(model, writer)
        vocabulary.write(writer)

    divisors = _rope_divisors(model)
    computed = {} if divisors is None else {"rope_freqs.weight": divisors}
    return Layout("llama", describe, tensors, quantization, computed), weights


def _tensors(model: Architecture) -> Iterator[Tensor]:
    width, inner = model.width, model.feed_forward
    queries, keys = model.heads * model.head_width, model.kv_heads * model.head_width
    yield Tensor("model.embed_tokens.weight", "token_embd.weight", (model.vocabulary, width))
    for layer in range(model.layers):
        for source, name, shape, rotary_heads in (
            ("input_layernorm", "attn_norm", (width,), 0),
            ("self_attn.q_proj", "attn_q", (queries, width), model.heads),
            ("self_attn.k_proj", "attn_k", (keys, width), model.kv_heads),
            ("self_attn.v_proj", "attn_v", (keys, width), 0),
            ("self_attn.o_proj", "attn_output", (width, queries), 0),
            ("post_attention_layernorm", "ffn_norm", (width,), 0),
            ("mlp.gate_proj", "ffn_gate", (inner, width), 0),
            ("mlp.up_proj", "ffn_up", (inner, width), 0),
            ("mlp.down_proj", "ffn_down", (width, inner), 0),
        ):
            tensor = Tensor(f"model.layers.{layer}.{source}.weight", f"blk.{layer}.{name}.weight", shape)
            yield (
                replace(tensor, change=partial(_interleave_rotary_halves, heads=rotary_heads))
                if rotary_heads
                else tensor
            )
    yield Tensor("model.norm.weight", "output_norm.weight", (width,))
    if not model.tied_embeddings:
        yield Tensor("lm_head.weight", "output.weight", (model.vocabulary, width))


def _describe(model: Architecture, writer: gguf.GGUFWriter) -> None:
    writer.add_block_count(model.layers)
    writer.add_context_length(model.context_tokens)
    writer.add_embedding_length(model.width)
    writer.add_feed_forward_length(model.feed_forward)
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.kv_heads)
    writer.add_key_length(model.head_width)
    writer.add_value_length(model.head_width)
    writer.add_rope_dimension_count(model.head_width)
    writer.add_rope_freq_base(model.rope_base)
    writer.add_layer_norm_rms_eps(model.norm_epsilon)
    writer.add_vocab_size(model.vocabulary)


def _interleave_rotary_halves(values: Floats, heads: int) -> Floats:
    """The checkpoint rotates row i of a head with row i + half; llama.cpp rotates neighbouring rows."""
    return values.reshape(heads, 2, -1, values.shape[-1]).swapaxes(1, 2).reshape(values.shape)


def _rope_divisors(model: Architecture) -> Floats | None:
    """Llama 3 slows its long wavelengths by `factor`, keeps the short ones and blends those between."""
    if (rope := model.llama3_rope) is None:
        return None
    wavelengths = 2 * np.pi * model.rope_base ** (np.arange(0, model.head_width, 2) / model.head_width)
    turns = rope["original_max_position_embeddings"] / wavelengths
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return np.asarray(1 / (kept + (1 - kept) / rope["factor"]), dtype=np.float32)
