import json
from contextlib import closing

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from chatui.engines.models.architecture import inspect_config
from chatui.engines.models.families import FAMILIES
from support.families import (
    CASES,
    QWEN_VISION,
    WRAPPED_CASES,
    case_config,
    open_native,
    random_ids,
    randomize,
    relative_error,
    save_case,
    true_logits,
)

TOLERANCE = 1e-4


def test_every_family_has_a_case():
    assert {model_type for model_type, _ in (CASES | WRAPPED_CASES).values()} == set(FAMILIES)


@pytest.mark.parametrize("kernels", ["", "torch"], ids=["c", "torch"])
@pytest.mark.parametrize("case", CASES | WRAPPED_CASES)
def test_logits_are_those_of_transformers(case, kernels, tmp_path, monkeypatch):
    monkeypatch.setenv("CHATUI_KERNELS", kernels)
    module, ids = save_case(tmp_path, case), random_ids(60)

    with closing(open_native(tmp_path)) as engine:

        def check(text, logits):
            assert engine.length == len(text)
            assert relative_error(logits[-1], true_logits(module, text)[-1]) < TOLERANCE

        assert (engine.info.kernels == "torch") == (kernels == "torch")
        engine.feed(ids[:5], "none")
        check(ids[:30], engine.feed(ids[5:30], "last"))
        for end in range(31, 36):  # Across the end of the original context, where longrope switches.
            check(ids[:end], engine.feed(ids[end - 1 : end], "last"))
        assert relative_error(engine.feed(ids[35:], "all"), true_logits(module, ids)[35:]) < TOLERANCE
        for kept in (40, 20, 0):
            ids = ids[:kept] + random_ids(7, seed=kept + 1)
            reached = engine.rewind(kept)
            assert reached == kept or (reached < kept and engine.cache.is_recurrent)
            check(ids, engine.feed(ids[reached:], "last"))


@pytest.mark.parametrize("quant", ["int8", "int4"])
@pytest.mark.parametrize(
    "case",
    [
        *("phi3", "qwen3_moe", "gemma4", "gemma4-experts", "qwen3_5", "lfm2"),
        *("qwen3_next", "gpt_oss", "glm4_moe_lite", "nemotron_h-latent"),
    ],
)
def test_quantizes_every_kind_of_layer(case, quant, tmp_path):
    module, ids = save_case(tmp_path, case), random_ids(40)
    with closing(open_native(tmp_path, quant=quant)) as engine, closing(open_native(tmp_path)) as plain:
        assert engine.info.weight_bytes < plain.info.weight_bytes * {"int8": 0.35, "int4": 0.27}[quant]
        found = engine.feed(ids, "all")
    agreement = np.corrcoef(found.ravel(), true_logits(module, ids).ravel())[0, 1]
    assert agreement > {"int8": 0.97, "int4": 0.6}[quant]


def assert_matches(folder, module):
    ids = random_ids(24)
    with closing(open_native(folder)) as engine:
        assert relative_error(engine.feed(ids, "all"), true_logits(module, ids)) < TOLERANCE


def edit_config(folder, remove=(), **changes):
    path = folder / "config.json"
    config = {key: value for key, value in json.loads(path.read_text()).items() if key not in remove}
    path.write_text(json.dumps(config | changes))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_sharded_files_of_every_float_type(dtype, tmp_path):
    module = save_case(tmp_path / "whole", "llama").to(dtype)
    module.save_pretrained(tmp_path / "sharded", max_shard_size="60KB")
    assert len(list((tmp_path / "sharded").glob("*.safetensors"))) > 2
    assert_matches(
        tmp_path / "sharded",
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "sharded", dtype=torch.float32),
    )


@pytest.mark.parametrize(
    "case", ["qwen3_moe", "qwen3_5_moe", "glm4_moe", "granite_hybrid", "nemotron_h-experts", "lfm2_moe", "mixtral"]
)
def test_experts_that_are_stored_stacked(case, tmp_path):
    module = save_case(tmp_path, case)
    module.save_pretrained(tmp_path, save_original_format=False)
    assert_matches(tmp_path, module)


def test_a_head_that_differs_from_the_embedding_is_used_although_the_config_ties_them(tmp_path):
    module = save_case(tmp_path, "llama")
    edit_config(tmp_path, tie_word_embeddings=True)
    assert_matches(tmp_path, module)


