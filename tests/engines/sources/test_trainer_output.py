import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import save_file

from chatui.engines.core.errors import ChatuiError
from support.loaded import IDS, error_from, loaded
from support.research_models import logits_of
from support.tiny_models import save_tiny_model, write_json

EXACT = {"quant": "none", "bf16": False}
TIED = {"tie_word_embeddings": True}


def save_adapter(folder, module, vocabulary=None, **settings):
    if vocabulary:
        module.resize_token_embeddings(vocabulary, mean_resizing=False)
    adapted = peft.get_peft_model(module, peft.LoraConfig(**{"r": 4, "lora_alpha": 12, **settings}))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.peft_config["default"].base_model_name_or_path = "base"
    adapted.save_pretrained(folder, save_embedding_layers=bool(vocabulary))
    return logits_of(adapted, IDS)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("model_type", "changes", "settings"),
    [
        (
            "llama",
            TIED,
            {"target_modules": "all-linear", "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"1.mlp.up_proj": 3}},
        ),
        ("qwen2", {}, {"target_modules": ["q_proj", "v_proj"], "use_rslora": True, "lora_bias": True}),
        ("llama", {}, {"target_modules": ["o_proj", "up_proj"], "use_dora": True, "modules_to_save": ["norm"]}),
        ("llama", TIED, {"target_modules": ["embed_tokens"]}),
        ("llama", TIED, {"target_modules": ["lm_head"]}),
        ("llama", TIED, {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}),
        (
            "llama",
            TIED,
            {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        ),
        ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", TIED, {"target_modules": ["q_proj"], "vocabulary": 270}),
        ("phi3", {"pad_token_id": 0}, {"target_modules": ["qkv_proj", "gate_up_proj"]}),
        ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"], "bias": "all"}),
    ],
    ids=str,
)
def test_an_adapter_gives_pefts_logits(tmp_path, model_type, changes, settings):
    expected = save_adapter(
        tmp_path / "out/lora", save_tiny_model(tmp_path / "base", model_type, **changes), **settings
    )
    for engine in ["transformers"] + ["native"] * (model_type != "gpt2"):
        with loaded(tmp_path / "out/lora", engine=engine, **EXACT) as model:
            assert error_from(model, expected) < 1e-4, engine


@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_an_adapter_is_quantized_with_its_base_and_cached_apart_from_it(tmp_path, engine):
    expected = save_adapter(tmp_path / "lora", save_tiny_model(tmp_path / "moved"), target_modules="all-linear")
    assert error_from(loaded(tmp_path / "moved", quant="int8", engine=engine), expected) > 0.5
    assert error_from(loaded(tmp_path / "lora", base=tmp_path / "moved", quant="int8", engine=engine), expected) < 0.1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "only LoRA"),
        ({"alora_invocation_tokens": [1], "init_lora_weights": "pissa"}, "alora_invocation_tokens, init_lora_weights"),
        ({"base_model_name_or_path": None}, "--base"),
        ({"base_model_name_or_path": "/gone/model"}, "/gone/model.*--base"),
        ({"base_model_name_or_path": "other"}, r"does not fit.*q_proj is \[64, 64\], not \[64, 96\].*layers\.1"),
        ({"lora_alpha": "big"}, "lora_alpha"),
    ],
    ids=str,
)
def test_an_adapter_that_cannot_be_applied_is_refused(tmp_path, change, message):
    save_adapter(tmp_path / "lora", save_tiny_model(tmp_path / "base"), target_modules=["q_proj"])
    save_tiny_model(tmp_path / "other", hidden_size=96, num_hidden_layers=1)
    path = tmp_path / "lora/adapter_config.json"
    write_json(path, json.loads(path.read_text()) | change)
    with pytest.raises(ChatuiError, match=message):
        loaded(path.parent)


def test_a_trainers_folder_opens_its_latest_step_with_the_parents_tokenizer_and_template(tmp_path):
    for step in (9, 10):
        module = save_tiny_model(folder := tmp_path / f"run/checkpoint-{step}", initializer_range=step / 50)
        (folder / "tokenizer.json").replace(tmp_path / "run/tokenizer.json")
        write_json(
            folder / "trainer_state.json", {"global_step": step, "log_history": [{"loss": 9}, {"loss": 20 / step}]}
        )
        torch.save({"state": {}}, folder / "optimizer.pt")
    write_json(tmp_path / "run/tokenizer_config.json", {"chat_template": "mine"})
    for path in (folder, tmp_path / "run"):
        model = loaded(path, **EXACT)
        assert (model.info.engine, model.template.source) == ("native", "mine")
        assert error_from(model, logits_of(module, IDS)) < 1e-4
    assert "checkpoint-10 (step 10, loss 2). The folder also holds checkpoint-9 (step 9, loss 2.222)" in model.notices


def test_a_tokenizer_is_taken_from_the_base_model(tmp_path):
    save_tiny_model(tmp_path / "models/base")
    folder = shutil.copytree(
        tmp_path / "models/base", tmp_path / "run/checkpoint-1", ignore=shutil.ignore_patterns("tok*")
    )
    with pytest.raises(ChatuiError, match=r"no tokenizer.*--base"):
        loaded(folder)
    assert loaded(folder, base=tmp_path / "models/base").tokenizer.encode("a") == [97]
    config = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", config | {"_name_or_path": str(tmp_path / "models/base")})
    assert "models/base is used" in loaded(folder).notices


@pytest.mark.parametrize(
    ("file", "prefix", "engine"),
    [
        ("model.safetensors", "module._orig_mod.", "native"),
        ("model.safetensors", "_orig_mod.", "transformers"),
        ("pytorch_model.bin", "module.", "auto"),
        ("last.ckpt", "model.", "auto"),
    ],
)
def test_prefixes_and_a_state_dict_key_are_understood(tmp_path, file, prefix, engine):
    module = save_tiny_model(tmp_path, **TIED)
    (tmp_path / "model.safetensors").unlink()
    weights = {prefix + name: tensor.clone() for name, tensor in module.state_dict().items()}
    if file.endswith(".safetensors"):
        save_file(weights, tmp_path / file)
    else:
        torch.save({"state_dict": weights, "epoch": 1}, tmp_path / file)
    assert error_from(loaded(tmp_path, engine=engine, **EXACT), logits_of(module, IDS)) < 1e-4


@pytest.mark.parametrize(
    "file", ["lora/adapter_model.safetensors", "lora/adapter_config.json", "base/model.safetensors"]
)
@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_a_file_that_is_cut_short_is_named(tmp_path, file, engine):
    save_adapter(tmp_path / "lora", save_tiny_model(tmp_path / "base"), target_modules=["q_proj"])
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:-9])
    with pytest.raises(ChatuiError, match=f"{file} is damaged"):
        loaded(tmp_path / "lora", engine=engine)
