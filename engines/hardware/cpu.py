"""The CPU back end: the C kernels, or torch where they were not compiled."""

import os

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor
from chatui.engines.hardware.cores_and_memory import available_memory, compute_threads
from chatui.engines.hardware.device import Device, WarmUpStep
from chatui.engines.hardware.torch_devices import open_torch_ops
from chatui.kernels.cpu import instruction_sets
from chatui.kernels.ops import Ops


class CpuBackend:
    name = "cpu"
    has_own_memory = False

    def device_names(self) -> list[str]:
        return ["cpu"]

    def why_absent(self) -> str:
        return "it has only one CPU device"

    def find(self, options: LoadOptions, monitor: Monitor) -> Device:
        return cpu_device(options, monitor)

    def start(self, device: Device, monitor: Monitor) -> Device:
        return device

    def open(self, device: Device, capacity: int, monitor: Monitor) -> Ops:
        if not device.runs_c_kernels:
            return open_torch_ops(device, capacity, monitor)
        from chatui.kernels.cpu.ops import CpuOps
        from chatui.kernels.cpu.runtime import Runtime

        try:
            return CpuOps(capacity, Runtime(device.threads, device.kernels), half_cache=device.bf16)
        except OSError as error:
            raise ChatuiError(f"The system refused {device.threads} threads. Choose fewer with --threads.") from error

    def release(self) -> None:
        """Freed arrays go back to the system at once."""

    def chunk_tokens(self, kernels: str, parameters: int) -> int:
        """Whole tiles of the C kernels. Larger models take shorter chunks, so that a cancel stays prompt."""
        if parameters < 2.5e9:
            return 264
        return 144 if parameters < 6e9 else 72

    def warm_up_steps(self, kernels: str, chunk_tokens: int, draft_tokens: int) -> list[WarmUpStep]:
        return []

    def has_kernel_for(self, quant: str) -> bool:
        return True

    def bits_held(self, quant: str) -> tuple[float, float] | None:
        return None


CPU = CpuBackend()


def cpu_device(options: LoadOptions, monitor: Monitor) -> Device:
    kernels = cpu_kernels()
    _check_kernels(kernels, monitor)
    return Device(
        backend=CPU,
        name="cpu",
        kernels=kernels,
        threads=compute_threads(options.threads),
        bf16=uses_bf16(kernels, options),
        free_bytes=available_memory(),
        has_bfloat16=kernels != "triton",  # Triton's interpreter has none.
    )


def cpu_kernels() -> str:
    """Those that `CHATUI_KERNELS` names, or else the fastest."""
    return os.environ.get("CHATUI_KERNELS") or _available_kernels()[0]


def uses_bf16(kernels: str, options: LoadOptions) -> bool:
    """Few CPUs multiply bfloat16 quickly, so torch takes float32. The C kernels only store bfloat16."""
    if options.bf16 is None:
        return kernels != "torch"
    return options.bf16


def _available_kernels() -> list[str]:
    kernels = [*instruction_sets(), "torch"]
    if os.environ.get("TRITON_INTERPRET") == "1":
        kernels.append("triton")
    return kernels


def _check_kernels(kernels: str, monitor: Monitor) -> None:
    if os.environ.get("CHATUI_KERNELS"):
        available = _available_kernels()
        if kernels not in available:
            raise ChatuiError(f"CHATUI_KERNELS is {kernels!r}, but this machine runs only {', '.join(available)}.")
    elif kernels == "torch":
        monitor.notice(
            "chatui was installed without its C kernels, so it runs on torch, several times slower. "
            "Install a C compiler (gcc or clang), then install chatui again."
        )
    elif kernels == "portable":
        monitor.notice("This CPU has neither AVX2 nor NEON dot products, so the slower portable kernels run.")
