"""Gemma 3: norms around each branch, QK-norm, and sliding-window layers with a RoPE base of their own."""

from typing import Any

from chatui.engines.formats.gguf.header import Header
from chatui.engines.models.config import ModelConfig
from chatui.engines.models.families.common import attention, biases, decoder, layer_types
from chatui.engines.models.families.family import ConfigValues, Family, GgufMapping, Multimodal
from chatui.engines.models.families.gguf_helpers import sliding_layers
from chatui.engines.models.families.rope_settings import RopeOptions
from chatui.engines.models.specs import Architecture, AttentionSpec

PERIOD = 6  # Every sixth layer is full attention.
# GGUF does not name a model's size, so the number of layers stands for it, as in llama.cpp.
_LAYERS_OF_1B, _LAYERS_OF_27B = 26, 62
_LONG_CONTEXT = 131072


def _describe(config: ModelConfig) -> Architecture:
    scale = config.number("query_pre_attn_scalar", 256) ** -0.5
    blocks = [gemma_attention(config, kind, scale=scale) for kind in gemma_layer_types(config)]
    return decoder(config, blocks, norm_offset=1.0, **gemma_options(config))


def gemma_layer_types(config: ModelConfig) -> list[str]:
    period = config.count("sliding_window_pattern", PERIOD)
    return layer_types(config, lambda index: (index + 1) % period != 0)


def gemma_attention(config: ModelConfig, kind: str, **changes: Any) -> AttentionSpec:
    config.allow_unused("sliding_window")  # Only sliding layers read it, and there may be none.
    rope = RopeOptions(local_theta=config.number("rope_local_base_freq", 1e4))
    return attention(config, kind, rope, qk_norm="head", **biases(config), **changes)


def gemma_options(config: ModelConfig) -> dict[str, Any]:
    """The arguments of `decoder` that all Gemmas share."""
    if config.get("use_bidirectional_attention") not in (None, False, "vision"):
        config.refuse("attention", "bidirectional")
    return {
        "norms": "around",
        "embedding_scale": config.count("hidden_size") ** 0.5,
        "logit_cap": config.number("final_logit_softcapping", 0),
    }


def _from_gguf(config: ModelConfig, header: Header) -> ConfigValues:
    layers, head_dim = config.count("num_hidden_layers"), config.count("head_dim", 256)
    # GGUF does not store `query_pre_attn_scalar`. It is the head size, except in the 27B model.
    scalar = head_dim
    if layers == _LAYERS_OF_27B:
        scalar = config.count("hidden_size") // config.count("num_attention_heads")
    changes = {"query_pre_attn_scalar": scalar, "head_dim": head_dim, **sliding_layers(config, PERIOD)}

    # Ollama's own files leave out the RoPE scaling of the long-context models, which are 4B and up.
    is_long_context = config.count("max_position_embeddings", 1) >= _LONG_CONTEXT
    if is_long_context and "rope_type" not in config.section("rope_scaling").values:
        changes["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    # They also give the 1B model a logit soft cap that it was not trained with.
    is_from_ollama = "gemma3.rope.local.freq_base" in header.metadata
    if is_from_ollama and layers == _LAYERS_OF_1B:
        changes |= {"final_logit_softcapping": None, "attn_logit_softcapping": None}
    return changes


GEMMA3 = Family(
    model_type="gemma3_text",
    describe=_describe,
    template="gemma",
    defaults={
        "vocab_size": 262208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "rope_theta": 1e6,
        "sliding_window": 4096,
    },
    gguf=GgufMapping("gemma3", _from_gguf, tensors={"ffn_norm": "pre_feedforward_layernorm"}),
    multimodal=Multimodal("gemma3", "gemma3_text", tied=True),
)
