"""The CUDA back end. GPUs are listed through the driver and NVML, which needs no torch and takes no GPU memory."""

import ctypes
import gc
import importlib.util
import os
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor
from chatui.engines.hardware.cores_and_memory import compute_threads
from chatui.engines.hardware.device import Device, WarmUpStep
from chatui.engines.hardware.torch_devices import open_torch_ops, start_torch
from chatui.kernels.cuda import SHORT_STEP, STEP_CLASSES
from chatui.kernels.ops import Ops

CUDA_CONTEXT_BYTES = 600_000_000  # What the driver takes on a GPU for each process that uses it.
_IS_WINDOWS = sys.platform == "win32"
DRIVER_LIBRARY = "nvcuda.dll" if _IS_WINDOWS else "libcuda.so.1"
NVML_LIBRARY = "nvml.dll" if _IS_WINDOWS else "libnvidia-ml.so.1"
# From CUdevice_attribute in cuda.h.
_MEMORY_KILOHERTZ, _BUS_BITS, _MAJOR, _MINOR = 36, 37, 75, 76


@dataclass(frozen=True)
class GpuInfo:
    index: int  # As torch counts: the driver has applied CUDA_VISIBLE_DEVICES.
    name: str
    capability: tuple[int, int]
    total_bytes: int
    free_bytes: int
    bandwidth: float  # Peak bytes per second.

    @property
    def device(self) -> str:
        return f"cuda:{self.index}"


class CudaBackend:
    name = "cuda"
    has_own_memory = True

    def device_names(self) -> list[str]:
        return [gpu.device for gpu in visible_gpus()] if torch_has_cuda() else []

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
        """The GPU with the most free memory, unless the options name one."""
        allowed = visible_gpus()
        if index := options.device.partition(":")[2]:
            allowed = [gpu for gpu in allowed if gpu.index == int(index)]
        if not allowed:
            return None
        if not torch_has_cuda():
            _report_cpu_torch(allowed[0], options, monitor)
            return None
        best, *others = sorted(allowed, key=lambda gpu: gpu.free_bytes, reverse=True)
        return Device(
            backend=self,
            name=best.device,
            kernels=_kernels(monitor),
            threads=compute_threads(options.threads),
            bf16=options.bf16 is not False,
            free_bytes=_usable_bytes(best),
            has_bfloat16=best.capability >= (8, 0),
            other_free_bytes=sum(map(_usable_bytes, others)),
            bandwidth=best.bandwidth,
        )

    def start(self, device: Device, monitor: Monitor) -> Device:
        start_torch(device, monitor)
        import torch

        torch.cuda.empty_cache()
        return replace(device, free_bytes=torch.cuda.mem_get_info(device.name)[0])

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
            steps += [(count, "none") for count in STEP_CLASSES if count < chunk_tokens]
        return steps

    def has_kernel_for(self, quant: str) -> bool:
        return True


CUDA = CudaBackend()


def torch_has_cuda() -> bool:
    """Read from torch's version.py, because importing it takes seconds. True if that file does not tell."""
    spec = importlib.util.find_spec("torch")
    try:
        version = Path(spec.origin).with_name("version.py").read_text() if spec and spec.origin else ""
    except OSError:
        return True
    return not re.search(r"^cuda\b.*=\s*None", version, re.MULTILINE)


def _usable_bytes(gpu: GpuInfo) -> int:
    return max(0, gpu.free_bytes - CUDA_CONTEXT_BYTES)


def _report_cpu_torch(gpu: GpuInfo, options: LoadOptions, monitor: Monitor) -> None:
    problem = f"This machine has a CUDA GPU ({gpu.name}), but its torch was built without CUDA"
    advice = "Install a CUDA build of torch (see pytorch.org)"
    if options.device != "auto":
        raise ChatuiError(f"{problem}. {advice}, or use --device cpu.")
    monitor.notice(f"{problem}, so the CPU runs the model. {advice}.")


def _kernels(monitor: Monitor) -> str:
    if os.environ.get("CHATUI_KERNELS") == "torch":
        return "torch"
    if importlib.util.find_spec("triton"):
        return "triton"
    monitor.notice(
        "Triton is not installed, so the GPU runs torch's operations, which are slower. "
        "A quantized model may be faster with --device cpu."
    )
    return "torch"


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
    handle, total = ctypes.c_int(), ctypes.c_size_t()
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
    )


def _free_bytes(nvml: ctypes.CDLL, bus: bytes) -> int | None:
    """NVML has its own numbering, so GPUs are matched by their PCI bus id."""
    handle, total_free_used = ctypes.c_void_p(), (ctypes.c_ulonglong * 3)()
    if nvml.nvmlDeviceGetHandleByPciBusId_v2(bus, ctypes.byref(handle)):
        return None
    return None if nvml.nvmlDeviceGetMemoryInfo(handle, total_free_used) else int(total_free_used[1])
