"""Check that a file is a whole GGUF model, from its header alone.

gguf.GGUFReader builds an array for every token in the vocabulary, which would add seconds to each start.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, PoolingType

from .spec import ModelError, Task

# What the converter adds to an embedding or reranking model.
RECIPE_KEY = "fallback_ladder.recipe"  # see recipe.py
CONTEXT_KEY = "fallback_ladder.context_length"  # often less than the table of positions allows
TASK_KEY = "fallback_ladder.task"

_STRING, _ARRAY = 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}


@dataclass(frozen=True)
class Header:
    context_tokens: int | None
    """The context the model was trained for, if the file says."""
    task: Task
    recipe: str | None


def read_header(path: Path) -> Header:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ModelError(
                f"{path} is not a GGUF file. Give a .gguf file, or the folder that holds a safetensors checkpoint."
            )
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                fields, needed = _scan(_Cursor(data, 4))
            except (struct.error, ArithmeticError, LookupError, TypeError, ValueError, RecursionError):
                raise ModelError(f"{path} is truncated or damaged: its header is unreadable. Replace it.") from None
            if len(data) < needed:
                raise ModelError(f"{path} is truncated: it has {len(data):,} of {needed:,} bytes. Replace it.")
    architecture = fields.get("general.architecture")
    pools = fields.get(f"{architecture}.pooling_type") in (PoolingType.MEAN, PoolingType.CLS, PoolingType.LAST)
    task = fields.get(TASK_KEY, "embed" if pools else "generate")
    return Header(fields.get(CONTEXT_KEY) or fields.get(f"{architecture}.context_length"), task, fields.get(RECIPE_KEY))


class _Cursor:
    def __init__(self, data: mmap.mmap, offset: int) -> None:
        self._data = data
        self.offset = offset

    def scalar(self, code: str) -> Any:
        (value,) = struct.unpack_from(f"<{code}", self._data, self.offset)
        self.offset += struct.calcsize(f"<{code}")
        return value

    def string(self) -> str:
        length = self.scalar("Q")
        self.offset += length
        return self._data[self.offset - length : self.offset].decode(errors="replace")

    def value(self, kind: int) -> Any:
        """Arrays are skipped."""
        if kind != _ARRAY:
            return self.string() if kind == _STRING else self.scalar(_SCALARS[kind])
        item_kind, count = self.scalar("I"), self.scalar("Q")
        if item_kind in _SCALARS:
            self.offset += count * struct.calcsize(f"<{_SCALARS[item_kind]}")
        else:
            for _ in range(count):
                self.value(item_kind)
        return None


def _scan(cursor: _Cursor) -> tuple[dict[str, Any], int]:
    """The metadata, and the size that the file must have to hold its tensors."""
    if cursor.scalar("I") < 2:
        raise ValueError("version 1 has another layout, and llama.cpp no longer loads it")
    tensor_count, field_count = cursor.scalar("Q"), cursor.scalar("Q")
    fields = {cursor.string(): cursor.value(cursor.scalar("I")) for _ in range(field_count)}
    end = 0
    for _ in range(tensor_count):
        cursor.string()
        elements = math.prod(cursor.scalar("Q") for _ in range(cursor.scalar("I")))
        kind, offset = cursor.scalar("I"), cursor.scalar("Q")
        # llama.cpp may know tensor types that the gguf package does not; it checks those itself.
        block_elements, block_bytes = GGML_QUANT_SIZES.get(kind, (1, 0))
        end = max(end, offset + elements // block_elements * block_bytes)
    alignment = fields.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    return fields, cursor.offset + -cursor.offset % alignment + end
