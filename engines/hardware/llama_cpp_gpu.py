"""The GPU that the installed llama.cpp was built for, such as AMD's, Intel's or Apple's."""

import ctypes
import importlib.util
from pathlib import Path

from chatui.engines.core.errors import summary
from chatui.engines.hardware.cores_and_memory import available_memory, compute_threads
from chatui.engines.hardware.cpu import CpuBackend
from chatui.engines.hardware.device import Device

INSTALL_COMMAND = "pip install 'llama-cpp-python>=0.3.30'"
_GPU_LIBRARIES = ("cuda", "hip", "metal", "vulkan", "sycl", "opencl", "musa", "cann")
_GPU, _INTEGRATED_GPU = 1, 2  # From ggml_backend_dev_type in ggml-backend.h.


class _LlamaCppBackend(CpuBackend):
    """For the planner alone: llama.cpp starts and runs its GPU itself."""

    name = "gpu"

    def __init__(self, has_own_memory: bool) -> None:
        self.has_own_memory = has_own_memory

    def chunk_tokens(self, kernels: str, parameters: int) -> int:
        return 512


def is_installed() -> bool:
    return importlib.util.find_spec("llama_cpp") is not None


def why_unusable() -> str:
    """Empty unless it was built for a GPU and cannot be imported, as when that GPU's driver is gone."""
    if _is_built_for_a_gpu():
        try:
            importlib.import_module("llama_cpp")
        except (ImportError, OSError, RuntimeError) as error:
            return f"llama.cpp cannot be imported ({summary(error)}). Install its GPU's driver, or build it again"
    return ""


def find_llama_cpp_gpu() -> Device | None:
    """llama.cpp shares a model among all discrete GPUs, so those count as one. A CPU build is not imported."""
    if not _is_built_for_a_gpu() or why_unusable():
        return None
    devices = _devices()
    separate = [(name, free) for kind, name, free in devices if kind == _GPU and not name.startswith(("MTL", "Metal"))]
    shared = [(name, min(free, available_memory())) for kind, name, free in devices if kind in (_GPU, _INTEGRATED_GPU)]
    if not (chosen := separate or shared[:1]):
        return None
    return Device(
        backend=_LlamaCppBackend(has_own_memory=bool(separate)),
        name=",".join(name for name, _ in chosen),
        kernels="ggml",
        threads=compute_threads(),
        bf16=True,
        free_bytes=sum(free for _, free in chosen),
    )


def _is_built_for_a_gpu() -> bool:
    spec = importlib.util.find_spec("llama_cpp")
    libraries = Path(spec.origin).with_name("lib") if spec and spec.origin else None
    return libraries is not None and any(any(libraries.glob(f"libggml-{name}*")) for name in _GPU_LIBRARIES)


def _devices() -> list[tuple[int, str, int]]:
    """Each one's type, name and free bytes."""
    import llama_cpp
    from llama_cpp._ggml import libggml as ggml

    llama_cpp.llama_backend_init()
    ggml.ggml_backend_dev_get.restype, ggml.ggml_backend_dev_name.restype = ctypes.c_void_p, ctypes.c_char_p
    devices = []
    for index in range(ggml.ggml_backend_dev_count()):
        device, free, total = ctypes.c_void_p(ggml.ggml_backend_dev_get(index)), ctypes.c_size_t(), ctypes.c_size_t()
        ggml.ggml_backend_dev_memory(device, ctypes.byref(free), ctypes.byref(total))
        devices.append((ggml.ggml_backend_dev_type(device), ggml.ggml_backend_dev_name(device).decode(), free.value))
    return devices
