"""When MLX or llama.cpp is taken without being asked for, and what is said when it cannot be."""

import subprocess
import sys
from dataclasses import replace

import gguf
import numpy as np
import pytest

from chatui.engines import ChatuiError, LoadOptions, Sampling
from chatui.engines.hardware import Device, apple, llama_cpp_gpu
from chatui.engines.planning.estimates import expected_plan
from chatui.engines.planning.machine import this_machine
from chatui.engines.planning.profile_reader import from_files
from chatui.engines.planning.suggestions import suggestions
from chatui.engines.sources.model_files import files_at
from support.families import random_ids, relative_error, save_case, true_logits
from support.gguf_files import convert_case, need_llama_cpp, vocabulary_keys, write_gguf
from support.gpus import fake_gpu, install_broken_llama_cpp, pretend_gpus
from support.loaded import loaded
from support.scripted import generate


@pytest.fixture
def mac(monkeypatch):
    """MLX finds no Metal here, so it computes on the CPU."""
    pytest.importorskip("mlx_lm", reason="MLX is not installed")
    monkeypatch.setattr(apple, "has_gpu", lambda: True)
    monkeypatch.setattr(Device, "start", lambda device, monitor: device)
    monkeypatch.setattr("chatui.engines.backends.native.device_timing._beats_cpu", lambda *arguments: False)


@pytest.fixture
def foreign_file(tmp_path):
    """Of Arcee's architecture, which is a Llama without gates, and which the native engine lacks."""
    _, keys, tensors = convert_case(tmp_path, "llama")
    keys = {key.replace("llama.", "arcee."): value for key, value in keys.items()} | {"general.architecture": "arcee"}
    tensors = {name: values for name, values in tensors.items() if "ffn_gate" not in name and "bias" not in name}
    return write_gguf(tmp_path / "arcee.gguf", keys, tensors), keys, tensors


def test_a_mac_takes_mlx_and_says_why(mac, tmp_path):
    module, ids = save_case(tmp_path, "llama"), random_ids(9)
    with loaded(tmp_path, device="auto", bf16=False) as model:
        assert (
            model.info.engine == "mlx" and "Mac's GPU" in model.engine_reason and model.engine_reason in model.notices
        )
        assert relative_error(model.engine.feed(ids, "all"), true_logits(module, ids)) < 1e-4
    options = LoadOptions()
    assert expected_plan(from_files(files_at(tmp_path)), this_machine(options), options).engine == "mlx"


@pytest.mark.parametrize("options", [{"device": "cpu"}, {"engine": "native"}, {"parallel": 4}, {"kv_cache": "int8"}])
def test_a_mac_keeps_the_native_engine_for_what_needs_it(options, mac, tmp_path):
    save_case(tmp_path, "llama")
    with loaded(tmp_path, **{"device": "auto"} | options) as model:
        assert model.info.engine == "native"


def test_a_mac_plans_no_suggested_gguf_file_on_mlx(mac):
    options = LoadOptions()
    machine = replace(this_machine(options), free_bytes=64 * 10**9, bandwidth=4e11)
    starter, *files = (expected_plan(one.profile, machine, options).engine for one in suggestions(machine, options))
    assert starter == "mlx" and files and "mlx" not in files


