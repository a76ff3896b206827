"""GLM-4.5 and later: experts that a sigmoid router chooses, beside a shared one. The Flash models add MLA."""

from msgspec.structs import replace

from chatui.engines.formats.gguf.header import Header
from chatui.engines.models.config import ModelConfig
from chatui.engines.models.families.common import attention, decoder, known_layer_types, layer_count, mlp
from chatui.engines.models.families.experts import experts, sigmoid_router
from chatui.engines.models.families.family import ConfigValues, Family, GgufMapping
from chatui.engines.models.families.gguf_helpers import has_weight, weight_size
from chatui.engines.models.families.rope_settings import FULL, PLAIN_ROPE, RopeOptions, read_rope
from chatui.engines.models.specs import Architecture, LatentAttentionSpec, MixerSpec, MlpSpec
from chatui.kernels.layouts import ROW_MULTIPLE
from chatui.kernels.ops import MAX_HEAD_SIZE


def _glm4_moe(config: ModelConfig) -> Architecture:
    qk_norm = "head" if config.flag("use_qk_norm") else None
    rope, has_bias = RopeOptions(allows_partial=True), config.flag("attention_bias")
    return _decoder(config, attention(config, FULL, rope, qk_norm=qk_norm, qkv_bias=has_bias))


def _glm4_moe_lite(config: ModelConfig) -> Architecture:
    config.allow_unused("qk_head_dim")  # The sum of its two parts.
    rope_size = config.count("qk_rope_head_dim", 64, most=MAX_HEAD_SIZE)
    config.require(rope_size % 2 == 0, "qk_rope_head_dim", "even")
    spec = LatentAttentionSpec(
        heads=config.count("num_attention_heads"),
        query_rank=config.count("q_lora_rank", 0),
        latent_size=config.count("kv_lora_rank", 512),
        nope_size=config.count("qk_nope_head_dim", 192),
        rope_size=rope_size,
        value_size=config.count("v_head_dim", 256),
        rope=read_rope(config, rope_size, FULL, PLAIN_ROPE),
        interleaved_rope=config.flag("rope_interleave", True),
        bias=config.flag("attention_bias"),
    )
    if spec.cache.head_size > MAX_HEAD_SIZE:
        config.refuse("latent size", f"{spec.cache.head_size} with its RoPE part (the limit is {MAX_HEAD_SIZE})")
    if spec.latent_size % ROW_MULTIPLE != 0 or spec.value_size % ROW_MULTIPLE != 0:
        config.refuse(
            "head size", f"{spec.value_size} of {spec.latent_size} (both must be multiples of {ROW_MULTIPLE})"
        )
    if any(config.section(key).get("mscale_all_dim") for key in ("rope_parameters", "rope_scaling")):
        config.refuse("RoPE option", "mscale_all_dim")
    return _decoder(config, spec)


def _decoder(config: ModelConfig, mixer: MixerSpec) -> Architecture:
    shared_width = config.count("n_shared_experts", 0) * config.count("moe_intermediate_size")
    routed = experts(config, sigmoid_router(config), shared=MlpSpec(width=shared_width) if shared_width else None)
    count, dense = layer_count(config), config.count("first_k_dense_replace", 0)
    listed = config.items("mlp_layer_types", ["dense" if index < dense else "sparse" for index in range(count)], count)
    kinds = known_layer_types(config, listed, ("sparse", "dense"))
    return decoder(config, [(mixer, mlp(config) if kind == "dense" else routed) for kind in kinds])


def _from_gguf(config: ModelConfig, header: Header) -> ConfigValues:
    return {
        "norm_topk_prob": config.flag("norm_topk_prob"),
        "use_qk_norm": has_weight(header, "blk.0.attn_q_norm"),
        "attention_bias": any(f"blk.0.{name}.bias" in header.tensors for name in ("attn_q", "attn_kv_a_mqa")),
    }


def _lite_from_gguf(config: ModelConfig, header: Header) -> ConfigValues:
    """GGUF calls it `deepseek2`, as it does DeepSeek's own models. Of those, V2 has a softmax router."""
    has_selection_bias = not header.tensors or any(name.endswith("exp_probs_b.bias") for name in header.tensors)
    heads, rope_size = config.count("num_attention_heads"), config.count("rope.dimension_count")
    # Files from before the latent cache, and Ollama's, give a whole head's sizes under the plain keys.
    key_size = config.count("attention.key_length_mla", config.get("head_dim"))
    stated_value_size = config.get("attention.value_length_mla", config.get("attention.value_length"))
    output_width = weight_size(header, "blk.0.attn_output", -1)
    return _from_gguf(config, header) | {
        "expert_gating_func": config.get("expert_gating_func") if has_selection_bias else "softmax",
        "q_lora_rank": config.get("q_lora_rank"),  # If absent, not the default.
        "head_dim": rope_size,
        "qk_rope_head_dim": rope_size,
        "qk_nope_head_dim": key_size - rope_size,
        "v_head_dim": output_width // heads if output_width else stated_value_size,
    }


_DEFAULTS = {"rms_norm_eps": 1e-5, "n_shared_experts": 1, "first_k_dense_replace": 1}
_KEYS = {"expert_shared_count": "n_shared_experts", "leading_dense_block_count": "first_k_dense_replace"}
GLM4_MOE = Family(
    model_type="glm4_moe",
    describe=_glm4_moe,
    template="glm",
    defaults={
        **_DEFAULTS,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "num_experts_per_tok": 8,
        "partial_rotary_factor": 0.5,
    },
    gguf=GgufMapping("glm4moe", _from_gguf, keys=_KEYS),
)
GLM4_MOE_LITE = replace(
    GLM4_MOE,
    model_type="glm4_moe_lite",
    describe=_glm4_moe_lite,
    defaults={
        **_DEFAULTS,
        "max_position_embeddings": 202752,
        "num_experts_per_tok": 4,
        "routed_scaling_factor": 1.8,
        "q_lora_rank": 768,
    },
    gguf=GgufMapping(
        "deepseek2",
        _lite_from_gguf,
        keys=_KEYS | {"attention.q_lora_rank": "q_lora_rank", "attention.kv_lora_rank": "kv_lora_rank"},
        tensors={
            "attn_q_a": "self_attn.q_a_proj",
            "attn_q_a_norm": "self_attn.q_a_layernorm",
            "attn_q_b": "self_attn.q_b_proj",
            "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
            "attn_kv_a_norm": "self_attn.kv_a_layernorm",
            "attn_kv_b": "self_attn.kv_b_proj",
            "attn_k_b": "self_attn.k_b_proj",
            "attn_v_b": "self_attn.v_b_proj",
        },
        aliases=("glm4moelite",),
    ),
)
