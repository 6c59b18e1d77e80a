"""What a checkpoint becomes in a GGUF file, whatever its architecture."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import gguf
from gguf import GGMLQuantizationType as Encoding

from .checkpoint import Floats, Weights, unsupported
from .spec import Quantization

Precision = Quantization | Literal["f16"]


@dataclass(frozen=True)
class Tensor:
    source: str
    name: str
    shape: tuple[int, ...]
    """Its shape in the checkpoint."""
    change: Callable[[Floats], Floats] = lambda values: values
    copies: int = 1
    """How many rows `change` makes of each."""
    is_exact: bool = False

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (self.shape[0] * self.copies, *self.shape[1:])

    def encoding(self, quantization: Precision) -> Encoding:
        if self.is_exact or len(self.shape) == 1:
            return Encoding.F32
        if quantization == "f16" or self.shape[-1] % 32:  # rows are quantized in blocks of 32
            return Encoding.F16
        # Error in the embeddings lands directly on the logits, so they keep 8 bits.
        return Encoding.Q4_0 if quantization == "q4_0" and self.name.startswith("blk.") else Encoding.Q8_0

    def size(self, quantization: Precision) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.stored_shape, self.encoding(quantization)))


@dataclass(frozen=True)
class Layout:
    architecture: str
    describe: Callable[[gguf.GGUFWriter], None]
    """Writes the metadata and the vocabulary."""
    tensors: list[Tensor]
    precision: Precision
    computed: Mapping[str, Floats] = field(default_factory=dict)
    """Tensors that the checkpoint does not hold."""


def check_shapes(weights: Weights, shapes: Mapping[str, tuple[int, ...]], family: str, spare: tuple[str, ...]) -> None:
    """`spare` has the endings of the names of tensors that a checkpoint may hold and nothing reads."""
    for name, shape in shapes.items():
        if (found := weights.shapes.get(name)) != shape:
            raise unsupported(f"config.json implies {name} of shape {shape}, but it is {found or 'absent'}")
    for name in sorted(weights.shapes.keys() - shapes.keys()):
        if not name.endswith(spare):
            raise unsupported(f"it has a tensor that {family} does not, {name}")
