"""LFM2: gated short convolutions in most layers, and attention in the rest."""

from chatui.engines.formats.gguf.header import Header
from chatui.engines.models.config import ModelConfig
from chatui.engines.models.families.common import attention, decoder, layer_count, layer_types
from chatui.engines.models.families.family import ConfigValues, Family, GgufMapping
from chatui.engines.models.families.gguf_helpers import list_layer_types
from chatui.engines.models.families.rope_settings import FULL
from chatui.engines.models.specs import Architecture, ConvolutionSpec, MlpSpec
from chatui.kernels.layouts import round_up

_CONV = "conv"


def _describe(config: ModelConfig) -> Architecture:
    attention_layers = config.items("full_attn_idxs", list(range(layer_count(config))))
    full = attention(config, qk_norm="head")
    convolution = ConvolutionSpec(kernel_size=config.count("conv_L_cache", 3), bias=config.flag("conv_bias"))
    kinds = layer_types(config, lambda index: index not in attention_layers, _CONV)
    return decoder(
        config,
        [full if kind == FULL else convolution for kind in kinds],
        MlpSpec(width=_mlp_width(config)),
        epsilon=config.number("norm_eps", 1e-5),
        tied=config.flag("tie_embedding", config.flag("tie_word_embeddings")),
    )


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


LFM2 = Family(
    model_type="lfm2",
    describe=_describe,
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
        "operator_norm": "input_layernorm",
        "ffn_norm": "post_attention_layernorm",
        r"(?<=\.[qk]_)layernorm": "norm",
        r"self_attn\.out_proj": "self_attn.o_proj",
        r"feed_forward\.w1": "mlp.gate_proj",
        r"feed_forward\.w3": "mlp.up_proj",
        r"feed_forward\.w2": "mlp.down_proj",
    },
    gguf=GgufMapping(
        "lfm2",
        _from_gguf,
        keys={"shortconv.l_cache": "conv_L_cache"},
        tensors={
            "token_embd_norm": "model.norm",
            "shortconv.conv": "conv.conv",
            "shortconv.in_proj": "conv.in_proj",
            "shortconv.out_proj": "conv.out_proj",
        },
    ),
)
