"""From a GGUF header to the config.json of the same decoder. Where tensor shapes and metadata differ, shapes win.

This is the part that all families share. Each family's `GgufMapping` adds its own.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from chatui.engines.formats.gguf.header import Header
from chatui.engines.models.architecture import Architecture, Unsupported, read_architecture
from chatui.engines.models.config import ModelConfig
from chatui.engines.models.families import GGUF_FAMILIES
from chatui.engines.models.families.common import MAX_LAYERS, head_size
from chatui.engines.models.families.family import ConfigValues, Family
from chatui.engines.models.families.gguf_helpers import has_weight, mlp_width, weight_size

# A key that is not listed keeps its name, and is refused if it would change the forward pass.
_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.causal": "is_causal",
    "attention.rope_pattern": "no_rope_layers",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "rope.freq_base": "rope_theta",
    "rope.global.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "rope.local.freq_base": "rope_local_base_freq",
}
# The keys under `rope.scaling`.
_ROPE_KEYS = {
    "original_context_length": "original_max_position_embeddings",
    "attn_factor": "attention_factor",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
    "yarn_log_multiplier": "mscale_all_dim",
}
# RoPE settings that GGUF stores as tensors.
ROPE_TENSORS = {
    "rope_freqs.weight": "divisors",
    "rope_factors_short.weight": "short_factor",
    "rope_factors_long.weight": "long_factor",
}
# Keys about other inputs than text, and sizes that matter only if their tensors are there.
_SKIPPED = ("vision.", "audio.", "mm.", "rope.dimension_sections", "rope.mrope", "mrope", "expert_shared_feed")


def gguf_architecture(header: Header, rope_tensors: Mapping[str, list[float]]) -> Architecture:
    """`rope_tensors` holds the values of those `ROPE_TENSORS` that the file has."""
    family, path = gguf_family(header), header.files[0]
    if family is None:
        raise Unsupported([f"unsupported architecture: {_architecture_name(header):.60}"])
    values = _renamed_keys(header, family)
    values["rope_scaling"] = _take_rope_scaling(values, rope_tensors)
    values |= _sizes_and_flags(ModelConfig(values, path), header) | {"model_type": family.model_type}
    if family.gguf.adjust:
        values |= family.gguf.adjust(ModelConfig(values, path), header)
    for key in ("num_attention_heads", "num_key_value_heads"):
        values |= _one_head_count(key, values.get(key))
    values |= _head_and_rotary_size(ModelConfig(values, path))
    return read_architecture(values, path)


def architecture_from_keys(keys: dict[str, Any], path: Path) -> Architecture:
    """Good for estimates only: what a file says through its tensors alone, such as its vocabulary, is missing."""
    return gguf_architecture(Header((path,), keys, {}), {})


def gguf_family(header: Header) -> Family | None:
    return GGUF_FAMILIES.get(_architecture_name(header))


def _architecture_name(header: Header) -> str:
    return str(header.metadata.get("general.architecture"))


def _renamed_keys(header: Header, family: Family) -> ConfigValues:
    prefix, names = f"{_architecture_name(header)}.", {**_KEYS, **family.gguf.keys}
    own = {key.removeprefix(prefix): value for key, value in header.metadata.items() if key.startswith(prefix)}
    return {names.get(key, key): value for key, value in own.items() if key in names or not key.startswith(_SKIPPED)}


def _sizes_and_flags(config: ModelConfig, header: Header) -> ConfigValues:
    stated_width = config.get("feed_forward_length")
    if isinstance(stated_width, list) and stated_width:  # One for each layer.
        stated_width = stated_width[0]
    return {
        # The layers for multi-token prediction come last, and are not part of the decoder.
        "num_hidden_layers": config.count("block_count", most=MAX_LAYERS) - config.count("nextn_predict_layers", 0),
        "vocab_size": weight_size(header, "token_embd", 0) or config.get("vocab_size", 1),
        "intermediate_size": mlp_width(header, 0) or stated_width,
        "tie_word_embeddings": not has_weight(header, "output"),
        "attention_bias": any(name.endswith("attn_output.bias") for name in header.tensors),
        "mlp_bias": "blk.0.ffn_down.bias" in header.tensors,
    }


def _one_head_count(key: str, value: Any) -> ConfigValues:
    """Hybrids list a count for each layer, with 0 for a layer without attention."""
    if isinstance(value, list) and len(set(value) - {0}) == 1:
        return {key: max(value)}
    return {}


def _head_and_rotary_size(config: ModelConfig) -> ConfigValues:
    size = head_size(config)
    rotated = config.count("rope.dimension_count", size)
    return {"head_dim": size, "partial_rotary_factor": rotated / size, "rope.dimension_count": None}


def _take_rope_scaling(values: ConfigValues, rope_tensors: Mapping[str, list[float]]) -> ConfigValues:
    """The config's `rope_scaling`. The keys that it is made from are removed from `values`."""
    stated = {key.split(".")[-1]: values.pop(key) for key in list(values) if key.startswith("rope.scaling.")}
    scaling = {_ROPE_KEYS.get(key, key): value for key, value in stated.items()}
    scaling |= {ROPE_TENSORS[name]: numbers for name, numbers in rope_tensors.items()}
    if factor := values.pop("rope.scale_linear", None):
        scaling["factor"] = factor
    kind = scaling.pop("type", "linear" if scaling.get("factor") else "none")
    if "long_factor" in scaling:
        kind = "longrope"
    elif kind in ("none", "longrope"):
        return {"divisors": scaling.get("divisors")}
    return scaling | {
        "rope_type": kind,
        "mscale": 1.0 if scaling.get("mscale_all_dim") else None,
        "llama_4_scaling_beta": values.pop("attention.temperature_scale", values.pop("rope.scaling_beta", None)),
    }
