"""Fitting a model to a GPU, warming up, falling back and running out of memory, on a GPU that is not there."""

import gc
import re
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from chatui.engines.backends.native.fallbacks import build_with_fallbacks
from chatui.engines.bench.shapes import random_engine, shape_config
from chatui.engines.core.errors import Cancelled, ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor, Notice
from chatui.engines.hardware import Device, choose_device
from chatui.engines.planning.machine import this_machine
from chatui.engines.planning.planner import make_plan
from chatui.engines.planning.profile_reader import from_config
from chatui.kernels.reference.ops import TorchOps
from support.gpus import INTERPRETING, fake_gpu, pretend_gpus

REAL_START = Device.start


class Listener(list):
    def hear(self, event):
        self.append(event.text if isinstance(event, Notice) else event.stage)


@pytest.fixture
def launch_class(monkeypatch):
    pytest.importorskip("triton", reason="Triton installs on Linux only")
    if not INTERPRETING:
        pytest.skip("stands in for a GPU, and one is here")
    from chatui.kernels.cuda.launch import Launch

    pretend_gpus(monkeypatch, fake_gpu())
    return Launch


@pytest.fixture
def torch_on_a_gpu(monkeypatch):
    pretend_gpus(monkeypatch, fake_gpu())
    monkeypatch.setenv("CHATUI_KERNELS", "torch")


@pytest.mark.parametrize(
    ("shape", "free_gb", "chosen", "planned", "told"),
    [
        ("llama-3-8b", 80, {}, ("none", 8192, None), ""),
        ("llama-3-8b", 12, {}, ("int8", 8192, None), "Using int8"),
        ("llama-3-8b", 6.5, {}, ("int4", 4096, None), "int8 KV cache"),
        ("llama-3-8b", 6.5, {"kv_cache": "float"}, ("int4", 2048, None), "2,048 tokens"),
        ("1bw-30b", 12, {}, ("int4", 8192, 33), "int8 KV cache"),
        ("1bw-30b", 12, {"kv_cache": "float"}, ("int4", 8192, 32), "32 of its 60 layers run there"),
        ("1bw-30b", 12, {"gpu_layers": 10}, ("int8", 8192, 10), ""),
        ("llama-3-8b", 80, {"gpu_layers": 99}, ("none", 8192, None), ""),
    ],
)
def test_a_model_is_fitted_to_the_gpu(shape, free_gb, chosen, planned, told, monkeypatch):
    pretend_gpus(monkeypatch, fake_gpu(free_gb=free_gb))
    profile, options = from_config(shape_config(shape), Path(shape), 0, True, 0), LoadOptions(**chosen)
    machine = replace(this_machine(options), free_bytes=64 * 10**9)
    plan = make_plan(profile, machine, options)
    assert (plan.quant, plan.context, plan.gpu_layers) == planned
    assert told in " ".join(plan.notices) and bool(told) == bool(plan.notices)
    assert plan.gpu_bytes <= machine.gpu.free_bytes


def test_a_full_gpu_leaves_the_model_to_the_cpu_at_its_usual_precision(monkeypatch):
    pretend_gpus(monkeypatch, fake_gpu(free_gb=0.7))
    heard = Listener()
    info = random_engine("tiny", LoadOptions(), None, Monitor(heard.hear)).info
    assert (info.device, info.quant) == ("cpu", "int8")
    assert [text for text in heard if text != "Loading"] == [
        "Not one layer fits in 100 MB of free memory on cuda:0, so the CPU runs the model."
    ]


def specialization(value):
    """What Triton compiles a kernel for."""
    if isinstance(value, tuple):
        return tuple(map(specialization, value))
    if isinstance(value, torch.Tensor):
        return value.dtype, value.data_ptr() % 16 == 0
    return float if isinstance(value, float) else value


@pytest.mark.parametrize("layout", ["dense", "int4"])
def test_no_reply_needs_a_kernel_that_the_warm_up_did_not_compile(layout, launch_class, monkeypatch):
    compiled, heard = set(), Listener()

    def note(launch):
        arguments = dict(zip(launch.kernel.arg_names, launch.arguments, strict=False))
        arguments.pop("count", None)
        compiled.add((launch.kernel, specialization(tuple(arguments.values())), tuple(launch.constants.items())))

    monkeypatch.setattr(launch_class, "__call__", note)
    engine = random_engine("tiny", LoadOptions(context=700, bf16=False), layout, Monitor(heard.hear))
    warmed = set(compiled)
    assert "Warming up" in heard and engine.length == 0
    for count in (*range(1, 20), 64, 128, 129, 400, 511, 512, 699):
        engine.feed([1] * count, "last")
        engine.feed([1] * min(count, 700 - count, 12), "all")
        engine.rewind(0)
    assert compiled == warmed


