"""How many bytes one decode step reads, which is what limits its speed."""

from collections.abc import Mapping

from chatui.engines.models.decoder import EMBEDDING, LAYER_EMBEDDING
from chatui.engines.models.specs import Architecture, AttentionSpec


def step_bytes(model: Architecture, matrix_bytes: Mapping[str, int], sixteen_bits: bool, length: int) -> int:
    """With `length` tokens in the cache."""
    experts = next((layer.experts for layer in model.layer_specs if layer.experts), None)

    def share_read(name: str) -> float:
        if name == LAYER_EMBEDDING or (name == EMBEDDING and not model.tied):
            return 0
        return experts.chosen / experts.count if experts and ".experts." in name else 1

    cached = sum(
        2 * mixer.kv_heads * mixer.head_size * min(length, mixer.window or length)
        for mixer in (layer.mixer for layer in model.layer_specs)
        if isinstance(mixer, AttentionSpec)
    )
    return int(sum(size * share_read(name) for name, size in matrix_bytes.items())) + cached * (
        2 if sixteen_bits else 4
    )
