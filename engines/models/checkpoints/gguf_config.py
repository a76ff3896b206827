"""From a GGUF header to the config that describes the same decoder. Tensor shapes count for more than metadata."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from chatui.engines.formats.gguf.header import Header
from chatui.engines.models.architecture import Architecture, Unsupported, read_architecture
from chatui.engines.models.config import Config
from chatui.engines.models.families import FAMILIES
from chatui.engines.models.families.common import MAX_LAYERS, Family
from chatui.engines.models.families.rope_settings import FULL, SLIDING

Values = dict[str, Any]

# GGUF's name for a key: the config's. A key that is not listed keeps its name, and is refused if it changes the maths.
_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.causal": "is_causal",
    "attention.scale": "attention_multiplier",
    "attention.rope_pattern": "no_rope_layers",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    **dict.fromkeys(("rope.freq_base", "rope.global.freq_base"), "rope_theta"),
    **dict.fromkeys(("rope.freq_base_swa", "rope.local.freq_base"), "rope_local_base_freq"),
}
_ROPE_KEYS = {
    "original_context_length": "original_max_position_embeddings",
    **dict.fromkeys(("attn_factor", "yarn_attn_factor"), "attention_factor"),
    **{f"yarn_{key}": key for key in ("beta_fast", "beta_slow", "truncate")},
    "yarn_log_multiplier": "mscale_all_dim",
}
ROPE_TENSORS = {
    "rope_freqs.weight": "divisors",
    "rope_factors_short.weight": "short_factor",
    "rope_factors_long.weight": "long_factor",
}
# Keys about other inputs than text, and sizes that matter only if their tensors are there.
_SKIPPED = ("vision.", "audio.", "mm.", "rope.dimension_sections", "rope.mrope", "mrope", "expert_shared_feed")


def gguf_architecture(header: Header, rope_tensors: Mapping[str, list[float]]) -> Architecture:
    """`rope_tensors` holds the values of `ROPE_TENSORS` that the file has."""
    return read_architecture(_translate(header, rope_tensors), header.files[0])


def architecture_from_keys(keys: Values, path: Path) -> Architecture:
    """Good for estimates only: what a file says through its tensors alone, such as its vocabulary, is missing."""
    return gguf_architecture(Header((path,), keys, {}), {})


def gguf_family(header: Header) -> Family | None:
    known = _ARCHITECTURES.get(str(header.metadata.get("general.architecture")))
    return FAMILIES[known[0]] if known else None


def _translate(header: Header, rope_tensors: Mapping[str, list[float]]) -> Values:
    name, tensors = str(header.metadata.get("general.architecture")), header.tensors
    if name not in _ARCHITECTURES:
        raise Unsupported([f"it has no {name:.60} architecture"])
    family, adjust = _ARCHITECTURES[name]
    own = {key.removeprefix(f"{name}."): value for key, value in header.metadata.items() if key.startswith(f"{name}.")}
    config = {_KEYS.get(key, key): value for key, value in own.items() if not key.startswith(_SKIPPED)}
    checked = Config(config, header.files[0])
    blocks = checked.count("block_count", most=MAX_LAYERS)
    config |= {
        "model_type": family,
        "num_hidden_layers": blocks - checked.count("nextn_predict_layers", 0),
        "vocab_size": _size(header, "token_embd", 0) or config.get("vocab_size", 1),
        "intermediate_size": _size(header, "blk.0.ffn_down", -1) or _first(config.get("feed_forward_length")),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": any(name.endswith("attn_output.bias") for name in tensors),
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "rope_scaling": _rope_scaling(config, rope_tensors),
    }
    if adjust:
        config |= adjust(Config(config, header.files[0]), header)
    for key in ("num_attention_heads", "num_key_value_heads"):  # A layer without attention counts 0.
        if isinstance(config.get(key), list) and len(set(config[key]) - {0}) == 1:
            config[key] = max(config[key])
    checked = Config(config, header.files[0])
    size = checked.count("head_dim", checked.count("hidden_size") // checked.count("num_attention_heads") or 1)
    rotated = checked.count("rope.dimension_count", size)
    return config | {"head_dim": size, "partial_rotary_factor": rotated / size, "rope.dimension_count": None}


def _rope_scaling(config: Values, rope_tensors: Mapping[str, list[float]]) -> Values:
    stated = {key.split(".")[-1]: config.pop(key) for key in list(config) if key.startswith("rope.scaling.")}
    scaling = {_ROPE_KEYS.get(key, key): value for key, value in stated.items()}
    scaling |= {ROPE_TENSORS[name]: values for name, values in rope_tensors.items()}
    if factor := config.pop("rope.scale_linear", None):
        scaling["factor"] = factor
    kind = scaling.pop("type", "linear" if scaling.get("factor") else "none")
    if "long_factor" not in scaling and kind in ("none", "longrope"):
        return {"divisors": scaling.get("divisors")}
    return scaling | {
        "rope_type": "longrope" if "long_factor" in scaling else kind,
        "mscale": 1.0 if scaling.get("mscale_all_dim") else None,
        "llama_4_scaling_beta": config.pop("attention.temperature_scale", None),
    }


def _size(header: Header, name: str, axis: int) -> int | None:
    tensor = header.tensors.get(f"{name}.weight")
    return tensor.shape[axis] if tensor else None


def _first(per_layer: Any) -> Any:
    return per_layer[0] if isinstance(per_layer, list) and per_layer else per_layer


def _layer_types(config: Config, is_other: Callable[[int], bool], other: str) -> list[str]:
    return [other if is_other(index) else FULL for index in range(config.count("num_hidden_layers"))]


def _windows(config: Config, period: int) -> Values:
    key = "attention.sliding_window_pattern"
    if isinstance(config.get(key), list):
        kinds = _layer_types(config, config.items(key, [], config.count("num_hidden_layers")).__getitem__, SLIDING)
    else:
        period = config.count(key, period) if config.get("sliding_window") else 1
        kinds = _layer_types(config, lambda index: (index + 1) % period != 0, SLIDING)
    return {"layer_types": kinds, key: None}


def _llama(config: Config, header: Header) -> Values:
    return {"model_type": "mistral"} if config.get("sliding_window") else {}


def _granite(config: Config, header: Header) -> Values:
    rotates = [header.metadata.get("granite.rope.scaling.finetuned", True), *config.items("no_rope_layers", [])]
    return {"no_rope_layers": not all(rotates)}  # Refused if true.


def _qwen3_moe(config: Config, header: Header) -> Values:
    dense = [i for i in range(config.count("num_hidden_layers")) if _size(header, f"blk.{i}.ffn_down", 0)]
    width = _size(header, f"blk.{min(dense, default=0)}.ffn_down", -1)
    return {"norm_topk_prob": True, "mlp_only_layers": dense, "intermediate_size": width}


def _olmo(config: Config, header: Header) -> Values:
    if not config.get("sliding_window"):
        return {}
    parameters = {FULL: {}, SLIDING: {"rope_theta": config.get("rope_local_base_freq", config.get("rope_theta"))}}
    return {"model_type": "olmo3", "rope_parameters": parameters, "rope_local_base_freq": None, **_windows(config, 4)}


def _gemma3(config: Config, header: Header) -> Values:
    by_width = config.count("hidden_size") // config.count("num_attention_heads")
    scalar = by_width if config.count("num_hidden_layers") == 62 else config.count("head_dim", 256)
    changes = {"query_pre_attn_scalar": scalar, "head_dim": config.count("head_dim", 256), **_windows(config, 6)}
    # Ollama's own files leave out the scaling of the long-context models.
    if (
        config.count("max_position_embeddings", 1) >= 131072
        and "rope_type" not in config.section("rope_scaling").values
    ):
        changes["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    # They also give the 1B model a cap on its logits that it was not trained with.
    if "gemma3.rope.local.freq_base" in header.metadata and config.count("num_hidden_layers") == 26:
        changes |= {"final_logit_softcapping": None, "attn_logit_softcapping": None}
    return changes


def _gemma4(config: Config, header: Header) -> Values:
    changes, count = _windows(config, 6), config.count("num_hidden_layers")
    kinds, kv_heads = changes["layer_types"], config.get("num_key_value_heads")
    kv_heads = config.items("num_key_value_heads", [], count) if isinstance(kv_heads, list) else [kv_heads] * count
    sizes = {FULL: config.count("head_dim"), SLIDING: config.count("attention.key_length_swa")}
    is_partial = config.count("rope.dimension_count_swa", sizes[SLIDING]) != sizes[SLIDING]
    return changes | {
        "per_layer_config": {
            str(i): {"head_dim": sizes[kinds[i]], "num_key_value_heads": kv_heads[i]} for i in range(count)
        },
        "num_key_value_heads": kv_heads[0],
        "rope_parameters": {FULL: {}, SLIDING: {}},
        "rope.dimension_count_swa": is_partial,
        "hidden_size_per_layer_input": config.get("hidden_size_per_layer_input"),
        "attention_k_eq_v": FULL in kinds and not _size(header, f"blk.{kinds.index(FULL)}.attn_v", 0),
        "use_double_wide_mlp": _size(header, f"blk.{count - 1}.ffn_down", -1)
        not in (None, config.get("intermediate_size")),
        "enable_moe_block": bool(config.get("num_experts")),
        "top_k_experts": config.get("num_experts_per_tok"),
        "num_experts_per_tok": None,
    }


def _qwen3_5(config: Config, header: Header) -> Values:
    recurrent = _layer_types(config, lambda i: f"blk.{i}.ssm_a" in header.tensors, "linear_attention")
    return {
        "layer_types": recurrent if header.tensors else None,
        "linear_value_head_dim": config.count("ssm.inner_size") // config.count("linear_num_value_heads"),
    }


def _lfm2(config: Config, header: Header) -> Values:
    kv_heads = config.items("num_key_value_heads", [], config.count("num_hidden_layers"))
    return {
        "layer_types": _layer_types(config, lambda index: not kv_heads[index], "conv"),
        "conv_bias": any(name.endswith("shortconv.conv.bias") for name in header.tensors),
        "norm_eps": config.get("rms_norm_eps"),
        "block_auto_adjust_ff_dim": False,
    }


# By `general.architecture`: the family, and what else its config needs.
_ARCHITECTURES: dict[str, tuple[str, Callable[[Config, Header], Values] | None]] = {
    **{name: (name, None) for name in ("qwen2", "qwen3", "smollm3", "phi3")},
    "granite": ("granite", _granite),
    "llama": ("llama", _llama),
    "mistral3": ("ministral3", None),
    "qwen3moe": ("qwen3_moe", _qwen3_moe),
    "qwen35": ("qwen3_5_text", _qwen3_5),
    "olmo2": ("olmo2", _olmo),
    "gemma3": ("gemma3_text", _gemma3),
    "gemma4": ("gemma4_text", _gemma4),
    "lfm2": ("lfm2", _lfm2),
}
