"""Nemotron-H and Nemotron 3: each layer is one block of Mamba-2, attention without RoPE, an MLP or experts."""

from chatui.engines.formats.gguf.header import Header
from chatui.engines.models.config import ModelConfig
from chatui.engines.models.families.common import (
    LINEAR,
    MAX_LAYERS,
    activation,
    attention,
    decoder,
    known_layer_types,
    mlp,
)
from chatui.engines.models.families.experts import experts, sigmoid_router
from chatui.engines.models.families.family import ConfigValues, Family, GgufMapping
from chatui.engines.models.families.gguf_helpers import mlp_width, weight_size
from chatui.engines.models.families.mamba import GGUF_KEYS, GGUF_TENSORS, mamba, mamba_from_gguf
from chatui.engines.models.families.rope_settings import FULL
from chatui.engines.models.specs import Architecture, ExpertsSpec, MlpSpec, ModuleSpec

_PATTERN = {"M": LINEAR, "*": FULL, "-": "mlp", "E": "moe"}
_MAMBA_KEYS = {
    "mamba_n_heads": "mamba_num_heads",
    "mamba_d_head": "mamba_head_dim",
    "mamba_d_state": "ssm_state_size",
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_proj_bias": "use_bias",
    "time_step_limit": "mamba_dt_limit",
}
# A model without experts still has their keys. The rest are about training, or have no effect in transformers.
_UNUSED = (
    *("n_routed_experts", "num_experts_per_tok", "moe_shared_expert_intermediate_size", "routed_scaling_factor"),
    *("n_shared_experts", "moe_shared_expert_overlap", "rescale_prenorm_residual", "mlp_bias"),
)


def _describe(config: ModelConfig) -> Architecture:
    config.allow_unused(*_UNUSED)
    by_pattern = [_PATTERN.get(letter, letter) for letter in str(config.get("hybrid_override_pattern", ""))]
    listed = config.items("layers_block_type", by_pattern)
    config.require(0 < len(listed) <= MAX_LAYERS, "layers_block_type", f"a list of 1 to {MAX_LAYERS} layers")
    kinds = known_layer_types(config, listed, tuple(_PATTERN.values()))
    mamba_values = {ours: config.get(ours, config.get(theirs)) for ours, theirs in _MAMBA_KEYS.items()}
    modules: dict[str, ModuleSpec] = {
        LINEAR: mamba(config.with_values(mamba_values), config.get("mamba_hidden_act", "silu")),
        FULL: attention(config, rope=None),
    }
    if "mlp" in kinds:
        modules["mlp"] = mlp(config, gated=False, bias=config.flag("mlp_bias"))
    if "moe" in kinds:
        modules["moe"] = _experts(config)
    return decoder(
        config,
        [(modules[kind],) for kind in kinds],
        epsilon=config.number("layer_norm_epsilon", 1e-5),
        activation=activation(config, config.get("mlp_hidden_act", "relu2")),
    )


def _experts(config: ModelConfig) -> ExpertsSpec:
    shared_width = config.count("moe_shared_expert_intermediate_size")
    shared = MlpSpec(width=shared_width, gated=False, bias=config.flag("mlp_bias"))
    latent_size = config.count("moe_latent_size", 0)
    return experts(config, sigmoid_router(config), gated=False, shared=shared, latent_size=latent_size)


def _from_gguf(config: ModelConfig, header: Header) -> ConfigValues:
    """A layer with neither KV heads nor a feed-forward width is Mamba."""
    count = config.count("num_hidden_layers")
    kv_heads, widths = (config.items(key, [], count) for key in ("num_key_value_heads", "feed_forward_length"))
    feed_forward = "moe" if config.get("num_experts_per_tok") else "mlp"
    kinds = [
        FULL if heads else feed_forward if width else LINEAR for heads, width in zip(kv_heads, widths, strict=True)
    ]
    first = kinds.index(feed_forward) if feed_forward in kinds else 0
    return mamba_from_gguf(config, header) | {
        "layers_block_type": kinds,
        "intermediate_size": mlp_width(header, first) or widths[first],
        "moe_latent_size": weight_size(header, f"blk.{first}.ffn_latent_in", 0) or config.get("moe_latent_size"),
        "layer_norm_epsilon": config.get("rms_norm_eps", config.get("attention.layer_norm_epsilon")),
        "norm_topk_prob": config.flag("norm_topk_prob"),
        "rope.dimension_count": None,
    }


NEMOTRON_H = Family(
    model_type="nemotron_h",
    describe=_describe,
    template="chatml",
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 4096,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
    },
    renames={
        r"^backbone\.": "model.",
        r"model\.embeddings": "model.embed_tokens",
        "norm_f": "norm",
        r"(?<=\d\.)norm\.": "input_layernorm.",
        r"mixer\.(?=[qkvo]_proj)": "self_attn.",
        r"mixer\.(?=in_proj|out_proj|conv1d|A_log|D$|dt_bias|norm)": "mamba.",
        r"mixer\.": "mlp.",
    },
    gguf=GgufMapping(
        "nemotron_h",
        _from_gguf,
        keys=GGUF_KEYS
        | {
            "expert_shared_count": "n_shared_experts",
            "expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size",
        },
        tensors=GGUF_TENSORS
        | {
            "ffn_latent_down": "mlp.fc1_latent_proj",
            "ffn_latent_up": "mlp.fc2_latent_proj",
            # The rest are Ollama's.
            "ffn_latent_in": "mlp.fc1_latent_proj",
            "ffn_latent_out": "mlp.fc2_latent_proj",
        },
        aliases=("nemotron_h_moe",),
    ),
    ignores_auto_map=True,
)
