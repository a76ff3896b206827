"""LFM2: gated short convolutions in most layers, and attention in the rest.

LFM2-MoE has experts. LFM3 has norms around each branch, sliding-window layers and a gate for each head.
"""

from typing import Any

from msgspec.structs import replace

from chatui.engines.formats.gguf.header import Header
from chatui.engines.models.config import ModelConfig
from chatui.engines.models.families.common import (
    NUMBERED_PROJECTIONS,
    attention,
    biases,
    decoder,
    known_layer_types,
    layer_count,
    layer_types,
    mlp,
)
from chatui.engines.models.families.experts import experts, sigmoid_router
from chatui.engines.models.families.family import ConfigValues, Family, GgufMapping
from chatui.engines.models.families.gguf_helpers import has_weight, list_layer_types, sliding_layers
from chatui.engines.models.families.rope_settings import FULL, SLIDING, RopeOptions
from chatui.engines.models.specs import Architecture, ConvolutionSpec, MixerSpec, MlpSpec
from chatui.kernels.layouts import round_up

_CONV = "conv"


def _lfm2(config: ModelConfig) -> Architecture:
    return decoder(config, _mixers(config), MlpSpec(width=_mlp_width(config)), **_options(config))


def _lfm2_moe(config: ModelConfig) -> Architecture:
    routed = experts(config, sigmoid_router(config, selection_bias=config.flag("use_expert_bias", True)))
    dense = config.count("num_dense_layers", 0)
    layers = [(mixer, mlp(config) if index < dense else routed) for index, mixer in enumerate(_mixers(config))]
    return decoder(config, layers, **_options(config))


def _lfm3(config: ModelConfig) -> Architecture:
    count = layer_count(config)
    usual = [FULL if index % 4 == 2 else SLIDING if index % 4 == 0 and index else _CONV for index in range(count)]
    kinds = known_layer_types(config, config.items("layer_types", usual, count), (FULL, SLIDING, _CONV))
    gate = "head" if config.flag("use_attention_gate", True) else None
    rope = RopeOptions(local_theta=config.number("rope_local_base_freq", 1e4))
    mixers: dict[str, MixerSpec] = {
        kind: attention(config, kind, rope, qk_norm="head", output_gate=gate, **biases(config))
        for kind in (FULL, SLIDING)
    }
    mixers[_CONV] = _convolution(config)
    if not config.flag("use_sandwich_norm", True):
        config.refuse("config option", "use_sandwich_norm switched off")
    return decoder(config, [mixers[kind] for kind in kinds], norms="around", **_options(config))


def _mixers(config: ModelConfig) -> list[MixerSpec]:
    attention_layers = config.items("full_attn_idxs", list(range(layer_count(config))))
    full, convolution = attention(config, qk_norm="head"), _convolution(config)
    kinds = layer_types(config, lambda index: index not in attention_layers, _CONV)
    return [full if kind == FULL else convolution for kind in kinds]


def _convolution(config: ModelConfig) -> ConvolutionSpec:
    return ConvolutionSpec(kernel_size=config.count("conv_L_cache", 3), bias=config.flag("conv_bias"))


def _options(config: ModelConfig) -> dict[str, Any]:
    return {
        "epsilon": config.number("norm_eps", 1e-5),
        "tied": config.flag("tie_embedding", config.flag("tie_word_embeddings")),
    }


def _mlp_width(config: ModelConfig) -> int:
    width = config.count("block_ff_dim", config.get("intermediate_size"))
    multiplier = config.number("block_ffn_dim_multiplier", 0)
    if not config.flag("block_auto_adjust_ff_dim", True):
        return width
    width = 2 * width // 3
    return round_up(int(multiplier * width), config.count("block_multiple_of", 256)) if multiplier else width


def _from_gguf(config: ModelConfig, header: Header) -> ConfigValues:
    kv_heads = config.items("num_key_value_heads", [], config.count("num_hidden_layers"))  # 0 for a convolution.
    return {
        "layer_types": list_layer_types(config, lambda index: not kv_heads[index], _CONV),
        "conv_bias": any(name.endswith("shortconv.conv.bias") for name in header.tensors),
        "norm_eps": config.get("rms_norm_eps"),
        "block_auto_adjust_ff_dim": False,
    }


def _lfm3_from_gguf(config: ModelConfig, header: Header) -> ConfigValues:
    changes, windows = _from_gguf(config, header), sliding_layers(config, 1)
    kinds = zip(changes["layer_types"], windows["layer_types"], strict=True)
    layers = range(config.count("num_hidden_layers"))
    return {
        **changes,
        **windows,
        "layer_types": [kind if kind == _CONV else by_window for kind, by_window in kinds],
        "rope_parameters": {FULL: {}, SLIDING: {}},
        "use_attention_gate": any(has_weight(header, f"blk.{index}.attn_gate") for index in layers),
    }


LFM2 = Family(
    model_type="lfm2",
    describe=_lfm2,
    template="chatml",
    defaults={
        "num_key_value_heads": 8,
        "max_position_embeddings": 128000,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "block_ffn_dim_multiplier": 1.0,
    },
    renames={
        "embedding_norm": "norm",
        r"\.operator_norm": ".input_layernorm",
        r"\.ffn_norm": ".post_attention_layernorm",
        r"(?<=\.[qk]_)layernorm": "norm",
        r"self_attn\.out_proj": "self_attn.o_proj",
        "feed_forward": "mlp",
        "expert_bias": "gate.e_score_correction_bias",
        **NUMBERED_PROJECTIONS,
    },
    gguf=GgufMapping(
        "lfm2",
        _from_gguf,
        keys={"shortconv.l_cache": "conv_L_cache", "leading_dense_block_count": "num_dense_layers"},
        tensors={
            "token_embd_norm": "model.norm",
            "shortconv.conv": "conv.conv",
            "shortconv.in_proj": "conv.in_proj",
            "shortconv.out_proj": "conv.out_proj",
        },
    ),
)
LFM2_MOE = replace(
    LFM2,
    model_type="lfm2_moe",
    describe=_lfm2_moe,
    defaults={**LFM2.defaults, "num_dense_layers": 2, "num_experts_per_tok": 4},
    gguf=replace(LFM2.gguf, architecture="lfm2moe"),
)
LFM3 = replace(
    LFM2,
    model_type="lfm3",
    describe=_lfm3,
    defaults={
        **LFM2.defaults,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "conv_L_cache": 7,
        "sliding_window": 256,
        "rope_parameters": {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5}, SLIDING: {}},
    },
    renames={
        **LFM2.renames,
        r"\.ffn_norm": ".pre_feedforward_layernorm",
        r"self_attn\.gate_proj": "self_attn.g_proj",
        "post_operator_norm": "post_attention_layernorm",
        "post_ffn_norm": "post_feedforward_layernorm",
    },
    gguf=replace(
        LFM2.gguf,
        architecture="lfm3",
        adjust=_lfm3_from_gguf,
        tensors={**LFM2.gguf.tensors, "ffn_norm": "pre_feedforward_layernorm", "attn_gate": "self_attn.g_proj"},
    ),
)
