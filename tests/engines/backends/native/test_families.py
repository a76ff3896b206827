import json
from contextlib import closing

import numpy as np
import pytest
import torch
import transformers

from chatui.engines.models.families import FAMILIES
from support.families import (
    CASES,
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
    assert {model_type for model_type, _ in CASES.values()} == set(FAMILIES)


@pytest.mark.parametrize("kernels", ["", "torch"], ids=["c", "torch"])
@pytest.mark.parametrize("case", CASES)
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
            assert reached == kept or (reached < kept and not engine.draft_tokens)
            check(ids, engine.feed(ids[reached:], "last"))


@pytest.mark.parametrize("quant", ["int8", "int4"])
@pytest.mark.parametrize("case", ["phi3", "qwen3_moe", "gemma4", "gemma4-experts", "qwen3_5", "lfm2"])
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


def test_experts_that_are_stored_stacked(tmp_path):
    module = save_case(tmp_path, "qwen3_moe")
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
    "qwen3_5": ("qwen3_5", {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}),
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
