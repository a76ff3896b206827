from contextlib import closing
from functools import partial

import numpy as np
import pytest

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor, Notice
from chatui.engines.formats.gguf.metadata import leading_keys
from chatui.engines.loader import load
from chatui.engines.models.checkpoints import open_checkpoint
from chatui.engines.models.checkpoints.gguf_config import architecture_from_keys
from chatui.engines.models.decoder import record_shapes
from chatui.engines.sources.model_files import files_at
from chatui.kernels.layouts import Packed
from chatui.kernels.reference import ops as reference
from support.families import open_native, random_ids, relative_error, true_logits
from support.gguf_files import GGUF_CASES, Types, convert_case, need_llama_cpp, write_gguf

IDS = random_ids(48)


def logits_of(path, **options):
    with closing(open_native(path, **options)) as engine:
        engine.feed(IDS[:40], "none")
        return engine.feed(IDS[40:], "all").copy()


@pytest.mark.parametrize("case", GGUF_CASES)
def test_every_family_gives_the_logits_of_transformers(case, tmp_path, monkeypatch):
    module, keys, tensors = convert_case(tmp_path, case)
    path = write_gguf(tmp_path / "floats.gguf", keys, tensors)
    assert relative_error(logits_of(path), true_logits(module, IDS)[40:]) < 1e-4

    floats = open_checkpoint(files_at(path))
    packed = open_checkpoint(files_at(write_gguf(tmp_path / "q.gguf", keys, tensors, Types.Q8_0)))
    for name, shape in floats.tensor_info.matrices.items():
        matrix = packed.matrix(name, *shape)
        assert isinstance(matrix, Packed) or name.endswith(("mlp.gate.weight", "shared_expert_gate.weight"))
        assert relative_error(matrix.expand(), floats.matrix(name, *shape).expand()) < 1 / 200

    in_c = logits_of(packed.path, quant="auto")
    monkeypatch.setenv("CHATUI_KERNELS", "torch")
    assert relative_error(logits_of(packed.path, quant="auto"), logits_of(packed.path)) < 1e-4
    # The C kernels round activations to int8. A value on the edge may round either way, so not every row is close.
    monkeypatch.setattr(reference, "TorchOps", partial(reference.TorchOps, rounds_activations=True))
    rows = zip(in_c, logits_of(packed.path, quant="auto"), strict=True)
    assert np.median([relative_error(found, expected) for found, expected in rows]) < 0.04

    estimate = record_shapes(architecture_from_keys(leading_keys(path.read_bytes()[:3000], path), path))
    assert estimate.caches == floats.tensor_info.caches
    assert estimate.state_values == floats.tensor_info.state_values


@pytest.mark.parametrize("case", GGUF_CASES)
def test_llama_cpp_reads_these_test_files_as_the_same_models(case, tmp_path):
    llama_cpp = need_llama_cpp()
    module, keys, tensors = convert_case(tmp_path, case)
    path = write_gguf(tmp_path / "floats.gguf", keys, tensors)
    floats = {"type_k": Types.F32, "type_v": Types.F32, "flash_attn": False}
    with closing(
        llama_cpp.Llama(str(path), n_ctx=256, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False, **floats)
    ) as peer:
        peer.eval(IDS)
        assert relative_error(peer.scores[40:48], true_logits(module, IDS)[40:]) < 2e-2  # It reads GELU from a table.


@pytest.mark.parametrize(
    ("case", "fused"),
    [
        ("llama", {"attn_qkv": ("attn_q", "attn_k", "attn_v")}),
        ("qwen3_5", {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}),
    ],
)
def test_projections_that_the_converter_fused(case, fused, tmp_path):
    module, keys, tensors = convert_case(tmp_path, case)
    for whole, parts in fused.items():
        for kind in ("weight", "bias"):
            if f"blk.0.{parts[0]}.{kind}" in tensors:
                tensors[f"blk.0.{whole}.{kind}"] = np.concatenate([tensors.pop(f"blk.0.{p}.{kind}") for p in parts])
    assert (
        relative_error(logits_of(write_gguf(tmp_path / "m.gguf", keys, tensors)), true_logits(module, IDS)[40:]) < 1e-4
    )


