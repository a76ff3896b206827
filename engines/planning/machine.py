"""What the planner knows about this machine: its free memory, its memory bandwidth and its GPU."""

import platform
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import msgspec

from chatui.engines.core.contract import EngineInfo
from chatui.engines.core.disk_cache import DiskCache
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor
from chatui.engines.hardware import llama_cpp_gpu
from chatui.engines.hardware.cores_and_memory import available_memory, compute_threads
from chatui.engines.hardware.cpu import cpu_kernels
from chatui.engines.hardware.device import Device
from chatui.engines.hardware.registry import backend_of, find_gpu

VERSION = 1
_PROBE_BYTES = 256 << 20
_KEPT_MEASUREMENTS = 8
_MEASURE_AGAIN_AFTER_S = 600


@dataclass(frozen=True)
class Machine:
    free_bytes: int
    """Of RAM."""
    gpu: Device | None = None
    """The one that the options choose."""
    bandwidth: float = 0.0
    """Of RAM in bytes per second, or 0 if it has not been measured."""
    cpu_kernels: str = field(default_factory=cpu_kernels)

    @property
    def runs_c_kernels(self) -> bool:
        return self.cpu_kernels not in ("torch", "triton")

    @cached_property
    def llama_cpp_gpu(self) -> Device | None:
        """It is looked for only when a GGUF file asks, since that may import llama.cpp."""
        return llama_cpp_gpu.find_llama_cpp_gpu()

    @property
    def gpu_memory(self) -> int | None:
        """The free bytes of a GPU that has its own memory."""
        return self.gpu.free_bytes if self.gpu and self.gpu.backend.has_own_memory else None


def find_machine(options: LoadOptions, monitor: Monitor) -> Machine:
    """For a load. Raises `ChatuiError` if the options name a device that is not there."""
    return Machine(available_memory(), find_gpu(options, monitor))


def this_machine(options: LoadOptions) -> Machine:
    """For an estimate. It leaves a wrong `--device` for the load to report."""
    try:
        return find_machine(options, Monitor())
    except ChatuiError:
        return Machine(available_memory())


def refreshed(machine: Machine) -> Machine:
    """With the RAM that is free now, such as after a download."""
    return replace(machine, free_bytes=available_memory())


def start_gpu(machine: Machine, options: LoadOptions, monitor: Monitor) -> Machine:
    """With `--device auto`, a GPU that does not start gives way to the next, and the last to the CPU."""
    try:
        return replace(machine, gpu=machine.gpu and machine.gpu.start(monitor))
    except ChatuiError as error:
        if machine.gpu and machine.gpu.runners_up:
            best, *others = machine.gpu.runners_up
            monitor.notice(f"{error} Trying {best.name}.")
            return start_gpu(replace(machine, gpu=replace(best, runners_up=tuple(others))), options, monitor)
        if options.device != "auto":
            raise ChatuiError(f"{error} Run chatui doctor, or use --device cpu.") from error
        monitor.notice(f"{error} The CPU runs the model.")
        return replace(machine, gpu=None)


def after_loading(machine: Machine, loaded: EngineInfo) -> Machine:
    """What a draft model leaves. A GPU's free memory is measured again when it starts."""
    if loaded.device != "cpu":
        return machine
    return replace(machine, free_bytes=max(0, machine.free_bytes - loaded.weight_bytes))


def after_unloading(machine: Machine, loaded: EngineInfo | None) -> Machine:
    """The machine as it will be once the loaded model has been closed."""
    if loaded is None:
        return machine
    gpu = machine.gpu
    if gpu and gpu.backend.name == backend_of(loaded.device).name:
        machine = replace(machine, gpu=replace(gpu, free_bytes=gpu.free_bytes + loaded.weight_bytes))
        if gpu.backend.has_own_memory:
            return machine
    # Packed weights are mapped from their file, so the system already counts them as free.
    is_mapped = loaded.engine == "native" and loaded.device == "cpu" and loaded.quant != "none"
    if is_mapped:
        return machine
    return replace(machine, free_bytes=machine.free_bytes + loaded.weight_bytes)


def with_bandwidth(machine: Machine, options: LoadOptions, *, is_busy: bool = False) -> Machine:
    """With the RAM bandwidth: the best of the last few measurements, since other work can only slow one down."""
    threads = compute_threads(options.threads)
    cache = DiskCache.named("profiles", options.cache_dir)
    name = f"bandwidth-{platform.node()}-{threads}.v{VERSION}.json"
    results: list[float] = []
    is_due = True
    with suppress(OSError, ValueError):
        results = msgspec.json.decode(cache.read(name) or b"[]", type=list[float])
        is_due = not results or time.time() - (cache.folder / name).stat().st_mtime > _MEASURE_AGAIN_AFTER_S
    can_measure = machine.runs_c_kernels and machine.free_bytes > 2 * _PROBE_BYTES
    if is_due and can_measure and not is_busy:
        with suppress(OSError, MemoryError):
            results.append(_measure_bandwidth(threads))
            cache.write(name, msgspec.json.encode(results[-_KEPT_MEASUREMENTS:]))
    return replace(machine, bandwidth=max(results, default=0.0))


def _measure_bandwidth(threads: int) -> float:
    """Takes about a fifth of a second."""
    from chatui.kernels.cpu.bandwidth import BandwidthProbe

    probe = BandwidthProbe(threads, _PROBE_BYTES)
    return max(probe.bytes_per_second(2) for _ in range(6))
