"""Gemma 3 and 4."""

from dataclasses import replace
from typing import Any

from chatui.engines.models.config import Config
from chatui.engines.models.families.common import Family, attention, biases, decoder, experts, layer_types, mlp
from chatui.engines.models.families.rope_settings import FULL, SLIDING
from chatui.engines.models.specs import Architecture, AttentionSpec, LayerSpec, MlpSpec


def gemma3(config: Config) -> Architecture:
    scale = config.number("query_pre_attn_scalar", 256) ** -0.5
    mixers = [_attention(config, kind, scale=scale) for kind in _layer_types(config)]
    return decoder(config, mixers, norm_offset=1.0, **_shared(config))


def gemma4(config: Config) -> Architecture:
    kinds = [*_layer_types(config)[:-1], FULL]
    unshared = len(kinds) - config.count("num_kv_shared_layers", 0, most=len(kinds))
    owners = {kind: index for index, kind in enumerate(kinds[:unshared])}
    config.require(owners.keys() == set(kinds), "num_kv_shared_layers", "few enough to leave a layer of each type")
    plain, widens, reuses_keys = mlp(config), config.flag("use_double_wide_mlp"), config.flag("attention_k_eq_v")
    sparse = experts(config, "top_k_experts", True) if config.flag("enable_moe_block") else None
    layers = []
    for index, (kind, sizes) in enumerate(zip(kinds, _attention_sizes(config, kinds), strict=True)):
        mixer = _attention(config, kind, scale=1.0, value_norm=True, **sizes)
        mixer = replace(mixer, values_from_keys=reuses_keys and kind == FULL)
        if index >= owners[kind] and kind in kinds[unshared:]:
            mixer = replace(mixer, cache_of=owners[kind])
        layers.append(
            LayerSpec(mixer, MlpSpec(width=2 * plain.width) if widens and index >= unshared else plain, sparse)
        )
    layer_input_size, vocabulary = config.count("hidden_size_per_layer_input", 0), config.count("vocab_size")
    if layer_input_size and config.count("vocab_size_per_layer_input", vocabulary) != vocabulary:
        config.lacks("per-layer inputs with a vocabulary of their own")
    return decoder(config, layers, layer_input_size=layer_input_size, scales_layers=True, **_shared(config))


def _layer_types(config: Config) -> list[str]:
    pattern = config.count("sliding_window_pattern", 6)
    return layer_types(config, lambda index: (index + 1) % pattern != 0)


def _attention(config: Config, kind: str, **changes: Any) -> AttentionSpec:
    config.get("sliding_window")
    theta = config.number("rope_local_base_freq", 1e4)
    return attention(config, kind, local_theta=theta, qk_norm="head", **biases(config), **changes)


def _attention_sizes(config: Config, kinds: list[str]) -> list[dict[str, int]]:
    """Where a layer's heads differ from the config's; 0 where they do not."""
    if config.get("per_layer_config") is None:
        kv_heads = config.count("num_global_key_value_heads", 0) * config.flag("attention_k_eq_v")
        full = {"head_size": config.count("global_head_dim", 512), "kv_heads": kv_heads}
        return [full if kind == FULL else {} for kind in kinds]
    section = config.section("per_layer_config")
    own = {str(key).lstrip("0") or "0": section.section(key) for key in section.values}
    sizes = {
        key: {"head_size": layer.count("head_dim", 0), "kv_heads": layer.count("num_key_value_heads", 0)}
        for key, layer in own.items()
    }
    for key in (key for layer in own.values() for key in layer.unread()):
        config.lacks(f"{key} for single layers")
    return [sizes.get(str(index), {}) for index in range(len(kinds))]


def _shared(config: Config) -> dict[str, Any]:
    if config.get("use_bidirectional_attention") not in (None, False, "vision"):
        config.lacks("bidirectional attention")
    return {
        "norms": "around",
        "embedding_scale": config.count("hidden_size") ** 0.5,
        "logit_cap": config.number("final_logit_softcapping", 0),
    }


_GEMMA3 = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
    "sliding_window": 4096,
}
_GEMMA4 = _GEMMA3 | {
    "vocab_size": 262144,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}, SLIDING: {}},
}
FAMILIES = {
    "gemma3_text": Family(gemma3, "gemma", _GEMMA3),
    "gemma4_text": Family(
        gemma4, "gemma4", _GEMMA4, {r"(?<=\d\.)experts\.": "mlp.experts.", r"router\.proj": "mlp.gate"}
    ),
}
