"""Writes the small random models as GGUF files."""

import importlib
import json
import os

import gguf
import numpy as np
import pytest

from support.families import rope, save_case
from support.gguf_conversion import convert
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
    "qwen3_5_moe": ("qwen35moe", {}),
    "qwen3_next": ("qwen3next", {"mlp_only_layers": [], "norm_topk_prob": True}),
    "gpt_oss": ("gpt-oss", {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}),
    "qwen2_5_vl": ("qwen2vl", _NO_WINDOW | {"rms_norm_eps": 1e-9}),  # llama.cpp does not read its epsilon.
    "qwen3_vl": ("qwen3vl", {}),
    "qwen3_vl_moe": ("qwen3vlmoe", {}),
    "gemma4_unified": ("gemma4", {"attention_bias": False}),
    "glm4_moe": ("glm4moe", {}),
    "glm4_moe_lite": ("deepseek2", {"attention_bias": False, "first_k_dense_replace": 1}),
    "granite_hybrid": ("granitehybrid", {}),
    "granite_hybrid-dense": (
        "granitehybrid",
        {"mamba_proj_bias": False, "mamba_conv_bias": True, "mamba_d_conv": 4, "intermediate_size": 64},
    ),
    "nemotron_h": ("nemotron_h", {"mlp_bias": False}),
    "nemotron_h-experts": ("nemotron_h_moe", {}),
    "nemotron_h-latent": ("nemotron_h_moe", {}),
    "lfm2_moe": ("lfm2moe", {"routed_scaling_factor": 1.0}),
    "lfm3": ("lfm3", {"attention_bias": False, "conv_bias": False}),
    "gemma2": ("gemma2", {"query_pre_attn_scalar": 32, "attention_bias": False}),
    "mixtral": ("llama", {"sliding_window": None}),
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


def need_llama_cpp():
    if os.environ.get("CI"):  # Which installs it.
        return importlib.import_module("llama_cpp")
    return pytest.importorskip("llama_cpp", reason="llama-cpp-python is not installed: it takes minutes to compile")