def test_ollamas_own_gemma3_files(tmp_path):
    scaled = {
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-6,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    }
    module, keys, tensors = convert_case(tmp_path, "gemma3", **scaled)
    keys["gemma3.rope.global.freq_base"] = keys.pop("gemma3.rope.freq_base")
    keys["gemma3.rope.local.freq_base"] = keys.pop("gemma3.rope.freq_base_swa")
    keys = {
        key: value
        for key, value in keys.items()
        if not any(word in key for word in ("rope.scaling", "epsilon", "pattern"))
    }
    keys["gemma3.vision.attention.rope_scale"] = 3.0
    keys["tokenizer.ggml.tokens"].append("<image>")
    keys["tokenizer.ggml.token_type"].append(3)
    tensors["v.blk.0.attn_q.weight"] = tensors["mm.mm_input_projection.weight"] = np.ones((4, 4), np.float16)
    assert (
        relative_error(logits_of(write_gguf(tmp_path / "m.gguf", keys, tensors)), true_logits(module, IDS)[40:]) < 1e-4
    )


def test_ollamas_cap_on_the_1b_gemma3_is_dropped(tmp_path):
    _, keys, _ = convert_case(tmp_path, "gemma3")
    keys |= {"gemma3.block_count": 26, "gemma3.attention.sliding_window_pattern": None}
    assert architecture_from_keys(keys, tmp_path).logit_cap == 3
    assert architecture_from_keys(keys | {"gemma3.rope.local.freq_base": 1e4}, tmp_path).logit_cap == 0


def test_blocks_for_predicting_further_tokens_are_skipped(tmp_path):
    module, keys, tensors = convert_case(tmp_path, "qwen3_5")
    keys |= {
        "qwen35.block_count": 5,
        "qwen35.nextn_predict_layers": 1,
        "qwen35.attention.head_count_kv": [0, 0, 0, 2, 2],
    }
    tensors["blk.4.nextn.eh_proj.weight"] = np.ones((4, 4), np.float32)
    assert (
        relative_error(logits_of(write_gguf(tmp_path / "m.gguf", keys, tensors)), true_logits(module, IDS)[40:]) < 1e-4
    )


def test_split_files_open_from_any_part_or_their_folder(tmp_path):
    _, keys, tensors = convert_case(tmp_path / "source", "llama")
    expected = logits_of(write_gguf(tmp_path / "whole.gguf", keys, tensors, Types.Q5_1), quant="auto")
    folder = tmp_path / "split"
    folder.mkdir()
    write_gguf(folder / "m-Q5_1.gguf", keys, tensors, Types.Q5_1, split_max_tensors=12)
    write_gguf(folder / "mmproj-F16.gguf", {"general.architecture": "clip"}, {})
    first, second, third = sorted(folder.glob("m-*"))
    assert np.array_equal(logits_of(first, quant="auto"), expected)
    for name in (second, folder):
        with load(str(name)) as model:
            assert (model.name, model.info.quant) == (str(first), "Q5_1")
    third.unlink()
    with pytest.raises(ChatuiError, match=f"lacks {third.name}"):
        load(str(first))
    with pytest.raises(ChatuiError, match="one of 3 parts"):
        load(str(first.rename(folder / "renamed.gguf")))


