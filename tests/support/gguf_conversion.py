"""A transformers module as GGUF keys and tensors: what llama.cpp's converter gives, by the `gguf` package's names."""

import re

import gguf
import numpy as np

from support.families import FULL, SLIDING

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
    "layer_norm_epsilon": "attention.layer_norm_rms_epsilon",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "n_routed_experts": "expert_count",
    "n_shared_experts": "expert_shared_count",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
    "moe_latent_size": "moe_latent_size",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    **dict.fromkeys(("first_k_dense_replace", "num_dense_layers"), "leading_dense_block_count"),
    **dict.fromkeys(
        ("shared_expert_intermediate_size", "shared_intermediate_size", "moe_shared_expert_intermediate_size"),
        "expert_shared_feed_forward_length",
    ),
    **dict.fromkeys(("mamba_d_conv", "conv_kernel"), "ssm.conv_kernel"),
    **dict.fromkeys(("mamba_d_state", "ssm_state_size"), "ssm.state_size"),
    **dict.fromkeys(("mamba_n_groups", "n_groups"), "ssm.group_count"),
    **dict.fromkeys(("mamba_n_heads", "mamba_num_heads"), "ssm.time_step_rank"),
}
_PERMUTED = ("llama", "mistral3", "granite", "granitehybrid", "smollm3")
_NORMS_WITH_ONE = ("gemma2", "gemma3", "qwen35", "qwen35moe", "qwen3next")
# Names within a layer that the package's tables lack, because the converter spells them out.
_NAMES = {
    r"(mlp|feed_forward|mixer|block_sparse_moe)\.experts\.(gate|up|down)_proj": r"ffn_\2_exps",
    r".*(e_score_correction_bias|expert_bias)": "exp_probs_b.bias",
    r"(block_sparse_moe\.router|mixer\.gate)": "ffn_gate_inp",
    r"router\.scale": "ffn_gate_inp.scale",
    r"router\.per_expert_scale": "ffn_down_exps.scale",
    r"self_attn\.sinks": "attn_sinks.weight",
    r".*\.dt_bias": "ssm_dt.bias",
    r"self_attn\.g_proj": "attn_gate",
    "post_operator_norm": "post_attention_norm",
    "post_ffn_norm": "post_ffw_norm",
    r"linear_attn\.in_proj_qkvz": "ssm_in",
    r"(eh_proj|enorm|hnorm)": r"nextn.\1",
    r"shared_head\.norm": "nextn.shared_head_norm",
}


def convert(module, config, architecture):
    config = config.get("text_config", config) | {"tie_word_embeddings": config["tie_word_embeddings"]}
    if "layers_block_type" in config:
        config |= {"layer_types": config["layers_block_type"], "num_hidden_layers": len(config["layers_block_type"])}
    tensors = _tensors(module, config, architecture)
    keys = {ours: config[theirs] for theirs, ours in _KEYS.items() if config.get(theirs) is not None}
    keys |= _attention_keys(config, tensors, architecture)
    if "rope_parameters" in config:
        keys |= _rope_keys(module, config, tensors, keys["attention.key_length"])
    keys |= _family_keys(config, architecture)
    prefixed = {f"{architecture}.{key}": value for key, value in keys.items()}
    return {"general.architecture": architecture, **prefixed}, tensors


def _family_keys(config, architecture):
    keys = {}
    if architecture in ("glm4moe", "deepseek2", "lfm2moe"):
        keys["expert_gating_func"] = int(gguf.ExpertGatingFuncType.SIGMOID)
    if architecture.startswith(("qwen3", "lfm2")):
        keys |= {"expert_weights_norm": None, "expert_weights_scale": None}
    if architecture == "gemma4":
        keys["embedding_length_per_layer_input"] = config.get("hidden_size_per_layer_input", 0)
    if architecture == "gpt-oss":
        keys["expert_feed_forward_length"] = config["intermediate_size"]
    if architecture == "deepseek2":
        latent, rope = config["kv_lora_rank"], config["qk_rope_head_dim"]
        keys |= {"attention.head_count_kv": 1, "rope.dimension_count": rope}
        keys |= {"attention.key_length": latent + rope, "attention.key_length_mla": config["qk_head_dim"]}
        keys |= {"attention.value_length": latent, "attention.value_length_mla": config["v_head_dim"]}
    if architecture == "granitehybrid":
        keys["ssm.inner_size"] = config["mamba_n_heads"] * config["mamba_d_head"]
        keys["rope.scaling.finetuned"] = config["position_embedding_type"] == "rope"
    if architecture.startswith("nemotron_h"):
        widths = {"mlp": config["intermediate_size"], "moe": config["moe_intermediate_size"]}
        keys["attention.layer_norm_epsilon"] = config["layer_norm_epsilon"]
        keys["ssm.inner_size"] = config["mamba_num_heads"] * config["mamba_head_dim"]
        keys["feed_forward_length"] = [widths.get(kind, 0) for kind in config["layer_types"]]
    if architecture == "nemotron_h":
        keys |= {key: None for key in _KEYS.values() if key.startswith("expert")}
    return keys


