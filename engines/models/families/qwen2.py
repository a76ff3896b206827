"""Qwen 2, 3 and 3.5."""

from chatui.engines.models.config import Config
from chatui.engines.models.families.common import (
    Family,
    attention,
    biases,
    decoder,
    experts,
    layer_count,
    layer_types,
    mlp,
)
from chatui.engines.models.families.rope_settings import FULL
from chatui.engines.models.specs import Architecture, DeltaNetSpec, LayerSpec


def qwen2(config: Config) -> Architecture:
    return decoder(config, [attention(config, kind, qkv_bias=True) for kind in _upper_layers_slide(config)])


def qwen3(config: Config) -> Architecture:
    kinds = _upper_layers_slide(config)
    return decoder(config, [attention(config, kind, qk_norm="head", **biases(config)) for kind in kinds])


def qwen3_moe(config: Config) -> Architecture:
    mixer = attention(config, window=_window(config), qk_norm="head", **biases(config))
    sparse = LayerSpec(mixer, None, experts(config, "num_experts_per_tok", config.flag("norm_topk_prob")))
    dense, step = config.items("mlp_only_layers", []), config.count("decoder_sparse_step", 1)
    indices = range(layer_count(config))
    return decoder(config, [LayerSpec(mixer, mlp(config)) if i in dense or (i + 1) % step else sparse for i in indices])


def qwen3_5(config: Config) -> Architecture:
    full = attention(config, partial=True, qk_norm="head", output_gate=True, **biases(config))
    key_heads = config.count("linear_num_key_heads", 16)
    linear = DeltaNetSpec(
        key_heads=key_heads,
        value_heads=config.count("linear_num_value_heads", 32),
        key_size=config.count("linear_key_head_dim", 128),
        value_size=config.count("linear_value_head_dim", 128),
        taps=config.count("linear_conv_kernel_dim", 4),
    )
    config.require(linear.value_heads % key_heads == 0, "linear_num_value_heads", f"a multiple of {key_heads}")
    interval = config.count("full_attention_interval", 4)
    kinds = layer_types(config, lambda index: (index + 1) % interval != 0, "linear_attention")
    return decoder(config, [full if kind == FULL else linear for kind in kinds], norm_offset=1.0)


def _window(config: Config) -> int:
    return config.count("sliding_window", 0) * config.flag("use_sliding_window")


def _upper_layers_slide(config: Config) -> list[str]:
    window, first = _window(config), config.count("max_window_layers", 0)
    return [kind if window else FULL for kind in layer_types(config, lambda index: index >= first)]


_SHARED = {"max_position_embeddings": 32768, "num_key_value_heads": 4}
_WINDOWED = _SHARED | {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
FAMILIES = {
    "qwen2": Family(qwen2, "chatml", _WINDOWED),
    "qwen3": Family(qwen3, "chatml", _WINDOWED | {"head_dim": 128}),
    "qwen3_moe": Family(qwen3_moe, "chatml", _SHARED | {"sliding_window": 4096, "num_experts_per_tok": 8}),
    "qwen3_5_text": Family(qwen3_5, "chatml", {**_SHARED, "head_dim": 256, "partial_rotary_factor": 0.25}),
}
