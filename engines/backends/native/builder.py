"""Builds a native engine on a device: allocates its buffers, places its weights and warms it up."""

import itertools
import sys

from msgspec import Struct

from chatui.engines.backends.native.cache_memory import CacheMemory
from chatui.engines.backends.native.engine import NativeEngine
from chatui.engines.core.contract import EngineInfo
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.hardware import Device
from chatui.engines.hardware.cores_and_memory import available_memory
from chatui.engines.models.allocator import DeviceAllocator
from chatui.engines.models.architecture import Architecture
from chatui.engines.models.decoder import Decoder, record_shapes
from chatui.engines.models.weights import Weights

STATE_VERSION = 2  # Raise it when a change to the kernels' results outdates the states that users have saved.


class EngineConfig(Struct, frozen=True, kw_only=True):
    device: Device
    quant: str
    context: int
    chunk_tokens: int
    whole_picture_tokens: int = 0
    kv_cache: str = "float"
    parallel: int = 1
    cache_budget: int = sys.maxsize
    checks_free_ram: bool = False
    """Whether the cache stops growing when other programs have taken the RAM that its budget counted on."""
    host: Device | None = None
    """In a split, the CPU, which runs all but the last `gpu_layers` layers."""
    gpu_layers: int | None = None
    cpu_experts: int = 0
    warms_up: bool = True


def build_engine(
    arch: Architecture, weights: Weights, weights_key: str, config: EngineConfig, monitor: Monitor
) -> NativeEngine:
    """`weights_key` identifies the weights in the key of saved states."""
    placed, total = itertools.count(1), len(record_shapes(arch).matrices)

    def report() -> None:
        monitor.report(Progress("Loading", next(placed), total))

    device, int8_cache = config.device, config.kv_cache == "int8"
    capacity = max(config.chunk_tokens, config.whole_picture_tokens)
    ops = device.open(capacity, monitor)
    try:
        if config.host:
            from chatui.engines.backends.native.split_allocator import SplitAllocator  # Most loads do without it.

            host = config.host.open(capacity, monitor)
            allocator: DeviceAllocator = SplitAllocator(
                ops,
                host,
                weights,
                int8_cache,
                report,
                arch=arch,
                gpu_layers=config.gpu_layers or 0,
                cpu_experts=config.cpu_experts,
            )
            ops = allocator.ops
        else:
            allocator = DeviceAllocator(ops, weights, int8_cache, report)
        decoder = Decoder(allocator, arch)
        info = EngineInfo(
            engine="native",
            device=ops.device,
            kernels=ops.name,
            quant=config.quant,
            bf16=device.bf16,
            weight_bytes=allocator.weight_bytes,
            context=config.context,
            vocab_size=arch.vocabulary,
            threads=device.threads,
            kv_cache=config.kv_cache,
            parallel=min(config.parallel, ops.capacity),
        )
        weights_key += "-mtp" if arch.mtp_layer else ""
        state_key = f"{STATE_VERSION}-{weights_key}-{ops.name}-{config.kv_cache}-{_state_layout(config)}"
        free_ram = available_memory if config.checks_free_ram else None
        memory = CacheMemory(allocator, device.bf16, config.cache_budget, free_ram)
        engine = NativeEngine(decoder, allocator, memory, info, state_key, config.chunk_tokens)
        if config.warms_up:
            _warm_up(engine, device, monitor)
    except BaseException:
        ops.close()
        raise
    return engine


def _state_layout(config: EngineConfig) -> str:
    """All else that decides the bytes of a saved state."""
    device = config.device
    if device.runs_c_kernels:
        return str(device.bf16)
    return f"{device.name[:3]}-{device.precision}-{config.gpu_layers}-{config.cpu_experts}"


def _warm_up(engine: NativeEngine, device: Device, monitor: Monitor) -> None:
    longest = min(engine.chunk_tokens, engine.info.context)
    most_outputs = min(max(engine.draft_tokens + 1, engine.info.parallel), longest)
    steps = device.backend.warm_up_steps(device.kernels, longest, most_outputs - 1)
    for done, (count, wanted) in enumerate(steps):
        monitor.report(Progress("Warming up", done, len(steps)))
        engine.compute([0] * count, wanted)
        engine.rewind(0)
