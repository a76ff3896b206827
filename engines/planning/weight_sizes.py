"""The bytes of a native model's matrices: in all, on each side of a split, and read by one decode step."""

import math
from collections.abc import Mapping

from chatui.engines.models.allocator import ShapeRecorder
from chatui.engines.models.specs import Architecture, AttentionSpec, LatentAttentionSpec
from chatui.engines.planning.profile import SHORT_CHAT_TOKENS, Sizes, WeightBytes
from chatui.engines.quantization.bit_widths import bit_widths, head_name, layer_of, share_read


def weight_sizes(arch: Architecture, tensor_info: ShapeRecorder, quant: str) -> Sizes:
    shapes, packed = tensor_info.matrices, tensor_info.packed_bytes
    if quant != tensor_info.stored_quant:
        widths = bit_widths(arch, shapes, quant)
        packed = {name: int(math.prod(shapes[name]) * width.bits_per_weight / 8) for name, width in widths.items()}

    def with_floats_in(float_bytes: int) -> WeightBytes:
        matrices = {name: packed.get(name) or math.prod(shape) * float_bytes for name, shape in shapes.items()}
        layers, experts = [0] * arch.layers, [0] * arch.layers
        routed = {name: size for name, size in matrices.items() if _is_routed_expert(arch, name)}
        for name, size in routed.items():
            experts[layer_of(name) or 0] += size
        for name, size in matrices.items():
            if (layer := layer_of(name)) is not None:
                layers[min(layer, arch.layers - 1)] += size  # The MTP head goes where the last layer does.
        return WeightBytes(
            total=sum(matrices.values()),
            per_token=step_bytes(arch, matrices, float_bytes == 2, SHORT_CHAT_TOKENS),
            head=matrices[head_name(arch)],
            layers=tuple(layers),
            experts=tuple(experts) if routed else (),
            experts_per_token=int(sum(size * share_read(arch, name) for name, size in routed.items())),
        )

    return Sizes(with_floats_in(4), with_floats_in(2))


def _is_routed_expert(arch: Architecture, name: str) -> bool:
    """Of the decoder, and not of the MTP head."""
    return ".experts." in name and layer_of(name) != arch.layers


def is_on_gpu(arch: Architecture, name: str, gpu_layers: int, cpu_experts: int = 0) -> bool:
    """In a split, the GPU has the last layers and the head, but not the routed experts of the first `cpu_experts`.

    An untied embedding table stays on the CPU.
    """
    if (layer := layer_of(name)) is not None:
        return layer >= arch.layers - gpu_layers and not (layer < cpu_experts and _is_routed_expert(arch, name))
    return name == head_name(arch)


def step_bytes(arch: Architecture, matrix_bytes: Mapping[str, int], bf16: bool, length: int, int8: bool = False) -> int:
    """What one decode step reads with `length` tokens in the KV cache, which is what limits its speed."""
    weights = sum(size * share_read(arch, name) for name, size in matrix_bytes.items())
    caches = [spec.cache for _, spec in arch.modules(AttentionSpec)]
    caches += [spec.cache for _, spec in arch.modules(LatentAttentionSpec)]
    cached = sum(spec._replace(int8=int8).token_bytes(bf16) * min(length, spec.window or length) for spec in caches)
    return int(weights) + cached
