"""Builds a native engine on a device: allocates its buffers, places its weights and warms it up."""

import itertools
from dataclasses import dataclass

from chatui.engines.backends.native.engine import NativeEngine
from chatui.engines.core.contract import EngineInfo
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.hardware import Device
from chatui.engines.models.allocator import DeviceAllocator
from chatui.engines.models.architecture import Architecture
from chatui.engines.models.decoder import Decoder, record_shapes
from chatui.engines.models.weights import Weights

STATE_VERSION = 1  # Raise it when a change to the kernels' results outdates the states that users have saved.


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    device: Device
    quant: str
    context: int
    chunk_tokens: int
    host: Device | None = None
    """In a split, the CPU, which runs all but the last `gpu_layers` layers."""
    gpu_layers: int | None = None


def build_engine(
    arch: Architecture, weights: Weights, weights_key: str, config: EngineConfig, monitor: Monitor
) -> NativeEngine:
    """`weights_key` identifies the weights in the key of saved states."""
    placed, total = itertools.count(1), len(record_shapes(arch).matrices)

    def report() -> None:
        monitor.report(Progress("Loading", next(placed), total))

    device = config.device
    ops = device.open(config.chunk_tokens, monitor)
    try:
        if config.host:
            from chatui.engines.backends.native.split_allocator import SplitAllocator  # Most loads do without it.

            host = config.host.open(config.chunk_tokens, monitor)
            allocator: DeviceAllocator = SplitAllocator(
                ops, host, weights, config.context, report, arch=arch, gpu_layers=config.gpu_layers or 0
            )
            ops = allocator.ops
        else:
            allocator = DeviceAllocator(ops, weights, config.context, report)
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
        )
        state_key = f"{STATE_VERSION}-{weights_key}-{ops.name}-{_state_layout(config)}"
        engine = NativeEngine(decoder, allocator, info, state_key)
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
    return f"{device.name[:3]}-{device.precision}-{config.gpu_layers}"


def _warm_up(engine: NativeEngine, device: Device, monitor: Monitor) -> None:
    longest = min(engine.chunk_tokens, engine.info.context)
    steps = device.backend.warm_up_steps(device.kernels, longest, engine.draft_tokens)
    for done, (count, wanted) in enumerate(steps):
        monitor.report(Progress("Warming up", done, len(steps)))
        engine.compute([0] * count, wanted)
        engine.rewind(0)
