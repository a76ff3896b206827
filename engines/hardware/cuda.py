"""The CUDA back end. GPUs are listed through the driver and NVML, which needs no torch and takes no GPU memory."""

import ctypes
import gc
import importlib.util
import os
import re
import shutil
import sys
import sysconfig
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor
from chatui.engines.hardware.cores_and_memory import available_memory, compute_threads
from chatui.engines.hardware.device import Device, WarmUpStep
from chatui.engines.hardware.torch_devices import open_torch_ops, start_torch
from chatui.kernels.cuda import SHORT_STEP, STEP_CLASSES
from chatui.kernels.ops import Ops

CUDA_CONTEXT_BYTES = 600_000_000  # What the driver takes on a GPU for each process that uses it.
DRIVER_LIBRARY, NVML_LIBRARY = "libcuda.so.1", "libnvidia-ml.so.1"
# From CUdevice_attribute in cuda.h.
_INTEGRATED, _MEMORY_KILOHERTZ, _BUS_BITS, _MAJOR, _MINOR = 18, 36, 37, 75, 76


@dataclass(frozen=True)
class GpuInfo:
    index: int  # As torch counts: the driver has applied CUDA_VISIBLE_DEVICES.
    name: str
    capability: tuple[int, int]
    total_bytes: int
    free_bytes: int
    bandwidth: float  # Peak bytes per second.
    is_integrated: bool = False  # It shares the RAM, as on a Jetson.
    driver_cuda: int = 0  # The newest CUDA that the driver runs, such as 12040. 0 if unknown.

    @property
    def device(self) -> str:
        return f"cuda:{self.index}"


class CudaBackend:
    name = "cuda"

    def __init__(self, has_own_memory: bool = True) -> None:
        self.has_own_memory = has_own_memory

    def device_names(self) -> list[str]:
        return [gpu.device for gpu in visible_gpus() if not why_unusable(gpu)]

    def why_absent(self) -> str:
        count = len(visible_gpus())
        if count == 0:
            cause = "no NVIDIA driver reports a GPU"
        else:
            cause = "it has 1 CUDA GPU" if count == 1 else f"it has {count} CUDA GPUs"
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            cause += f" with CUDA_VISIBLE_DEVICES={visible!r}"
        return cause

    def find(self, options: LoadOptions, monitor: Monitor) -> Device | None:
        """Of the GPUs that torch can use, the one with the most free memory, unless the options name one."""
        allowed = visible_gpus()
        if index := options.device.partition(":")[2]:
            allowed = [gpu for gpu in allowed if gpu.index == int(index)]
        if not allowed:
            return None
        usable = sorted((gpu for gpu in allowed if not why_unusable(gpu)), key=_usable_bytes, reverse=True)
        if not usable:
            problem = f"This machine has a CUDA GPU ({allowed[0].name}), but {why_unusable(allowed[0])}"
            if options.device != "auto":
                raise ChatuiError(f"{problem}, or use --device cpu.")
            monitor.notice(f"{problem}. Until then, the CPU runs the model.")
            return None
        kernels = _kernels(monitor)
        best, *others = (
            Device(
                backend=INTEGRATED_CUDA if gpu.is_integrated else self,
                name=gpu.device,
                kernels=kernels,
                threads=compute_threads(options.threads),
                bf16=options.bf16 is not False,
                free_bytes=_usable_bytes(gpu),
                has_bfloat16=gpu.capability >= (8, 0),
                other_free_bytes=sum(_usable_bytes(other) for other in usable if other is not gpu),
                bandwidth=gpu.bandwidth,
                identity=f"{gpu.name}, driver {_driver_release() or gpu.driver_cuda}",
            )
            for gpu in usable
        )
        return replace(best, runners_up=tuple(others))

    def start(self, device: Device, monitor: Monitor) -> Device:
        start_torch(device, monitor)
        import torch

        torch.cuda.empty_cache()
        # An integrated GPU's own figure counts the page cache as used.
        free_bytes = torch.cuda.mem_get_info(device.name)[0] if self.has_own_memory else available_memory()
        return replace(device, free_bytes=free_bytes)

    def open(self, device: Device, capacity: int, monitor: Monitor) -> Ops:
        return open_torch_ops(device, capacity, monitor)

    def release(self) -> None:
        if torch := sys.modules.get("torch"):
            gc.collect()
            torch.cuda.empty_cache()

    def chunk_tokens(self, kernels: str, parameters: int) -> int:
        return 2048 if kernels == "triton" else 512

    def warm_up_steps(self, kernels: str, chunk_tokens: int, draft_tokens: int) -> list[WarmUpStep]:
        """With Triton, these compile every kernel and capture the CUDA graphs of decoding."""
        # The longest goes first: it grows the cache, which drops every graph.
        steps: list[WarmUpStep] = [(chunk_tokens, "last"), (1, "last")]
        if kernels == "triton":
            # Each short step is a graph of its own. The longer ones share their kernels, so one is enough.
            steps += [(count, "all") for count in range(2, min(draft_tokens, SHORT_STEP) + 2)]
            steps += [(count, "last") for count in range(2, min(chunk_tokens, SHORT_STEP) + 1)]
            steps += [(count, "none") for count in STEP_CLASSES if count < chunk_tokens]
        return steps

    def has_kernel_for(self, quant: str) -> bool:
        return True

    def bits_held(self, quant: str) -> tuple[float, float] | None:
        return None