def _attention_keys(config, tensors, architecture):
    size, kinds = (
        config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
        config.get("layer_types") or [],
    )
    keys = dict.fromkeys(("attention.key_length", "attention.value_length"), size)
    if SLIDING in kinds:
        keys["attention.sliding_window_pattern"] = [kind == SLIDING for kind in kinds]
    else:
        keys["attention.sliding_window"] = None
    if architecture.startswith(("lfm", "granitehybrid", "nemotron_h")):
        kv_heads = config["num_key_value_heads"]
        keys["attention.head_count_kv"] = [kv_heads if kind in (FULL, SLIDING) else 0 for kind in kinds]
    if architecture in ("lfm2", "gemma4"):
        keys["feed_forward_length"] = [len(tensors[f"blk.{index}.ffn_up.weight"]) for index in range(len(kinds))]
    if "linear_num_value_heads" in config:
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
    like = {"lfm3": "lfm2"}.get(architecture, architecture)  # The package does not know LFM3 yet.
    member = next(member for member, name in gguf.MODEL_ARCH_NAMES.items() if name == like)
    names, tensors = gguf.get_tensor_name_map(member, config["num_hidden_layers"]), {}
    for stored, tensor in module.state_dict().items():
        if ".visual." in stored or (stored == "lm_head.weight" and config["tie_word_embeddings"]):
            continue
        stored = re.sub(r"(_proj|layer_scalar)$", r"\1.weight", stored.replace("language_model.", ""))
        values = _converted(stored, tensor.numpy(), config, architecture)
        for name, part in _parts(stored.replace("_proj_bias", "_proj.bias"), values, config, architecture).items():
            tensors[_gguf_name(name, names, architecture)] = part
    return tensors


def _converted(name, values, config, architecture):
    if architecture in _PERMUTED and re.search(r"\.[qk]_proj", name):
        heads = config["num_attention_heads" if ".q_proj" in name else "num_key_value_heads"]
        values = values.reshape(heads, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
    if architecture in _NORMS_WITH_ONE and name.endswith("norm.weight") and "linear_attn" not in name:
        values = values + 1
    if "conv" in name and values.ndim == 3:
        values = values[:, 0]
    if name.endswith("A_log"):
        values = -np.exp(values)
    if "linear_attn" in name and architecture != "qwen3next":
        values = _with_tiled_heads(name, values, config)
    if re.search(r"(mamba|mixer)\.(A_log|D)$", name):
        values = values[:, None]
    if re.search(r"(mamba|mixer)\.norm", name):
        values = values.reshape(config.get("n_groups") or config["mamba_n_groups"], -1)
    if "shared_expert_gate" in name:
        values = values[0]
    if architecture == "gpt-oss" and values.ndim == 3:
        values = values.swapaxes(1, 2)
    return values


def _parts(name, values, config, architecture):
    if "experts.gate_up_proj" in name and architecture != "gemma4":
        gate, up = (values[:, ::2], values[:, 1::2]) if architecture == "gpt-oss" else np.split(values, 2, 1)
        return {name.replace("gate_up", "gate"): gate, name.replace("gate_up", "up"): up}
    if "shared_mlp" in name:
        module = "mlp.shared_experts" if config["num_local_experts"] else "mlp"
        parts = ("gate", "up") if "input_linear" in name else ("down",)
        names = [re.sub(r"shared_mlp\.\w+", f"{module}.{part}_proj", name) for part in parts]
        return dict(zip(names, np.split(values, len(parts)), strict=True))
    if "kv_b_proj" in name:
        by_head = values.reshape(config["num_attention_heads"], -1, values.shape[1])
        keys, values = np.split(by_head, [config["qk_nope_head_dim"]], 1)
        return {name.replace("kv_b", "k_b"): keys.swapaxes(1, 2), name.replace("kv_b", "v_b"): values}
    return {name: values}


def _gguf_name(name, names, architecture):
    if layer := re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name):
        for pattern, replacement in _NAMES.items():
            if re.match(pattern, layer[2]):
                return f"blk.{layer[1]}.{re.sub(pattern, replacement, layer[2], count=1)}"
    if architecture == "lfm3":
        name = name.replace("model.embedding_norm", "output_norm")
    if architecture.startswith("nemotron_h"):
        name = name.replace("model.", "backbone.")
    return names.get_name(name, try_suffixes=(".weight", ".bias")) or name


def _with_tiled_heads(name, values, config):
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]

    def tiled(rows):
        return rows.reshape(key_heads, heads // key_heads, -1).swapaxes(0, 1).reshape(rows.shape)

    if "qkv" in name or "conv1d" in name:
        start = 2 * key_heads * config["linear_key_head_dim"]
        return np.concatenate([values[:start], tiled(values[start:])])
    if "out_proj" in name:
        return tiled(values.T).T
    return values if "norm" in name else tiled(values)