@pytest.mark.parametrize(
    ("layout", "device", "taken"), [("dense", "auto", "cuda:0"), ("int4", "auto", "cpu"), ("int4", "cuda", "cuda:0")]
)
def test_a_kernel_that_does_not_compile_gives_way_to_the_next_fastest(layout, device, taken, launch_class, monkeypatch):
    from chatui.kernels.cuda import unpack

    def refuse(*arguments, **constants):
        raise RuntimeError("at 3:4: some source\nFailed to find C compiler")

    monkeypatch.setattr(unpack.embed_kernel, "run", refuse)
    heard, options = Listener(), LoadOptions(context=64, bf16=False, device=device)
    engine = random_engine("tiny", options, layout, Monitor(heard.hear))
    assert engine.info.kernels == (
        "torch" if taken == "cuda:0" else choose_device(LoadOptions(device="cpu"), Monitor()).kernels
    )
    assert any("embed_kernel: Failed to find C compiler" in text and "torch's operations" in text for text in heard)
    assert engine.feed([1, 2], "last").std() > 0.5


def test_without_triton_the_gpu_runs_torch(monkeypatch):
    pretend_gpus(monkeypatch, fake_gpu())
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    heard = Listener()
    assert choose_device(LoadOptions(), Monitor(heard.hear)).kernels == "torch"
    assert "Triton is not installed" in heard[0]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot start CUDA")
def test_a_gpu_that_torch_cannot_start_gives_way_to_the_cpu(monkeypatch):
    pretend_gpus(monkeypatch, fake_gpu())
    monkeypatch.setattr(Device, "start", REAL_START)
    heard = Listener()
    assert random_engine("tiny", LoadOptions(), None, Monitor(heard.hear)).info.kernels not in ("triton", "torch")
    assert any("torch cannot use cuda:0" in text for text in heard)
    with pytest.raises(ChatuiError, match=r"torch cannot use cuda:0.*--device cpu"):
        random_engine("tiny", LoadOptions(device="cuda"))


@pytest.mark.parametrize("fault", [torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"), Cancelled()])
def test_a_failed_load_lets_go_of_its_weights_while_the_error_lives(fault, torch_on_a_gpu, monkeypatch):
    taken, real_matrix = [], TorchOps.matrix

    def place(ops, matrix):
        if len(taken) == 4:
            raise fault
        placed = real_matrix(ops, matrix)
        taken.append(weakref.ref(placed))
        return placed

    monkeypatch.setattr(TorchOps, "matrix", place)
    with pytest.raises((ChatuiError, Cancelled)) as raised:
        random_engine("smollm2-360m", LoadOptions())
    assert [each() for each in taken] == [None] * 4
    if not isinstance(fault, Cancelled):
        assert re.fullmatch(
            r"There is not enough memory on cuda:0 for smollm2-360m, which needs about 9\d\d MB to load\. "
            r"It should fit with --quant int8 or --gpu-layers \d+ or --device cpu\.",
            str(raised.value),
        )


def test_a_split_that_runs_out_of_memory_is_made_smaller(monkeypatch):
    pretend_gpus(monkeypatch, fake_gpu(free_gb=12))
    profile, options, tried = from_config(shape_config("1bw-30b"), Path(), 0, True, 0), LoadOptions(), []

    def build(plan):
        tried.append(plan.gpu_layers)
        if len(tried) == 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return "engine"

    plan, heard = make_plan(profile, replace(this_machine(options), free_bytes=64 * 10**9), options), Listener()
    assert build_with_fallbacks("30b", plan, options, Monitor(heard.hear), build) == "engine"
    assert 0 < tried[1] < tried[0] and "ran out of memory" in heard[0]


def test_running_out_of_memory_in_a_reply_leaves_a_working_engine(torch_on_a_gpu, monkeypatch):
    engine = random_engine("tiny", LoadOptions(context=64))
    expected = engine.feed([1, 2, 3], "last").copy()

    def refuse(*arguments):
        raise RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)")

    with monkeypatch.context() as patch, pytest.raises(ChatuiError, match="ran out of memory at 5 tokens"):
        patch.setattr(TorchOps, "attend", refuse)
        engine.feed([4, 5], "last")
    engine.rewind(0)
    assert (engine.feed([1, 2, 3], "last") == expected).all()


def test_closing_drops_every_tensor_of_a_triton_engine(launch_class, monkeypatch):
    taken = []
    monkeypatch.setattr(
        launch_class,
        "__call__",
        lambda launch: taken.extend(weakref.ref(each) for each in launch.arguments if isinstance(each, torch.Tensor)),
    )
    engine = random_engine("tiny", LoadOptions(context=64, bf16=False), "int4")
    engine.close()
    gc.collect()
    assert taken and all(each() is None or each().dtype == torch.int32 for each in taken)
