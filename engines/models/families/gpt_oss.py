"""gpt-oss: attention sinks, a short window in every other layer, and experts with biases and a clamped SwiGLU."""

from chatui.engines.formats.gguf.header import Header
from chatui.engines.models.config import ModelConfig
from chatui.engines.models.families.common import attention, biases, decoder, layer_types
from chatui.engines.models.families.experts import experts, softmax_router
from chatui.engines.models.families.family import ConfigValues, Family, GgufMapping
from chatui.engines.models.families.gguf_helpers import sliding_layers, weight_size
from chatui.engines.models.specs import Architecture, SwigluClamp

_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}


def _describe(config: ModelConfig) -> Architecture:
    config.allow_unused("experts_per_token")  # The name in OpenAI's own code, beside transformers'.
    clamp = SwigluClamp(config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0))
    routed = experts(config, softmax_router(config, bias=True), "intermediate_size", bias=True, clamp=clamp)
    kinds = layer_types(config, lambda index: index % 2 == 0)
    return decoder(config, [attention(config, kind, has_sinks=True, **biases(config)) for kind in kinds], routed)


def _from_gguf(config: ModelConfig, header: Header) -> ConfigValues:
    """Older files do not say that YaRN's range is not truncated, and Ollama's not even that it is YaRN."""
    scaling = {key: value for key, value in config.section("rope_scaling").values.items() if value is not None}
    stated_width = config.get("moe_intermediate_size", config.get("intermediate_size"))
    return {
        "rope_scaling": _YARN | scaling | {"rope_type": "yarn"},
        "intermediate_size": weight_size(header, "blk.0.ffn_down_exps", -1) or stated_width,
        "attention_bias": True,
        **sliding_layers(config, 2),
    }


GPT_OSS = Family(
    model_type="gpt_oss",
    describe=_describe,
    template="harmony",
    defaults={
        "head_dim": 64,
        "num_key_value_heads": 8,
        "sliding_window": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "rope_parameters": _YARN,
        "num_experts_per_tok": 4,
        "attention_bias": True,
    },
    renames={
        r"mlp\.router": "mlp.gate",
        r"(?<=experts\.)(gate_up|down)_proj$": r"\1_proj.transposed",
        "_proj_bias": "_proj.bias",
        "gate_up_proj": "gate_up_pairs",  # Its rows alternate between the two.
    },
    gguf=GgufMapping(
        "gpt-oss",
        _from_gguf,
        tensors={
            "attn_sinks.weight": "self_attn.sinks",
            # The rest are Ollama's.
            "attn_sinks": "self_attn.sinks",
            "attn_out": "self_attn.o_proj",
        },
        aliases=("gptoss",),
    ),
)
