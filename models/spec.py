"""Which model to run, and how."""

from dataclasses import dataclass
from typing import Literal, get_args

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_CONTEXT_TOKENS = 4096
MAX_SLOTS = 256  # llama.cpp's limit on parallel sequences

Quantization = Literal["q8_0", "q4_0"]
Task = Literal["generate", "embed", "rerank"]


class ModelError(Exception):
    """The model cannot be had or run. The message names the cause and the fix."""


@dataclass(frozen=True)
class ModelSpec:
    model: str = DEFAULT_MODEL
    """A hub repository, `owner/repo/file.gguf`, a checkpoint folder or a .gguf file."""
    quantization: Quantization = "q8_0"
    context_tokens: int | None = None
    """Per slot. None means DEFAULT_CONTEXT_TOKENS, or the model's own limit if that is lower."""
    slots: int = 4
    """How many requests are answered at once."""

    def __post_init__(self) -> None:
        if not self.model.strip():
            raise ModelError(f"The model name is empty. Name one, such as {DEFAULT_MODEL}.")
        if self.quantization not in get_args(Quantization):
            raise ModelError(f"Unknown quantization {self.quantization!r}. Use q8_0 or q4_0.")
        if self.context_tokens is not None and self.context_tokens < 1:
            raise ModelError(f"context_tokens must be at least 1, not {self.context_tokens}.")
        if not 1 <= self.slots <= MAX_SLOTS:
            raise ModelError(f"The number of slots must be from 1 to {MAX_SLOTS}, not {self.slots}.")

    def context_within(self, limit: int | None) -> int:
        """The context per slot, for a model that was trained on `limit` tokens."""
        if self.context_tokens is None:
            return min(DEFAULT_CONTEXT_TOKENS, limit or DEFAULT_CONTEXT_TOKENS)
        if limit and self.context_tokens > limit:
            raise ModelError(
                f"This model's context is {limit} tokens, not {self.context_tokens}. Ask for at most that."
            )
        return self.context_tokens
