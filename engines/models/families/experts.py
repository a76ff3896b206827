"""Mixtures of experts, read from a config."""

from typing import Any

from msgspec.structs import replace

from chatui.engines.models.config import ModelConfig
from chatui.engines.models.specs import ExpertsSpec, RouterSpec
from chatui.kernels.layouts import ROW_MULTIPLE

MAX_EXPERTS = 4096
_GGUF_SIGMOID = 2  # Of `expert_gating_func`.


def experts(
    config: ModelConfig, router: RouterSpec, width_key: str = "moe_intermediate_size", **changes: Any
) -> ExpertsSpec:
    """`changes` are fields of `ExpertsSpec`."""
    other_count = config.get("num_local_experts", config.get("n_routed_experts"))
    count = config.count("num_experts", other_count, most=MAX_EXPERTS)
    config.require(router.top_k <= count, "num_experts_per_tok", f"at most the {count} experts")
    spec = replace(ExpertsSpec(count=count, width=config.count(width_key), router=router), **changes)
    size = spec.latent_size or config.count("hidden_size")
    if spec.width % ROW_MULTIPLE != 0 or size % ROW_MULTIPLE != 0:
        config.refuse("expert size", f"{spec.width} by {size} (both must be multiples of {ROW_MULTIPLE})")
    return spec


def softmax_router(config: ModelConfig, **changes: Any) -> RouterSpec:
    return RouterSpec(top_k=config.count("num_experts_per_tok"), **changes)


def sigmoid_router(config: ModelConfig, selection_bias: bool = True) -> RouterSpec:
    """DeepSeek-V3's, without its limit to some groups of experts."""
    groups = config.count("n_group", 0)
    if groups > 1 and config.count("topk_group", 0) < groups:
        config.refuse("routing", "by groups of experts")
    if config.get("expert_gating_func", _GGUF_SIGMOID) != _GGUF_SIGMOID:
        config.refuse("routing", "by another function than the sigmoid")
    return RouterSpec(
        top_k=config.count("num_experts_per_tok"),
        scoring="sigmoid",
        normalize=config.flag("norm_topk_prob", True),
        scale=config.number("routed_scaling_factor", 1.0),
        selection_bias=selection_bias,
    )
