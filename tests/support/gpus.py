"""Where the Triton kernels run in this test session, and a GPU that is not there."""

import os
import sys
from dataclasses import replace

import pytest

from chatui.engines.backends.native import gpu_check
from chatui.engines.hardware import Device, cuda

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
EMULATING = "EMULATED_GPU" in os.environ
TRITON_DEVICE = "cpu" if INTERPRETING or EMULATING else "cuda:0"
# numpy warns where a GPU quietly gives infinity, which the kernels rely on.
quiet_interpreter = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def fake_gpu(index=0, free_gb=24.0, capability=(8, 9)):
    return cuda.GpuInfo(index, f"GPU {index}", capability, 80_000_000_000, int(free_gb * 1e9), 1e12)


def pretend_gpus(monkeypatch, *found):
    """Loads go as if these GPUs were here, but their operations run on the CPU."""
    real_open = Device.open
    monkeypatch.setattr(cuda, "visible_gpus", lambda: list(found))
    monkeypatch.setattr(cuda, "torch_cuda_version", lambda: (12, 8))
    monkeypatch.setattr(gpu_check, "check_gpu", lambda *arguments: None)  # It has tests of its own.
    monkeypatch.setattr(Device, "start", lambda device, monitor: device)
    monkeypatch.setattr(Device, "open", lambda device, *rest: real_open(replace(device, name="cpu"), *rest))


def install_broken_llama_cpp(monkeypatch, folder):
    """A build for Vulkan whose driver is gone."""
    (folder / "llama_cpp" / "lib").mkdir(parents=True)
    (folder / "llama_cpp" / "lib" / "libggml-vulkan.so").touch()
    (folder / "llama_cpp" / "__init__.py").write_text("raise RuntimeError('libvulkan.so.1 is missing')")
    monkeypatch.delitem(sys.modules, "llama_cpp", raising=False)
    monkeypatch.syspath_prepend(folder)
