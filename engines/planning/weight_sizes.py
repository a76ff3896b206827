"""The bytes of a native model's matrices: in all, on each side of a split, and read by one decode step."""

import math
import re
from collections.abc import Mapping

from chatui.engines.models.allocator import ShapeRecorder
from chatui.engines.models.decoder import EMBEDDING, HEAD, LAYER_EMBEDDING
from chatui.engines.models.specs import Architecture, AttentionSpec, ExpertsSpec, LatentAttentionSpec
from chatui.engines.planning.profile import SHORT_CHAT_TOKENS, WeightBytes
from chatui.engines.quantization.packing import BITS_PER_WEIGHT, precision_of

_LAYER = re.compile(r"\.layers\.(\d+)\.")


def weight_bytes(arch: Architecture, tensor_info: ShapeRecorder, quant: str, bf16: bool) -> WeightBytes:
    matrices = {name: _matrix_bytes(tensor_info, name, quant, bf16) for name in tensor_info.matrices}
    layers = [0] * arch.layers
    for name, size in matrices.items():
        if (layer := _layer_of(name)) is not None:
            layers[min(layer, arch.layers - 1)] += size  # The MTP head goes where the last layer does.
    return WeightBytes(
        total=sum(matrices.values()),
        per_token=step_bytes(arch, matrices, bf16, SHORT_CHAT_TOKENS),
        head=matrices[_head_name(arch)],
        layers=tuple(layers),
    )


def is_on_gpu(arch: Architecture, name: str, gpu_layers: int) -> bool:
    """In a split, the GPU has the last layers and the head. An untied embedding table stays on the CPU."""
    if (layer := _layer_of(name)) is not None:
        return layer >= arch.layers - gpu_layers
    return name == _head_name(arch)


def step_bytes(arch: Architecture, matrix_bytes: Mapping[str, int], bf16: bool, length: int, int8: bool = False) -> int:
    """What one decode step reads with `length` tokens in the KV cache, which is what limits its speed."""
    experts = next((spec for _, spec in arch.modules(ExpertsSpec)), None)
    lookup_tables = (LAYER_EMBEDDING,) if arch.tied else (LAYER_EMBEDDING, EMBEDDING)
    weights = 0.0
    for name, size in matrix_bytes.items():
        if _layer_of(name) == arch.layers:  # The MTP head runs only for drafts.
            continue
        if experts and ".experts." in name:
            weights += size * experts.router.top_k / experts.count
        elif name not in lookup_tables:
            weights += size
    caches = [spec.cache for _, spec in arch.modules(AttentionSpec)]
    caches += [spec.cache for _, spec in arch.modules(LatentAttentionSpec)]
    cached = sum(spec._replace(int8=int8).token_bytes(bf16) * min(length, spec.window or length) for spec in caches)
    return int(weights) + cached


def _matrix_bytes(tensor_info: ShapeRecorder, name: str, quant: str, bf16: bool) -> int:
    is_as_stored = quant == tensor_info.stored_quant
    if is_as_stored and name in tensor_info.packed_bytes:
        return tensor_info.packed_bytes[name]
    precision = "none" if is_as_stored else precision_of(name, quant)
    bits = BITS_PER_WEIGHT.get(precision, 16 if bf16 else 32)
    return int(math.prod(tensor_info.matrices[name]) * bits / 8)


def _layer_of(name: str) -> int | None:
    found = _LAYER.search(name)
    return int(found[1]) if found else None


def _head_name(arch: Architecture) -> str:
    return EMBEDDING if arch.tied else HEAD
