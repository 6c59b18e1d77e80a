"""The steps before and after a BERT's layers, which llama.cpp would do differently. The GGUF file holds them."""

from typing import Literal

import msgspec


class Head(msgspec.Struct, frozen=True):
    """From a cross-encoder's first token to its score: a dense layer with tanh, then one output."""

    dense: list[list[float]]
    dense_bias: list[float]
    output: list[float]
    output_bias: float
    sigmoid: bool


class Recipe(msgspec.Struct, frozen=True):
    version: Literal[1]
    tokenizer: str
    """The checkpoint's tokenizer.json."""
    normalize: bool
    head: Head | None
    second_text_offset: int
    """Added to the token ids of a pair's second text. llama.cpp has no token types, so they are extra rows."""
