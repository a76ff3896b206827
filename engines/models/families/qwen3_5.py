"""Qwen 3.5 and Qwen3-Next: Gated DeltaNet layers, with gated full attention in every few."""

from msgspec.structs import replace

from chatui.engines.formats.gguf.header import Header
from chatui.engines.models.config import ModelConfig
from chatui.engines.models.families.common import LINEAR, attention, biases, decoder, layer_types
from chatui.engines.models.families.experts import experts, softmax_router
from chatui.engines.models.families.family import ConfigValues, Family, GgufMapping, Multimodal
from chatui.engines.models.families.gguf_helpers import list_layer_types
from chatui.engines.models.families.qwen3 import moe_from_gguf, sparse_or_dense
from chatui.engines.models.families.rope_settings import FULL, RopeOptions
from chatui.engines.models.specs import Architecture, DeltaNetSpec, MixerSpec, MlpSpec


def _dense(config: ModelConfig) -> Architecture:
    return decoder(config, _mixers(config), norm_offset=1.0)


def _moe(config: ModelConfig) -> Architecture:
    router = softmax_router(config, normalize=config.flag("norm_topk_prob", True))
    shared = MlpSpec(width=config.count("shared_expert_intermediate_size", 512))
    routed = experts(config, router, shared=shared, shared_gate=True)
    return decoder(config, zip(_mixers(config), sparse_or_dense(config, routed), strict=True), norm_offset=1.0)


def _mixers(config: ModelConfig) -> list[MixerSpec]:
    rope = RopeOptions(allows_partial=True)
    full = attention(config, FULL, rope, qk_norm="head", output_gate="element", **biases(config))
    key_heads = config.count("linear_num_key_heads", 16)
    linear = DeltaNetSpec(
        key_heads=key_heads,
        value_heads=config.count("linear_num_value_heads", 32),
        key_size=config.count("linear_key_head_dim", 128),
        value_size=config.count("linear_value_head_dim", 128),
        kernel_size=config.count("linear_conv_kernel_dim", 4),
    )
    config.require(linear.value_heads % key_heads == 0, "linear_num_value_heads", f"a multiple of {key_heads}")
    interval = config.count("full_attention_interval", 4)
    kinds = layer_types(config, lambda index: (index + 1) % interval != 0, LINEAR)
    return [full if kind == FULL else linear for kind in kinds]


def _from_gguf(config: ModelConfig, header: Header) -> ConfigValues:
    kinds = list_layer_types(config, lambda index: f"blk.{index}.ssm_a" in header.tensors, LINEAR)
    return {
        "layer_types": kinds if header.tensors else None,  # An estimate from the keys alone goes by the interval.
        "linear_value_head_dim": config.count("ssm.inner_size") // config.count("linear_num_value_heads"),
    }


def _moe_from_gguf(config: ModelConfig, header: Header) -> ConfigValues:
    return _from_gguf(config, header) | moe_from_gguf(config, header)


QWEN3_5 = Family(
    model_type="qwen3_5_text",
    describe=_dense,
    template="chatml",
    may_have_mtp=True,
    defaults={
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
    },
    gguf=GgufMapping(
        "qwen35",
        _from_gguf,
        keys={
            "ssm.conv_kernel": "linear_conv_kernel_dim",
            "ssm.state_size": "linear_key_head_dim",
            "ssm.group_count": "linear_num_key_heads",
            "ssm.time_step_rank": "linear_num_value_heads",
            "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
        },
        tensors={
            "attn_qkv": "linear_attn.in_proj_qkv",
            "attn_gate": "linear_attn.in_proj_z",
            "attn_qkv_gate": "linear_attn.in_proj_qkv_z",
            "ssm_alpha": "linear_attn.in_proj_a",
            "ssm_beta": "linear_attn.in_proj_b",
            "ssm_beta_alpha": "linear_attn.in_proj_b_a",
            "ssm_in": "linear_attn.in_proj_qkvz",
            "ssm_ba": "linear_attn.in_proj_ba",
            "ssm_conv1d": "linear_attn.conv1d",
            "ssm_norm": "linear_attn.norm",
            "ssm_out": "linear_attn.out_proj",
            "ssm_a": "linear_attn.A_log",
            "ssm_dt": "linear_attn.dt_bias",
            "ssm_dt.bias": "linear_attn.dt_bias",
            "nextn.eh_proj": "eh_proj",
            "nextn.enorm": "enorm",
            "nextn.hnorm": "hnorm",
            "nextn.shared_head_norm": "shared_head.norm",
        },
        tiles_value_heads=True,
    ),
    multimodal=Multimodal("qwen3_5", "qwen3_5_text", tied=False),
)
QWEN3_5_MOE = replace(
    QWEN3_5,
    model_type="qwen3_5_moe_text",
    describe=_moe,
    defaults={**QWEN3_5.defaults, "num_key_value_heads": 2, "num_experts_per_tok": 8},
    gguf=replace(QWEN3_5.gguf, architecture="qwen35moe", adjust=_moe_from_gguf),
    multimodal=Multimodal("qwen3_5_moe", "qwen3_5_moe_text", tied=False),
)
QWEN3_NEXT = replace(
    QWEN3_5_MOE,
    model_type="qwen3_next",
    defaults={**QWEN3_5_MOE.defaults, "num_experts_per_tok": 10},
    gguf=replace(QWEN3_5_MOE.gguf, architecture="qwen3next", tiles_value_heads=False),
    multimodal=None,
)