CUDA, INTEGRATED_CUDA = CudaBackend(), CudaBackend(has_own_memory=False)


def torch_cuda_version() -> tuple[int, int] | None:
    """Read from torch's version.py, because importing it takes seconds. (0, 0) if that file does not tell."""
    spec = importlib.util.find_spec("torch")
    try:
        version = Path(spec.origin).with_name("version.py").read_text() if spec and spec.origin else ""
    except OSError:
        return 0, 0
    if re.search(r"^cuda\b.*=\s*None", version, re.MULTILINE):
        return None
    found = re.search(r"^cuda\b.*=\s*['\"](\d+)\.(\d+)", version, re.MULTILINE)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def why_unusable(gpu: GpuInfo) -> str:
    """Why the installed torch cannot use it, and what to do. Empty if nothing is known against it."""
    built_for = torch_cuda_version()
    if built_for is None:
        return "its torch was built without CUDA. Install a CUDA build of torch (see pytorch.org)"
    major, minor = built_for
    build = f"its torch was built for CUDA {major}.{minor}"
    if 0 < gpu.driver_cuda < 1000 * major:
        return f"{build}, which needs a newer driver. Update the NVIDIA driver"
    if major >= 13 and gpu.capability < (7, 5):
        return f"{build}, which has dropped it. Install a CUDA 12.6 build of torch (see pytorch.org)"
    if (0, 0) < built_for < (12, 8) and gpu.capability >= (10, 0):
        return f"{build}, which is older than it. Install a newer CUDA build of torch (see pytorch.org)"
    return ""


def why_no_triton() -> str:
    """What keeps Triton from running, and what to do. It compiles a C module of its own at run time."""
    if not importlib.util.find_spec("triton"):
        return "Triton is not installed. Run `pip install triton`"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler. Install gcc"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs Python.h. Install Python's headers, such as the package python3-dev"
    return ""


def _usable_bytes(gpu: GpuInfo) -> int:
    return max(0, (available_memory() if gpu.is_integrated else gpu.free_bytes) - CUDA_CONTEXT_BYTES)


def _kernels(monitor: Monitor) -> str:
    if os.environ.get("CHATUI_KERNELS") == "torch":
        return "torch"
    if lack := why_no_triton():
        monitor.notice(f"{lack}. Until then, the GPU has only torch's operations, which are slower.")
    return "torch" if lack else "triton"


def _driver_release() -> str:
    """Such as 580.65.06. Empty in WSL."""
    with suppress(OSError):
        return Path("/sys/module/nvidia/version").read_text().strip()
    return ""


def visible_gpus() -> list[GpuInfo]:
    driver, count = _load(DRIVER_LIBRARY), ctypes.c_int()
    if driver is None or driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    nvml = _load(NVML_LIBRARY)
    if nvml and nvml.nvmlInit_v2():
        nvml = None
    try:
        return [_describe(driver, nvml, index) for index in range(count.value)]
    finally:
        if nvml:
            nvml.nvmlShutdown()


def _load(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None


def _describe(driver: ctypes.CDLL, nvml: ctypes.CDLL | None, index: int) -> GpuInfo:
    handle, total, version = ctypes.c_int(), ctypes.c_size_t(), ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    name, bus = ctypes.create_string_buffer(256), ctypes.create_string_buffer(32)
    driver.cuDeviceGet(ctypes.byref(handle), index)
    driver.cuDeviceGetName(name, len(name), handle)
    driver.cuDeviceGetPCIBusId(bus, len(bus), handle)
    driver.cuDeviceTotalMem_v2(ctypes.byref(total), handle)

    def attribute(number: int) -> int:
        value = ctypes.c_int()
        driver.cuDeviceGetAttribute(ctypes.byref(value), number, handle)
        return value.value

    free = _free_bytes(nvml, bus.value) if nvml else None
    return GpuInfo(
        index=index,
        name=name.value.decode(errors="replace"),
        capability=(attribute(_MAJOR), attribute(_MINOR)),
        total_bytes=total.value,
        free_bytes=total.value if free is None else min(free, total.value),  # A MIG slice is less than its GPU.
        bandwidth=2 * attribute(_MEMORY_KILOHERTZ) * 1e3 * attribute(_BUS_BITS) / 8,
        is_integrated=bool(attribute(_INTEGRATED)),
        driver_cuda=version.value,
    )


def _free_bytes(nvml: ctypes.CDLL, bus: bytes) -> int | None:
    """NVML has its own numbering, so GPUs are matched by their PCI bus id."""
    handle, total_free_used = ctypes.c_void_p(), (ctypes.c_ulonglong * 3)()
    if nvml.nvmlDeviceGetHandleByPciBusId_v2(bus, ctypes.byref(handle)):
        return None
    return None if nvml.nvmlDeviceGetMemoryInfo(handle, total_free_used) else int(total_free_used[1])
