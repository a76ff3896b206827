"""The MPS back end: the GPU of a Mac with Apple silicon.

Either it or the CPU can be the faster. The native engine times the two once for each kind of model, and the results
are kept here.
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

VERSION = 2
# The bits of a layer's weight and of the head's, in `kernels/mps/`. GGUF files keep their head, and some matrices of a
# mix, as Q6_K, which is expanded to 16 bits like any quantization that is not listed.
PACKED_BITS = {
    **dict.fromkeys(("int8", "Q8_0", "MLX-8bit"), (10.0, 10.0)),
    "int4": (5.0, 10.0),
    **dict.fromkeys(("Q4_0", "Q4_1", "Q4_K", "MLX-4bit", "ternary"), (5.0, 16.0)),
    "Q4_K_S": (5.3, 16.0),
    "Q4_K_M": (7.0, 16.0),
    **dict.fromkeys(("Q5_0", "Q5_1", "Q5_K", "Q5_K_S"), (10.0, 16.0)),
    "Q5_K_M": (11.0, 16.0),
}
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
            beats_cpu=_saved_results(options.cache_dir),
            identity=platform.platform(),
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
        return quant in PACKED_BITS

    def bits_held(self, quant: str) -> tuple[float, float] | None:
        return None if quant == "none" else PACKED_BITS.get(quant, (16.0, 16.0))


MPS = MpsBackend()


def has_gpu() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


def save_timing(kind: str, is_gpu_faster: bool, cache_dir: str | None) -> None:
    record = {**_versions(), "gpu_is_faster": _saved_results(cache_dir) | {kind: is_gpu_faster}}
    DiskCache(cache_folder(cache_dir)).write(_TIMING_FILE, json.dumps(record).encode())


def _saved_results(cache_dir: str | None) -> dict[str, bool]:
    """Empty if they are from other software."""
    try:
        record = dict(json.loads(DiskCache(cache_folder(cache_dir)).read(_TIMING_FILE) or b"{}"))
        results = {kind: is_faster is True for kind, is_faster in dict(record.get("gpu_is_faster", {})).items()}
    except (ValueError, TypeError, RecursionError):
        return {}
    return results if results and all(record.get(key) == value for key, value in _versions().items()) else {}


def _versions() -> dict[str, object]:
    from importlib.metadata import version

    return {"version": VERSION, "system": platform.platform(), "chatui": version("chatui"), "torch": version("torch")}


def _free_bytes() -> int:
    import psutil

    return min(available_memory(), int(psutil.virtual_memory().total * GPU_MEMORY_SHARE))
