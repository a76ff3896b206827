"""Granite: Llama with multipliers on the embedding, the attention scores, the residual branches and the logits.

The hybrids of Granite 4 have Mamba-2 in most layers, and may have experts beside the MLP.
"""

from typing import Any

from msgspec.structs import replace

from chatui.engines.formats.gguf.header import Header
from chatui.engines.models.config import ModelConfig
from chatui.engines.models.families.common import LINEAR, attention, biases, decoder, layer_types, mlp
from chatui.engines.models.families.experts import experts, softmax_router
from chatui.engines.models.families.family import ConfigValues, Family, GgufMapping
from chatui.engines.models.families.gguf_helpers import list_layer_types, weight_size
from chatui.engines.models.families.mamba import GGUF_KEYS, GGUF_TENSORS, mamba, mamba_from_gguf
from chatui.engines.models.families.rope_settings import FULL
from chatui.engines.models.specs import Architecture, AttentionSpec, ExpertsSpec, MlpSpec


def _describe(config: ModelConfig) -> Architecture:
    return decoder(config, _attention(config), mlp(config, bias=config.flag("mlp_bias")), **_multipliers(config))


def _hybrid(config: ModelConfig) -> Architecture:
    full = _attention(config)
    if config.get("position_embedding_type") != "rope":
        full = replace(full, rope=None)
    recurrent = mamba(config, config.get("hidden_act", "silu"))
    feed_forward: MlpSpec | ExpertsSpec = MlpSpec(width=config.count("shared_intermediate_size", 1024))
    config.allow_unused("num_experts_per_tok")
    if config.count("num_local_experts", 0):
        feed_forward = experts(config, softmax_router(config), "intermediate_size", shared=feed_forward)
    mixers = [full if kind == FULL else recurrent for kind in layer_types(config, lambda _: True, LINEAR)]
    return decoder(config, mixers, feed_forward, **_multipliers(config))


def _attention(config: ModelConfig) -> AttentionSpec:
    return attention(config, scale=config.number("attention_multiplier", 1.0), **biases(config))


def _multipliers(config: ModelConfig) -> dict[str, Any]:
    return {
        "embedding_scale": config.number("embedding_multiplier", 1.0),
        "residual_scale": config.number("residual_multiplier", 1.0),
        "logit_scale": 1 / config.number("logits_scaling", 1.0),
    }


def _from_gguf(config: ModelConfig, header: Header) -> ConfigValues:
    """llama.cpp takes `finetuned = false` to mean no RoPE. `_describe` never reads the result, so true is refused."""
    has_rope = [header.metadata.get("granite.rope.scaling.finetuned", True), *config.items("no_rope_layers", [])]
    return {"no_rope_layers": not all(has_rope)}


def _hybrid_from_gguf(config: ModelConfig, header: Header) -> ConfigValues:
    kv_heads = config.items("num_key_value_heads", [], config.count("num_hidden_layers"))  # 0 for Mamba.
    count, width = config.get("num_experts", 0), config.get("intermediate_size")
    shared_width = weight_size(header, "blk.0.ffn_down_shexp", -1) or config.get("shared_intermediate_size")
    has_rope = header.metadata.get("granitehybrid.rope.scaling.finetuned", True)
    return mamba_from_gguf(config, header) | {
        "layer_types": list_layer_types(config, lambda index: not kv_heads[index], LINEAR),
        "position_embedding_type": "rope" if has_rope else "nope",
        "num_local_experts": count,
        "shared_intermediate_size": shared_width if count else width,
    }


GRANITE = Family(
    model_type="granite",
    describe=_describe,
    template="granite",
    gguf=GgufMapping(
        "granite",
        _from_gguf,
        keys={
            "attention.scale": "attention_multiplier",
            "embedding_scale": "embedding_multiplier",
            "residual_scale": "residual_multiplier",
            "logit_scale": "logits_scaling",
        },
        permutes_qk=True,
    ),
)
GRANITE_HYBRID = replace(
    GRANITE,
    model_type="granitemoehybrid",
    describe=_hybrid,
    defaults={"num_local_experts": 8, "num_experts_per_tok": 2},
    renames={
        r"block_sparse_moe\.router(\.layer)?": "mlp.gate",
        r"block_sparse_moe(\.experts)?": "mlp.experts",
        "shared_mlp": "mlp",
        "input_linear": "gate_up_proj",
        "output_linear": "down_proj",
    },
    gguf=GgufMapping(
        "granitehybrid",
        _hybrid_from_gguf,
        keys={**GRANITE.gguf.keys, **GGUF_KEYS, "expert_shared_feed_forward_length": "shared_intermediate_size"},
        tensors=GGUF_TENSORS,
        permutes_qk=True,
    ),
)
