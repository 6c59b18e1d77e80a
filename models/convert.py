"""Write a checkpoint as a quantized GGUF file."""

import shutil
from pathlib import Path

import gguf
import numpy as np

from .bert import bert_layout, is_bert
from .llama import llama_layout
from .progress import progress_bar
from .spec import ModelError, Quantization

_FILE_TYPES = {
    "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
    "q4_0": gguf.LlamaFileType.MOSTLY_Q4_0,
    "f16": gguf.LlamaFileType.MOSTLY_F16,
}


def convert(folder: Path, target: Path, name: str, quantization: Quantization) -> None:
    layout, weights = (bert_layout if is_bert(folder) else llama_layout)(folder, quantization)
    precision = layout.precision
    size = sum(tensor.size(precision) for tensor in layout.tensors)
    if (free := shutil.disk_usage(target.parent).free) < size:
        raise ModelError(
            f"The quantized model needs {size / 1e6:,.0f} MB and {target.parent} has {free / 1e6:,.0f} MB free. "
            "Free some space, or set HF_HOME to a folder on another disk."
        )

    writer = gguf.GGUFWriter(target, layout.architecture)
    writer.add_name(name)
    writer.add_file_type(_FILE_TYPES[precision])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    layout.describe(writer)
    for tensor in layout.tensors:
        writer.add_tensor_info(
            tensor.name, tensor.stored_shape, np.dtype(np.float32), tensor.size(precision), tensor.encoding(precision)
        )
    for label, values in layout.computed.items():
        writer.add_tensor_info(label, values.shape, values.dtype, values.nbytes)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        verb = "Quantizing" if precision.startswith("q") else "Converting"
        with progress_bar(f"{verb} {name} to {precision}", size) as advance:
            for tensor in layout.tensors:
                values = tensor.change(weights.read(tensor.source))
                writer.write_tensor_data(gguf.quantize(values, tensor.encoding(precision)))
                advance(tensor.size(precision))
        for values in layout.computed.values():
            writer.write_tensor_data(values)
    finally:
        writer.close()