_LONG = {"short_factor": [1.5] * 6, "long_factor": [4.0] * 6}
OLDER_CONFIGS = {
    "llama": {"rope_theta": 300, "rope_scaling": {"type": "linear", "factor": 2}},
    "mistral": {"rope_theta": 300.0, "sliding_window": None},
    "qwen2": {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}},
    "qwen3": {"use_sliding_window": False, "rope_scaling": None},
    "smollm3": {"no_rope_layer_interval": 2},
    "phi3-longrope": {"rope_scaling": {"type": "su", **_LONG}, "partial_rotary_factor": 0.75},
    "olmo3": {"rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}},
    "gemma3": {
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 90.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma4-experts": {
        "global_head_dim": 64,
        "num_global_key_value_heads": 1,
        "layer_types": CASES["gemma4"][1]["layer_types"],
    },
    "qwen3_5": {"full_attention_interval": 4},
    "lfm2": {"full_attn_idxs": [1], "block_ff_dim": 96, "intermediate_size": 1},
    "bitnet": {},
    "olmo2": {},
    "granite": {},
    "qwen3_next": {"rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "gpt_oss": {"experts_per_token": 2},
    "glm4_moe": {},
    "glm4_moe_lite": {},
    "granite_hybrid": {"layer_types": ["mamba", "attention", "mamba"]},
    "nemotron_h-experts": {"hybrid_override_pattern": "ME*E", "layers_block_type": None},
    "lfm3": {},
    "mixtral": {},
}


@pytest.mark.parametrize("case", OLDER_CONFIGS)
def test_older_configs_and_absent_keys_mean_what_they_mean_to_transformers(case, tmp_path):
    save_case(tmp_path, case)
    absent = ("rope_parameters", "layer_types", "no_rope_layers", "per_layer_config", "rms_norm_eps", "norm_eps")
    absent += ("hidden_act", "hidden_activation", "tie_word_embeddings", "query_pre_attn_scalar")
    edit_config(tmp_path, remove=absent, **OLDER_CONFIGS[case])
    assert_matches(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MULTIMODAL = {
    "gemma3": ("gemma3", _VISION | {"image_size": 28, "patch_size": 14}),
    "gemma4": ("gemma4", _VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}),
    "qwen3_5": ("qwen3_5", QWEN_VISION),
    "qwen3_5_moe": ("qwen3_5_moe", QWEN_VISION),
    "qwen2_5_vl": ("qwen2_5_vl", QWEN_VISION),
    "qwen3_vl": ("qwen3_vl", QWEN_VISION),
    "qwen3_vl_moe": ("qwen3_vl_moe", QWEN_VISION),
    "gemma4_unified": ("gemma4_unified", {"mm_embed_dim": 16, "mm_posemb_size": 16, "output_proj_dims": 16}),
    "mistral3": ("ministral3", _VISION | {"model_type": "pixtral", "head_dim": 8}),
}


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_text_part_of_a_multimodal_checkpoint(model_type, original_format, tmp_path):
    case, vision = MULTIMODAL[model_type]
    text = case_config(case, pad_token_id=0)
    if model_type == "gemma3":  # Its wrapper in transformers skips the cap, which no published config sets.
        text.final_logit_softcapping = None
    config = transformers.AutoConfig.for_model(model_type, text_config=text.to_dict(), vision_config=dict(vision))
    module = randomize(transformers.AutoModelForImageTextToText.from_config(config))
    module.save_pretrained(tmp_path, save_original_format=original_format)
    assert_matches(tmp_path, module)


def test_qwen3_vl_as_published_with_transposed_experts(tmp_path):
    module, path = save_case(tmp_path, "qwen3_vl_moe"), tmp_path / "model.safetensors"
    save_file(
        {name: (x.mT if ".experts." in name else x).clone().contiguous() for name, x in load_file(path).items()}, path
    )
    assert_matches(tmp_path, module)


def test_qwen2_5_vl_as_published_with_a_flat_config(tmp_path):
    module = save_case(tmp_path, "qwen2_5_vl")
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    del text["model_type"], text["rope_parameters"], text["layer_types"]
    older_rope = {"rope_theta": 700.0, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    edit_config(tmp_path, remove=["text_config"], **text, **older_rope)
    assert_matches(tmp_path, module)


@pytest.mark.parametrize(
    ("case", "changes", "reason"),
    [
        ("glm4_moe", {"n_group": 3, "topk_group": 2}, "routing: by groups of experts"),
        ("glm4_moe_lite", {"kv_lora_rank": 1024}, "latent size: 1040"),
        ("glm4_moe_lite", {"rope_scaling": {"type": "yarn", "factor": 4, "mscale_all_dim": 1}}, "mscale_all_dim"),
        ("granite_hybrid", {"time_step_limit": [0.0, 0.5]}, "time_step_limit"),
        ("nemotron_h", {"mamba_hidden_act": "gelu"}, "gelu in a Mamba layer"),
        ("lfm3", {"use_sandwich_norm": False}, "use_sandwich_norm"),
    ],
)
def test_an_option_that_would_change_the_logits_is_refused(case, changes, reason, tmp_path):
    _, unsupported = inspect_config(case_config(case).to_dict() | changes, tmp_path)
    assert len(unsupported) == 1 and reason in unsupported[0]
