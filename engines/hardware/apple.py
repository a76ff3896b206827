"""The MPS back end: the GPU of a Mac with Apple silicon.

Either it or the CPU can be the faster. The native engine times the two once, and the result is kept here.
"""

import gc
import json
import platform
import sys

from chatui.engines.core.disk_cache import DiskCache
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.paths import cache_folder
from chatui.engines.core.progress import Monitor
from chatui.engines.hardware.cores_and_memory import available_memory, compute_threads
from chatui.engines.hardware.device import Device, WarmUpStep
from chatui.engines.hardware.torch_devices import configure_torch, start_torch
from chatui.kernels.ops import Ops

VERSION = 1
PACKED_QUANTS = ("int8", "int4", "Q8_0", "Q4_0", "Q4_1")
GPU_MEMORY_SHARE = 2 / 3  # About what macOS lets the GPU take of the unified memory.
_TIMING_FILE = "faster-device.json"


class MpsBackend:
    name = "mps"
    has_own_memory = False

    def device_names(self) -> list[str]:
        return ["mps"] if has_gpu() else []

    def why_absent(self) -> str:
        return "it is not a Mac with Apple silicon"

    def find(self, options: LoadOptions, monitor: Monitor) -> Device | None:
        if not has_gpu():
            return None
        return Device(
            backend=self,
            name="mps",
            kernels="torch",
            threads=compute_threads(options.threads),
            bf16=options.bf16 is not False,
            free_bytes=_free_bytes(),
            beats_cpu=_saved_result(options.cache_dir),
        )

    def start(self, device: Device, monitor: Monitor) -> Device:
        start_torch(device, monitor)
        return device

    def open(self, device: Device, capacity: int, monitor: Monitor) -> Ops:
        from chatui.kernels.mps.ops import MpsOps

        return MpsOps(capacity, device.name, configure_torch(device), monitor.notice)

    def release(self) -> None:
        torch = sys.modules.get("torch")
        if torch and torch.backends.mps.is_available():
            gc.collect()
            torch.mps.empty_cache()

    def chunk_tokens(self, kernels: str, parameters: int) -> int:
        return 512

    def warm_up_steps(self, kernels: str, chunk_tokens: int, draft_tokens: int) -> list[WarmUpStep]:
        return [(1, "last"), (chunk_tokens, "last")]

    def has_kernel_for(self, quant: str) -> bool:
        return quant in PACKED_QUANTS


MPS = MpsBackend()


def has_gpu() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


def save_timing(faster: str, seconds: dict[str, float], cache_dir: str | None) -> None:
    record = {**_versions(), "faster": faster, "seconds": seconds}
    DiskCache(cache_folder(cache_dir)).write(_TIMING_FILE, json.dumps(record).encode())


def _saved_result(cache_dir: str | None) -> bool | None:
    """Whether the GPU was the faster. None if there is no timing, or it is from other software."""
    try:
        record = dict(json.loads(DiskCache(cache_folder(cache_dir)).read(_TIMING_FILE) or b"{}"))
    except (ValueError, TypeError, RecursionError):
        return None
    if record.get("faster") not in ("cpu", "mps"):
        return None
    if any(record.get(key) != value for key, value in _versions().items()):
        return None
    return bool(record["faster"] == "mps")


def _versions() -> dict[str, object]:
    from importlib.metadata import version

    return {"version": VERSION, "system": platform.platform(), "chatui": version("chatui"), "torch": version("torch")}


def _free_bytes() -> int:
    import psutil

    return min(available_memory(), int(psutil.virtual_memory().total * GPU_MEMORY_SHARE))
