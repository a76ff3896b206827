"""Writes the small random models as GGUF files, the way llama.cpp's converter does, with the `gguf` package's names."""

import json

import gguf
import numpy as np
import pytest

from support.families import FULL, SLIDING, rope, save_case
from support.scripted import END, VOCAB_SIZE, byte_backend

Types = gguf.GGMLQuantizationType
_YARN = {"factor": 8.0, "original_max_position_embeddings": 32}
_NO_WINDOW = {"use_sliding_window": False}
# Case: its architecture in GGUF, and the changes that leave out what GGUF cannot state.
GGUF_CASES = {
    "llama": ("llama", {}),
    "llama-tied-linear": ("llama", {}),
    "llama3": ("llama", {}),
    "ministral3": ("mistral3", rope("yarn", **_YARN, mscale=1.0, mscale_all_dim=0.5, llama_4_scaling_beta=0.4)),
    "qwen2": ("qwen2", _NO_WINDOW | rope("yarn", **_YARN)),
    "qwen3": ("qwen3", _NO_WINDOW | rope("default") | {"attention_bias": False}),
    "qwen3_moe": ("qwen3moe", {}),
    "smollm3": ("smollm3", _NO_WINDOW | {"mlp_bias": False, "attention_bias": False}),
    "granite": ("granite", {}),
    "phi3-longrope": ("phi3", {}),
    "olmo2": ("olmo2", {"attention_bias": False}),
    "olmo3": ("olmo2", {}),
    "gemma3": ("gemma3", {"query_pre_attn_scalar": 32, "attention_bias": False}),
    "gemma4": ("gemma4", {"attention_bias": False}),
    "gemma4-experts": ("gemma4", {"attention_bias": False}),
    "qwen3_5": ("qwen35", {}),
    "lfm2": ("lfm2", {"conv_bias": False}),
}
_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "conv_L_cache": "shortconv.l_cache",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}


def vocabulary_keys():
    ids = byte_backend().get_vocab()
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": sorted(ids, key=ids.get),
        "tokenizer.ggml.token_type": [1] * 256 + [3] * (VOCAB_SIZE - 256),
        "tokenizer.ggml.merges": ["no such"],
        "tokenizer.ggml.eos_token_id": END,
    }


def smollm_vocabulary_keys(folder):
    stored = json.loads((folder / "tokenizer.json").read_bytes())
    ids = stored["model"]["vocab"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": sorted(ids, key=ids.get),
        "tokenizer.ggml.token_type": [3 if index < len(stored["added_tokens"]) else 1 for index in range(len(ids))],
        "tokenizer.ggml.merges": stored["model"]["merges"],
    }


