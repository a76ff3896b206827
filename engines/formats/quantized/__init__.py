"""Safetensors that other tools quantized. Each matrix is recognised by its own tensors, so a model may mix formats."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from chatui.engines.core import units
from chatui.engines.formats.lazy_tensor import LazyTensor
from chatui.engines.formats.quantized.gptq_awq import read_gptq_or_awq
from chatui.engines.formats.quantized.mlx import read_mlx
from chatui.engines.formats.quantized.scaled import read_gpt_oss, read_scaled
from chatui.engines.formats.quantized.stored_matrix import Quantized, StoredMatrix
from chatui.engines.formats.safetensors import FLOAT_TYPES, StoredTensor

# By a tensor that is not floats, the name of its module and the reader. The first that matches counts.
_READERS = (
    (re.compile(r"(.*)\.qweight"), ("I32",), read_gptq_or_awq),
    (re.compile(r"(.*)\.weight"), ("U32",), read_mlx),
    (re.compile(r"(.*)_blocks"), ("U8",), read_gpt_oss),
    (re.compile(r"(.*)\.weight(?:_packed)?"), ("F8_E4M3", "U8", "I8", "I32"), read_scaled),
    (re.compile(r"(.*\.experts\.\w+_proj)"), ("F8_E4M3",), read_scaled),
)
# For engines that quantize the activations or the KV cache in the same format.
_ACTIVATION_SCALES = re.compile(r".*\.(input_(global_)?scale|input_zero_point|activation_scale|(k|v|kv|q|prob)_scale)")
_NOTABLE_GROWTH = 1.1


class QuantizedFolder(NamedTuple):
    name: str
    """Of the format that holds the most weights."""
    entries: dict[str, LazyTensor]
    notices: tuple[str, ...]


def take_quantized(tensors: dict[str, StoredTensor], config: Mapping[str, Any]) -> QuantizedFolder | None:
    """The tensors of the matrices that it reads are taken out of `tensors`."""
    stored_bytes = _total_bytes(tensors)
    found: dict[str, Quantized] = {}
    for name, tensor in [(name, tensor) for name, tensor in tensors.items() if tensor.dtype not in FLOAT_TYPES]:
        for pattern, dtypes, read in _READERS:
            if (module := pattern.fullmatch(name)) and tensor.dtype in dtypes and name in tensors:
                found[f"{module[1]}.weight"] = read(StoredMatrix(tensors, name, module[1]), config)
    if not found:
        return None
    floats = _total_bytes(tensors)
    for name in [name for name in tensors if _ACTIVATION_SCALES.fullmatch(name)]:
        del tensors[name]
    sizes: Counter[str] = Counter()
    for matrix in found.values():
        sizes[matrix.format] += matrix.entry.packed_bytes
    notices = sorted({matrix.notice for matrix in found.values() if matrix.notice})
    if sizes.total() > _NOTABLE_GROWTH * (stored_bytes - floats):
        notices.append(
            f"The weights take {units.size(sizes.total() + floats)} in memory instead of {units.size(stored_bytes)}, "
            "since the nearest layout has wider scales, or more of them."
        )
    entries = {name: matrix.entry for name, matrix in found.items()}
    return QuantizedFolder(max(sizes, key=sizes.__getitem__), entries, tuple(notices))


def _total_bytes(tensors: Mapping[str, StoredTensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())
