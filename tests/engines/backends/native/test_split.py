"""A model split between a GPU and the CPU. torch's operations stand in for the GPU's, unless a test says Triton."""

import numpy as np
import pytest

from chatui.engines.hardware import Device
from chatui.kernels.reference.ops import TorchOps
from support.families import CASES, open_native, random_ids, relative_error, save_case, true_logits
from support.gpus import INTERPRETING, fake_gpu, pretend_gpus, quiet_interpreter
from support.loaded import IDS, error_from, loaded
from support.mtp import save_with_mtp

EXPERT_CASES = [case for case, (_, settings) in CASES.items() if settings.get("num_experts_per_tok")]
EXPERT_CASES += ["gemma4-experts", "mixtral"]


@pytest.fixture(autouse=True)
def torch_as_the_gpu(monkeypatch):
    pretend_gpus(monkeypatch, fake_gpu())
    monkeypatch.setattr("importlib.util.find_spec", hiding("triton"))


def hiding(hidden):
    from importlib.util import find_spec

    return lambda name, *rest: None if name == hidden else find_spec(name, *rest)


def converse(engine, ids):
    found = [engine.feed(ids[:-4], "last").copy(), engine.feed(ids[-4:-3], "last").copy()]
    return np.concatenate([*found, engine.feed(ids[-3:], "all")])


@pytest.mark.parametrize("case", CASES)
def test_a_split_gives_the_unsplit_logits(case, tmp_path):
    layers, ids = save_case(tmp_path, case).config.num_hidden_layers, random_ids(45)
    expected = converse(open_native(tmp_path), ids)
    for gpu_layers in range(1, layers):
        engine = open_native(tmp_path, device="cuda", gpu_layers=gpu_layers)
        assert engine.info.kernels.startswith("torch+") and engine.info.kernels != "torch+torch"
        assert relative_error(converse(engine, ids), expected) < 1e-4


@pytest.mark.parametrize("case", EXPERT_CASES)
def test_experts_on_the_cpu_give_the_unsplit_logits(case, tmp_path, monkeypatch):
    layers, ids = save_case(tmp_path, case).config.num_hidden_layers, random_ids(45)
    expected = converse(open_native(tmp_path), ids)
    for placement in ({"cpu_experts": layers - 1}, {"cpu_experts": layers, "gpu_layers": 1}):
        assert relative_error(converse(open_native(tmp_path, device="cuda", **placement), ids), expected) < 1e-4
    if "lite" not in case:  # Its attention uses the same product for its heads.
        monkeypatch.setattr(TorchOps, "expert_linear", lambda *_, **__: pytest.fail("an expert ran on the GPU"))
    engine = open_native(tmp_path, device="cuda", cpu_experts=layers)
    assert engine.info.kernels.startswith("torch+")
    assert relative_error(converse(engine, ids), expected) < 1e-4


@quiet_interpreter
@pytest.mark.skipif(not INTERPRETING, reason="chatui doctor --check splits a model on a real GPU")
@pytest.mark.parametrize(("case", "placement"), [("llama3", {"gpu_layers": 1}), ("qwen3_moe", {"cpu_experts": 1})])
def test_a_split_between_triton_and_c_gives_the_unsplit_logits(case, placement, tmp_path, monkeypatch):
    monkeypatch.undo()
    pytest.importorskip("triton", reason="Triton installs on Linux only")
    pretend_gpus(monkeypatch, fake_gpu())
    monkeypatch.setattr("chatui.engines.backends.native.builder._warm_up", lambda *arguments: None)
    save_case(tmp_path, case)
    engine, ids = open_native(tmp_path, device="cuda", **placement), random_ids(7)
    assert engine.info.kernels.startswith("triton+")
    assert relative_error(converse(engine, ids), converse(open_native(tmp_path), ids)) < 1e-4


def test_the_gpu_holds_the_last_layers_and_the_head_and_little_crosses(tmp_path, monkeypatch):
    save_case(tmp_path, "llama3", num_hidden_layers=5)
    placed, crossed, real_matrix, real_write = [], [], TorchOps.matrix, TorchOps.write
    monkeypatch.setattr(TorchOps, "matrix", lambda ops, matrix: placed.append(matrix) or real_matrix(ops, matrix))
    engine = open_native(tmp_path, device="cuda", gpu_layers=2)
    assert len(placed) == 2 * 7 + 1
    monkeypatch.setattr(
        TorchOps, "write", lambda ops, to, rows: crossed.append(rows.shape) or real_write(ops, to, rows)
    )
    engine.feed([1], "last")
    rope_row, hidden_row = (1, 16), (1, 64)
    assert crossed == [rope_row, hidden_row, hidden_row]


@pytest.mark.parametrize("case", ["qwen3_5", "gemma4"])
def test_a_split_rewinds_and_resumes(case, tmp_path):
    save_case(tmp_path, case)
    ids, (first, second) = random_ids(40), (open_native(tmp_path, device="cuda", gpu_layers=2) for _ in range(2))
    expected = open_native(tmp_path).feed(ids, "last")
    first.feed([*ids[:30], *random_ids(12, seed=1)], "last")
    reached = first.rewind(30)
    second.sequence = second.load_state(dict(first.save_state(first.sequence)), ids[:reached])
    assert reached == 30
    assert relative_error(second.feed(ids[reached:], "last"), expected) < 1e-4
    assert first.state_key != open_native(tmp_path, device="cuda", gpu_layers=1).state_key


def test_a_split_drafts_with_its_mtp_head(tmp_path):
    def drafts(engine):
        engine.feed(random_ids(9), "last")
        return np.array([engine.predict(engine.sequence, 7, ahead).copy() for ahead in range(2)])

    save_with_mtp(tmp_path, "qwen3_5")
    assert (
        relative_error(drafts(open_native(tmp_path, device="cuda", gpu_layers=2)), drafts(open_native(tmp_path))) < 1e-4
    )


def test_int4_is_calibrated_on_the_gpu_that_will_run_it_and_as_well(tmp_path, monkeypatch):
    module, opened, real_open = save_case(tmp_path / "model", "llama3"), [], Device.open
    monkeypatch.setattr(Device, "open", lambda device, *rest: opened.append(device.name) or real_open(device, *rest))
    expected = true_logits(module, IDS)
    with loaded(tmp_path / "model", device="cuda", quant="int4", cache_dir=tmp_path / "a") as on_gpu:
        assert opened == ["cuda:0", "cuda:0"]  # For the calibration, and for the engine.
        with loaded(tmp_path / "model", quant="int4", cache_dir=tmp_path / "b") as on_cpu:
            assert error_from(on_gpu, expected) < 1.2 * error_from(on_cpu, expected)
