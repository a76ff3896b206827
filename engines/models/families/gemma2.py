"""Gemma 2: norms around each branch, a window in every other layer, and soft caps on attention and on the logits."""

from chatui.engines.formats.gguf.header import Header
from chatui.engines.models.config import ModelConfig
from chatui.engines.models.families.common import attention, biases, decoder, layer_types
from chatui.engines.models.families.family import ConfigValues, Family, GgufMapping
from chatui.engines.models.families.gemma3 import GEMMA3, gemma_options
from chatui.engines.models.families.gguf_helpers import sliding_layers
from chatui.engines.models.specs import Architecture

_LAYERS_OF_27B = 46


def _describe(config: ModelConfig) -> Architecture:
    config.allow_unused("sliding_window_size")  # A copy of `sliding_window` in the 9B and 27B configs.
    scale, softcap = config.number("query_pre_attn_scalar", 256) ** -0.5, config.number("attn_logit_softcapping", 0)
    kinds = layer_types(config, lambda index: index % 2 == 0)
    blocks = [attention(config, kind, scale=scale, softcap=softcap, **biases(config)) for kind in kinds]
    return decoder(config, blocks, norm_offset=1.0, **gemma_options(config))


def _from_gguf(config: ModelConfig, header: Header) -> ConfigValues:
    """GGUF does not store `query_pre_attn_scalar`. It is the head size, except in the 27B model."""
    scalar = config.count("head_dim", 256)
    if config.count("num_hidden_layers") == _LAYERS_OF_27B:
        scalar = config.count("hidden_size") // config.count("num_attention_heads")
    with_window = config.with_values({"sliding_window": 4096, **config.values})  # The first files lack it.
    return {"query_pre_attn_scalar": scalar, **sliding_layers(with_window, 2)}


GEMMA2 = Family(
    model_type="gemma2",
    describe=_describe,
    template="gemma",
    defaults={
        **GEMMA3.defaults,
        "vocab_size": 256000,
        "max_position_embeddings": 8192,
        "rope_theta": 1e4,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    gguf=GgufMapping("gemma2", _from_gguf, tensors=GEMMA3.gguf.tensors),
)
