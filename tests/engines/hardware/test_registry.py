import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from chatui.engines.bench.shapes import random_engine
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor, Notice
from chatui.engines.hardware import Device, apple, choose_device, cpu, cuda, registry
from chatui.engines.hardware.out_of_memory import release
from chatui.kernels.reference.ops import TorchOps
from support.gpus import fake_gpu, pretend_gpus
from support.programs import require_programs


def choose(**options):
    events = []
    device = choose_device(LoadOptions(**options), Monitor(events.append))
    return device, " ".join(event.text for event in events if isinstance(event, Notice))


@pytest.fixture(autouse=True)
def not_a_mac(monkeypatch):
    monkeypatch.setattr(apple, "has_gpu", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_gpus_are_read_from_the_driver(tmp_path, monkeypatch):
    require_programs("cc")
    library = str(tmp_path / "driver.so")
    subprocess.run(["cc", "-shared", "-fPIC", Path(__file__).with_name("fake_driver.c"), "-o", library], check=True)
    monkeypatch.setattr(cuda, "DRIVER_LIBRARY", library)
    monkeypatch.setattr(cuda, "NVML_LIBRARY", library)
    first, second = cuda.visible_gpus()
    assert first == cuda.GpuInfo(0, "Fake 10", (9, 0), 80_000_000_000, 7_000_000_000, 3.35232e12, False, 12040)
    assert (second.device, second.free_bytes) == ("cuda:1", 10_000_000_000)
    monkeypatch.setattr(cuda, "NVML_LIBRARY", str(tmp_path / "missing.so"))
    assert cuda.visible_gpus()[0].free_bytes == 80_000_000_000


def test_choosing_imports_no_heavy_library():
    program = (
        "import sys; from chatui.engines.hardware import apple, cuda, registry as c;"
        "apple.has_gpu = lambda: False; c.choose_device(c.LoadOptions(), c.Monitor()); cuda.torch_cuda_version();"
        "print(sorted({'torch', 'transformers', 'triton'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True).stdout == "[]\n"


def test_torchs_build_is_read_without_importing_it():
    import torch

    assert cuda.torch_cuda_version() == (torch.version.cuda and tuple(map(int, torch.version.cuda.split("."))))


@pytest.mark.parametrize(
    ("options", "name", "precision"),
    [
        ({}, "cuda:1", "bfloat16"),
        ({"device": "cuda"}, "cuda:1", "bfloat16"),
        ({"device": "cuda:2"}, "cuda:2", "float16"),
        ({"device": "cuda:0", "bf16": False}, "cuda:0", "float32"),
        ({"device": "cpu"}, "cpu", "bfloat16"),
        ({"gpu_layers": 0}, "cpu", "bfloat16"),
    ],
)
def test_the_freest_gpu_is_taken_unless_one_is_named(options, name, precision, monkeypatch):
    pretend_gpus(monkeypatch, fake_gpu(0, 5), fake_gpu(1, 20), fake_gpu(2, 11, capability=(7, 5)))
    device, _ = choose(**options)
    assert (device.name, device.precision) == (name, precision)


@pytest.mark.parametrize(
    ("found", "asked", "told"),
    [
        (0, "cuda", "no device cuda on this machine: no NVIDIA driver reports a GPU. Use --device with one of: cpu."),
        (2, "cuda:2", "it has 2 CUDA GPUs. Use --device with one of: cpu, cuda:0, cuda:1."),
        (1, "mps", "it is not a Mac with Apple silicon. Use --device with one of: cpu, cuda:0."),
    ],
)
def test_a_device_that_is_not_there_is_a_clear_error(found, asked, told, monkeypatch):
    pretend_gpus(monkeypatch, *map(fake_gpu, range(found)))
    with pytest.raises(ChatuiError) as raised:
        choose(device=asked)
    assert told in str(raised.value)


def test_a_torch_without_cuda_is_named_as_the_cause(monkeypatch):
    pretend_gpus(monkeypatch, fake_gpu())
    monkeypatch.setattr(cuda, "torch_cuda_version", lambda: None)
    device, told = choose()
    assert device.name == "cpu" and "built without CUDA" in told
    with pytest.raises(ChatuiError, match="built without CUDA"):
        choose(device="cuda")


@pytest.mark.parametrize(
    ("built_for", "freest", "told"),
    [
        ((13, 0), fake_gpu(1, 30, capability=(6, 1)), "CUDA 13.0, which has dropped it"),
        ((12, 6), fake_gpu(1, 30, capability=(12, 0)), "CUDA 12.6, which is older than it"),
        ((13, 0), replace(fake_gpu(1, 30), driver_cuda=12040), "needs a newer driver"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_passed_over(built_for, freest, told, monkeypatch):
    pretend_gpus(monkeypatch, fake_gpu(0, 5), freest)
    monkeypatch.setattr(cuda, "torch_cuda_version", lambda: built_for)
    assert choose()[0].name == "cuda:0"
    with pytest.raises(ChatuiError, match=told):
        choose(device="cuda:1")


def test_an_integrated_gpu_has_the_ram_and_no_more(monkeypatch):
    pretend_gpus(monkeypatch, replace(fake_gpu(free_gb=1), is_integrated=True))
    monkeypatch.setattr(cuda, "available_memory", lambda: 50 * 10**9)
    device, _ = choose()
    assert (device.free_bytes, device.backend.has_own_memory) == (50 * 10**9 - cuda.CUDA_CONTEXT_BYTES, False)


@pytest.mark.parametrize("missing", ["a C compiler", "Python.h"])
def test_the_piece_that_triton_lacks_is_named(missing, tmp_path, monkeypatch):
    pytest.importorskip("triton", reason="Triton installs on Linux only")
    pretend_gpus(monkeypatch, fake_gpu())
    if missing == "Python.h":
        monkeypatch.setattr(cuda.sysconfig, "get_path", lambda name: str(tmp_path))
    else:
        monkeypatch.delenv("CC", raising=False)
        monkeypatch.setenv("PATH", str(tmp_path))
    device, told = choose()
    assert device.kernels == "torch" and f"Triton needs {missing}" in told


class PretendBackend(cpu.CpuBackend):
    """A GPU back end that is not in the product. It computes on the CPU."""

    name, has_own_memory = "mps", True

    def __init__(self):
        self.calls = []

    def find(self, options, monitor):
        return Device(backend=self, name="mps:7", kernels="torch", threads=1, bf16=False, free_bytes=10**9)

    def start(self, device, monitor):
        self.calls.append("start")
        return device

    def open(self, device, capacity, monitor):
        self.calls.append(f"open {capacity}")
        return TorchOps(capacity)

    def chunk_tokens(self, kernels, parameters):
        return 40

    def warm_up_steps(self, kernels, chunk_tokens, draft_tokens):
        self.calls.append("warm up")
        return [(3, "last")]

    def release(self):
        self.calls.append("release")


def test_a_new_back_end_needs_only_its_entry_in_the_registry(monkeypatch):
    backend = PretendBackend()
    monkeypatch.setattr(registry, "GPU_BACKENDS", [backend])
    engine = random_engine("tiny", LoadOptions())
    assert engine.feed([1, 2], "last").std() > 0.5
    release("mps:7")
    assert backend.calls == ["start", "open 25", "open 40", "warm up", "release"]  # The first is for its check.
