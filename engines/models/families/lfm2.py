"""LFM2, whose layers are mostly short convolutions."""

from chatui.engines.models.config import Config
from chatui.engines.models.families.common import Family, attention, decoder, layer_count, layer_types
from chatui.engines.models.families.rope_settings import FULL
from chatui.engines.models.specs import Architecture, ConvolutionSpec, MlpSpec
from chatui.kernels.layouts import round_up


def lfm2(config: Config) -> Architecture:
    attending = config.items("full_attn_idxs", list(range(layer_count(config))))
    full = attention(config, qk_norm="head")
    convolution = ConvolutionSpec(taps=config.count("conv_L_cache", 3), bias=config.flag("conv_bias"))
    return decoder(
        config,
        [full if kind == FULL else convolution for kind in layer_types(config, lambda i: i not in attending, "conv")],
        MlpSpec(width=_mlp_width(config)),
        epsilon=config.number("norm_eps", 1e-5),
        tied=config.flag("tie_embedding", config.flag("tie_word_embeddings")),
    )


def _mlp_width(config: Config) -> int:
    width = config.count("block_ff_dim", config.get("intermediate_size"))
    multiplier = config.number("block_ffn_dim_multiplier", 0)
    if not config.flag("block_auto_adjust_ff_dim", True):
        return width
    width = 2 * width // 3
    return round_up(int(multiplier * width), config.count("block_multiple_of", 256)) if multiplier else width


_DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "block_ffn_dim_multiplier": 1.0,
}
_RENAMES = {
    "embedding_norm": "norm",
    "operator_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    r"(?<=\.[qk]_)layernorm": "norm",
    r"self_attn\.out_proj": "self_attn.o_proj",
    r"feed_forward\.w1": "mlp.gate_proj",
    r"feed_forward\.w3": "mlp.up_proj",
    r"feed_forward\.w2": "mlp.down_proj",
}
FAMILIES = {"lfm2": Family(lfm2, "chatml", _DEFAULTS, _RENAMES)}
