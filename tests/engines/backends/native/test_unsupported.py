import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from chatui.engines.core.errors import ChatuiError
from chatui.engines.models.architecture import Unsupported, read_architecture
from chatui.engines.models.checkpoints import open_checkpoint
from chatui.engines.sources.model_files import files_at
from support.families import CASES, case_config, save_case


def read(case, tmp_path, **changes):
    return read_architecture(json.loads(case_config(case).to_json_string()) | changes, tmp_path / "config.json")


def test_all_reasons_are_listed_at_once(tmp_path):
    changes = {
        "hidden_act": "mish",
        "rope_parameters": {"rope_type": "dynamic", "factor": 2.0},
        "attn_logit_softcapping": 50.0,
        "clip_qkv": 8,
        "partial_rotary_factor": 0.5,
        "quantization_config": {"quant_method": "hqq"},
        "auto_map": {"AutoModelForCausalLM": "model.Model"},
        "is_causal": False,
    }
    with pytest.raises(Unsupported) as refusal:
        read("llama", tmp_path, **changes)
    reasons = ("mish", "dynamic", "attn_logit_softcapping", "clip_qkv", "partial", "hqq", "own code", "bidirectional")
    assert sorted(sum(reason in text for text in refusal.value.unsupported) for reason in reasons) == [1] * 8


@pytest.mark.parametrize("case", CASES)
def test_an_unknown_option_that_changes_the_maths_is_never_ignored(case, tmp_path):
    with pytest.raises(Unsupported, match="value_scale"):
        read(case, tmp_path, value_scale=0.5)


@pytest.mark.parametrize(
    ("case", "changes", "reason"),
    [
        ("llama", {"rope_parameters": {"rope_type": "default", "interleaved": True}}, "RoPE option: interleaved"),
        ("llama", {"quantization": {"bits": 4, "group_size": 64, "mode": "novel"}}, "mlx as novel"),
        ("llama", {"quantization_config": {"quant_method": "awq", "version": "GEMV"}}, "awq as gemv"),
        ("llama", {"quantization_config": {"load_in_4bit": True}}, "bitsandbytes"),
        ("qwen3", {"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
        ("qwen3_moe", {"moe_intermediate_size": 24}, "multiples of 32"),
        ("gemma3", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gemma4", {"per_layer_config": {"1": {"intermediate_size": 32}}}, "intermediate_size for single layers"),
    ],
)
def test_options_that_it_lacks(case, changes, reason, tmp_path):
    with pytest.raises(Unsupported, match=reason):
        read(case, tmp_path, **changes)


@pytest.mark.parametrize(
    ("case", "leftovers"),
    [
        ("llama", {"pretraining_tp": 1, "rope_interleaved": False, "unsloth_fixed": True, "sliding_window": None}),
        ("phi3", {"auto_map": {"AutoConfig": "x.Y"}, "lm_head_bias": False, "interpolate_factor": 1}),
        ("qwen3_moe", {"max_window_layers": 48, "router_aux_loss_coef": 0.001}),
        ("qwen3_5", {"attn_output_gate": True, "mtp_num_hidden_layers": 1, "mamba_ssm_dtype": "float32"}),
        ("lfm2", {"block_mlp_init_scale": 2.0, "block_use_swiglu": True, "use_pos_enc": True}),
        ("gemma3", {"attn_logit_softcapping": None, "cache_implementation": "hybrid", "sliding_window_pattern": 6}),
    ],
)
def test_what_published_configs_carry_along_changes_nothing(case, leftovers, tmp_path):
    assert read(case, tmp_path, **leftovers) == read(case, tmp_path)


@pytest.mark.parametrize(
    "changes", [{"hidden_size": "64"}, {"num_hidden_layers": 10**9}, {"num_key_value_heads": 3}, {"rms_norm_eps": -1}]
)
def test_an_impossible_value_is_named(changes, tmp_path):
    with pytest.raises(ChatuiError, match=rf"config\.json is damaged \({next(iter(changes))} must be"):
        read("llama", tmp_path, **changes)


def test_a_tensor_that_the_family_does_not_use_is_never_ignored(tmp_path):
    save_case(tmp_path, "mistral")
    tensors = load_file(tmp_path / "model.safetensors") | {
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)
    }
    save_file(tensors, tmp_path / "model.safetensors")
    assert open_checkpoint(files_at(tmp_path)).arch.family == "mistral"
    save_file(tensors | {"model.layers.0.self_attn.k_norm.weight": torch.ones(16)}, tmp_path / "model.safetensors")
    with pytest.raises(Unsupported, match=r"self_attn\.k_norm"):
        open_checkpoint(files_at(tmp_path))