def test_a_model_that_mlx_refuses_falls_back_visibly(mac, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise ValueError("Received parameters not in model")

    save_case(tmp_path, "llama")
    monkeypatch.setattr("chatui.engines.backends.mlx.loader.load_model", refuse)
    with loaded(tmp_path, device="auto") as model:
        assert model.info.engine == "native" and "parameters not in model" in model.notices
    with pytest.raises(ChatuiError, match=r"parameters not in model.*--engine native"):
        loaded(tmp_path, engine="mlx")


def test_mlx_opens_and_quantizes_as_mlx_lm_converts(smollm_folder, tmp_path):
    pytest.importorskip("mlx_lm", reason="MLX is not installed")
    convert = ["convert", "--hf-path", smollm_folder, "--mlx-path", tmp_path / "mlx", "-q", "--dtype", "float32"]
    subprocess.run([sys.executable, "-P", "-m", "mlx_lm", *convert], check=True, capture_output=True)
    with loaded(tmp_path / "mlx", engine="mlx") as theirs, loaded(tmp_path / "mlx") as ours:
        assert (theirs.info.quant, ours.info.engine) == ("MLX-4bit", "native")
        ids = ours.tokenizer.encode("The capital of France is")
        expected = theirs.engine.feed(ids, "last")
        assert relative_error(ours.engine.feed(ids, "last"), expected) < 0.1
    with loaded(smollm_folder, engine="mlx", quant="int4") as quantized_here:
        assert relative_error(quantized_here.engine.feed(ids, "last"), expected) < 1e-4


def test_a_file_that_the_native_engine_lacks_opens_in_llama_cpp(foreign_file):
    llama_cpp, ids = need_llama_cpp(), random_ids(9)
    peer = llama_cpp.Llama(str(foreign_file[0]), logits_all=True, verbose=False)
    peer.eval(ids)
    with loaded(foreign_file[0]) as model:
        assert model.info.engine == "llama.cpp" and "arcee" in model.engine_reason in model.notices
        assert relative_error(model.engine.feed(ids, "all"), np.array(peer.scores[:9])) < 1e-2
        assert len(generate(model, "hi", Sampling(max_tokens=4), ignore_eos=True)[-1].token_ids) == 4


def test_a_file_that_llama_cpp_cannot_load_either_is_one_message(foreign_file, tmp_path, capfd):
    need_llama_cpp()
    _, keys, tensors = foreign_file
    del tensors["blk.0.attn_q.weight"]
    with pytest.raises(ChatuiError, match=r"llama.cpp cannot load .*blk\.0\.attn_q\.weight"):
        loaded(write_gguf(tmp_path / "broken.gguf", keys, tensors))
    assert "llama_model" not in capfd.readouterr().err


def test_a_model_that_does_not_continue_a_text_is_not_passed_on(tmp_path):
    _, keys, tensors = convert_case(tmp_path, "llama")
    with pytest.raises(ChatuiError, match=r"bidirectional.*cannot chat"):
        loaded(write_gguf(tmp_path / "encoder.gguf", keys | {"llama.attention.causal": False}, tensors))


def test_without_llama_cpp_the_refusal_gives_the_command(foreign_file, without_llama_cpp):
    for options in ({}, {"engine": "llama.cpp"}):
        with pytest.raises(ChatuiError, match="pip install 'llama-cpp-python"):
            loaded(foreign_file[0], **options)


def test_a_gpu_that_only_llama_cpp_has_takes_gguf_files(tmp_path, monkeypatch):
    _, keys, tensors = convert_case(tmp_path, "llama")
    file = write_gguf(tmp_path / "model.gguf", keys | vocabulary_keys(), tensors, gguf.GGMLQuantizationType.Q8_0)
    radeon = Device(
        backend=llama_cpp_gpu._LlamaCppBackend(True),
        name="ROCm0",
        kernels="ggml",
        threads=1,
        bf16=True,
        free_bytes=8 * 10**9,
    )

    def planned(path):
        machine = this_machine(LoadOptions())
        plan = expected_plan(from_files(files_at(path)), machine, LoadOptions())
        return plan.engine, plan.gpu and plan.gpu.name

    monkeypatch.setattr(apple, "has_gpu", lambda: False)
    monkeypatch.setattr(llama_cpp_gpu, "find_llama_cpp_gpu", lambda: radeon)
    pretend_gpus(monkeypatch)
    assert (planned(file), planned(tmp_path)) == (("llama.cpp", "ROCm0"), ("native", None))
    pretend_gpus(monkeypatch, fake_gpu())
    assert planned(file) == ("native", "cuda:0")


def test_a_llama_cpp_whose_driver_is_gone_leaves_gguf_files_to_the_native_engine(tmp_path, monkeypatch):
    _, keys, tensors = convert_case(tmp_path, "llama")
    file = write_gguf(tmp_path / "model.gguf", keys | vocabulary_keys(), tensors)
    monkeypatch.setattr(apple, "has_gpu", lambda: False)
    pretend_gpus(monkeypatch)
    install_broken_llama_cpp(monkeypatch, tmp_path / "packages")
    with loaded(file, device="auto") as model:
        assert model.info.engine == "native" and "libvulkan.so.1 is missing" in model.notices


def test_llama_cpp_lists_its_devices():
    need_llama_cpp()
    assert any(name == "CPU" and free > 0 for _, name, free in llama_cpp_gpu._devices())