def write_gguf(path, keys, tensors, quant=None, **split):
    """With `quant`, the large matrices take that block type. A key whose value is None is left out."""
    writer = gguf.GGUFWriter(path, keys["general.architecture"], **split)
    for key, value in keys.items():
        if value is not None and key != "general.architecture":
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, values in tensors.items():
        if quant and values.ndim > 1 and values.shape[-1] % 32 == 0 and "gate_inp" not in name:
            writer.add_tensor(name, gguf.quants.quantize(values, quant), raw_dtype=quant)
        else:
            writer.add_tensor(name, np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def convert_case(folder, case, **changes):
    """The transformers module, and the keys and tensors of its GGUF file."""
    architecture, stateable = GGUF_CASES[case]
    module = save_case(folder, case, **stateable | changes)
    keys, tensors = convert(module, json.loads((folder / "config.json").read_text()), architecture)
    return module, keys | vocabulary_keys(), tensors


def convert(module, config, architecture):
    if architecture == "lfm2":
        del config["rms_norm_eps"]
    tensors = _tensors(module, config, architecture)
    keys = {ours: config[theirs] for theirs, ours in _KEYS.items() if config.get(theirs) is not None}
    keys |= _attention_keys(config, tensors, architecture)
    keys |= _rope_keys(module, config, tensors, keys["attention.key_length"])
    prefixed = {f"{architecture}.{key}": value for key, value in keys.items()}
    return {"general.architecture": architecture, **prefixed}, tensors


def need_llama_cpp():
    return pytest.importorskip("llama_cpp", reason="llama-cpp-python is not installed: it takes minutes to compile")


def _attention_keys(config, tensors, architecture):
    size, kinds = config.get("head_dim") or 16, config.get("layer_types") or []
    keys = dict.fromkeys(("attention.key_length", "attention.value_length"), size)
    if SLIDING in kinds:
        keys["attention.sliding_window_pattern"] = [kind == SLIDING for kind in kinds]
    else:
        keys["attention.sliding_window"] = None
    if architecture == "lfm2":
        keys["attention.head_count_kv"] = [config["num_key_value_heads"] if kind == FULL else 0 for kind in kinds]
    if architecture in ("lfm2", "gemma4"):
        keys["feed_forward_length"] = [len(tensors[f"blk.{index}.ffn_up.weight"]) for index in range(len(kinds))]
    if architecture == "qwen35":
        keys["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
    if architecture == "gemma4":
        full = next(iter(config["per_layer_config"].values()))
        keys = keys | {f"attention.{part}_length_swa": size for part in ("key", "value")}
        keys |= {f"attention.{part}_length": full["head_dim"] for part in ("key", "value")}
        keys["attention.head_count_kv"] = [
            (config | full if kind == FULL else config)["num_key_value_heads"] for kind in kinds
        ]
        keys["rope.dimension_count_swa"] = size
    return keys


def _rope_keys(module, config, tensors, size):
    parameters = config["rope_parameters"]
    settings = parameters.get(FULL, parameters)
    kind = settings["rope_type"]
    keys = {
        "rope.freq_base": float(settings["rope_theta"]),
        "rope.freq_base_swa": parameters.get(SLIDING, {}).get("rope_theta"),
    }
    keys["rope.dimension_count"] = int(
        size * (1 if kind == "proportional" else settings.get("partial_rotary_factor", 1))
    )
    keys["rope.dimension_sections"] = [*settings["mrope_section"], 0] if "mrope_section" in settings else None
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": settings["factor"]}
        keys["rope.scaling.yarn_log_multiplier"] = settings.get("mscale_all_dim")
        keys["attention.temperature_scale"] = settings.get("llama_4_scaling_beta")
    if kind in ("yarn", "longrope"):
        keys["rope.scaling.original_context_length"] = settings["original_max_position_embeddings"]
    if kind == "longrope":
        keys["rope.scaling.attn_factor"] = module.model.rotary_emb.attention_scaling
        tensors |= {f"rope_factors_{end}.weight": np.float32(settings[f"{end}_factor"]) for end in ("short", "long")}
    if kind in ("llama3", "proportional"):
        scaled = getattr(module.model.rotary_emb, "inv_freq" if kind == "llama3" else f"{FULL}_inv_freq").numpy()
        plain = settings["rope_theta"] ** -(np.arange(0, size, 2) / size)
        tensors["rope_freqs.weight"] = np.float32(plain / np.maximum(scaled, 1e-30))
    return keys


def _tensors(module, config, architecture):
    member = next(member for member, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(member, config["num_hidden_layers"]), {}
    for name, tensor in module.state_dict().items():
        values = tensor.numpy()
        if name == "lm_head.weight" and config["tie_word_embeddings"]:
            continue
        if architecture in ("llama", "mistral3", "granite", "smollm3") and (".q_proj" in name or ".k_proj" in name):
            heads = config["num_attention_heads" if ".q_proj" in name else "num_key_value_heads"]
            values = values.reshape(heads, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        if architecture in ("gemma3", "qwen35") and name.endswith("norm.weight") and "linear_attn" not in name:
            values = values + 1
        if "conv" in name and values.ndim == 3:
            values = values[:, 0]
        if "linear_attn" in name:
            name, values = name.replace("dt_bias", "dt_proj.bias"), _as_delta_net(name, values, config)
        block = f"blk.{name.split('.')[2]}" if ".layers." in name else ""
        if name.endswith("mlp.experts.gate_up_proj"):
            tensors[f"{block}.ffn_gate_exps.weight"], tensors[f"{block}.ffn_up_exps.weight"] = np.split(values, 2, 1)
        elif name.endswith(("router.scale", "per_expert_scale")):
            tensors[f"{block}.{'ffn_down_exps' if 'expert' in name else 'ffn_gate_inp'}.scale"] = values
        else:
            if name.endswith(("_proj", "layer_scalar")):
                name += ".weight"
            tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = values
    return tensors


def _as_delta_net(name, values, config):
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]

    def tiled(rows):
        return rows.reshape(key_heads, heads // key_heads, -1).swapaxes(0, 1).reshape(rows.shape)

    if "qkv" in name or "conv1d" in name:
        start = 2 * key_heads * config["linear_key_head_dim"]
        return np.concatenate([values[:start], tiled(values[start:])])
    if "out_proj" in name:
        return tiled(values.T).T
    return values if "norm" in name else tiled(-np.exp(values) if "A_log" in name else values)