@pytest.mark.parametrize(
    ("stored", "asked", "runs_as", "told"),
    [
        (Types.Q4_0, "auto", "Q4_0", None),
        (Types.F16, "auto", "int8", None),
        (Types.BF16, "none", "none", None),
        (Types.MXFP4, "auto", "MXFP4", "MXFP4 blocks run in the narrowest layout"),
        (Types.Q8_0, "none", "none", "expands it to floats"),
        (Types.Q8_0, "int4", "int4", "rounds it a second time"),
    ],
)
def test_a_file_stays_as_it_is_unless_asked_and_any_change_is_told(stored, asked, runs_as, told, tmp_path):
    module, keys, tensors = convert_case(tmp_path, "llama")
    path, events = (
        write_gguf(tmp_path / "m.gguf", keys | {"tokenizer.chat_template": "{{ messages }}"}, tensors, stored),
        [],
    )
    with load(str(path), LoadOptions(quant=asked, device="cpu"), Monitor(events.append)) as model:
        assert model.info.quant == runs_as
        assert np.corrcoef(model.engine.feed(IDS, "all").ravel(), true_logits(module, IDS).ravel())[0, 1] > 0.9
    assert [told in event.text for event in events if isinstance(event, Notice)] == ([True] if told else [])


@pytest.mark.parametrize(
    ("changes", "extra", "reasons"),
    [
        ({"general.architecture": "mamba"}, None, ["unsupported architecture: mamba"]),
        ({"llama.attention.max_alibi_bias": 8.0, "llama.attn_logit_softcapping": 30.0}, None, ["alibi", "softcapping"]),
        ({"llama.rope.scaling.type": "novel"}, None, ["unsupported RoPE type: novel"]),
        ({}, "blk.1.attn_sinks.weight", ["attn_sinks"]),
    ],
)
def test_what_cannot_run_exactly_is_refused_with_all_reasons(changes, extra, reasons, tmp_path, without_llama_cpp):
    _, keys, tensors = convert_case(tmp_path, "llama")
    path = write_gguf(tmp_path / "m.gguf", keys | changes, tensors | ({extra: np.ones(4, np.float32)} if extra else {}))
    with pytest.raises(ChatuiError) as refusal:
        load(str(path))
    assert all(reason in str(refusal.value) for reason in (*reasons, "pip install"))


@pytest.mark.parametrize(
    ("case", "architecture", "key_changes", "tensor_changes"),
    [
        (
            "gpt_oss",
            "gptoss",
            {"rope.scaling.type": None, "expert_feed_forward_length": None, "attention.sliding_window_pattern": None},
            {"attn_output": "attn_out", "attn_sinks.weight": "attn_sinks", "post_attention_norm": "ffn_norm"},
        ),
        ("olmo3", "olmo3", {}, {}),
        ("qwen2_5_vl", "qwen25vl", {"rope.dimension_sections": None, "rope.mrope_section": [2, 3, 3]}, {}),
        ("qwen3_next", "qwen3next", {"attention.head_count_kv": [0, 0, 0, 2]}, {"ssm_dt.bias": "ssm_dt"}),
        ("gemma4-experts", "gemma4", {}, {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}),
        (
            "ministral3",
            "mistral3",
            {"attention.temperature_scale": None, "rope.scaling_beta": 0.4}
            | {"rope.scaling.yarn_log_multiplier": None, "rope.scaling.mscale_all_dim": 0.5},
            {},
        ),
        (
            "glm4_moe_lite",
            "glm4moelite",
            {"attention.key_length": 48, "attention.key_length_mla": None, "attention.value_length_mla": None}
            | {"attention.head_count_kv": 4, "expert_gating_func": None},
            {},
        ),
        (
            "nemotron_h-latent",
            "nemotron_h_moe",
            {"moe_latent_size": None},
            {"ffn_latent_down": "ffn_latent_in", "ffn_latent_up": "ffn_latent_out"},
        ),
    ],
)
def test_ollamas_own_names(case, architecture, key_changes, tensor_changes, tmp_path):
    module, keys, tensors = convert_case(tmp_path, case)
    keys = {key.replace(GGUF_CASES[case][0], architecture): value for key, value in keys.items()}
    keys |= {f"{architecture}.{key}": value for key, value in key_changes.items()}
    for old, new in tensor_changes.items():
        assert any(old in name for name in tensors)
        tensors = {name.replace(old, new): values for name, values in tensors.items()}
    path = write_gguf(tmp_path / "m.gguf", keys | {"general.architecture": architecture}, tensors)
    assert relative_error(logits_of(path), true_logits(module, IDS)[40:]) < 1e-4
