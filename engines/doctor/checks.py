"""Every kernel, and a small random model, on each device beside the float32 references on the CPU."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from chatui.engines.backends.native.builder import EngineConfig, build_engine
from chatui.engines.backends.native.engine import NativeEngine
from chatui.engines.backends.native.gpu_check import ROUNDED_MODEL_TOLERANCE
from chatui.engines.bench.random_weights import RandomWeights
from chatui.engines.bench.shapes import shape_config
from chatui.engines.core.contract import Feed
from chatui.engines.core.errors import Cancelled, ChatuiError, summary
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor, Notice, Progress
from chatui.engines.hardware import Device, choose_device, cpu_device
from chatui.engines.hardware.cpu import CPU
from chatui.engines.hardware.registry import device_names
from chatui.engines.models.architecture import read_architecture
from chatui.kernels.layouts import Floats
from chatui.kernels.reference.ops import TorchOps
from chatui.kernels.selftest.fixtures import largest_error
from chatui.kernels.selftest.trials import Trial, every_kernel

EXACT_MODEL_TOLERANCE = 1e-4
REFERENCE = Device(backend=CPU, name="cpu", kernels="torch", threads=1, bf16=False, free_bytes=0)


@dataclass(frozen=True)
class CheckResult:
    name: str
    tolerance: float
    error: float | None = None
    fault: str | None = None

    @property
    def passed(self) -> bool:
        return self.error is not None and self.error <= self.tolerance


@dataclass(frozen=True)
class ModelCheck:
    layout: str
    kv_cache: str = "float"
    gpu_layers: int | None = None

    def __str__(self) -> str:
        cache = "-int8-cache" if self.kv_cache == "int8" else ""
        return f"model-{self.layout}{cache}{'-split' if self.gpu_layers else ''}"

    def tolerance(self, device: Device) -> float:
        is_exact = self.layout == "dense" and self.kv_cache == "float" and not device.bf16
        return EXACT_MODEL_TOLERANCE if is_exact else ROUNDED_MODEL_TOLERANCE


def devices_to_check(asked: str, monitor: Monitor) -> list[Device]:
    names = device_names() if asked == "auto" else [asked]
    # A CPU's kernels compute in float32, so they are held to it.
    return [choose_device(LoadOptions(device=name, bf16=name != "cpu"), monitor) for name in names]


def check_device(device: Device, monitor: Monitor) -> Iterator[CheckResult]:
    checks: list[tuple[str, float, Callable[[], float]]] = [
        (str(trial), trial.tolerance(device.precision), partial(_kernel_error, trial, device))
        for trial in every_kernel()
    ]
    models = [ModelCheck("dense"), ModelCheck("int4"), ModelCheck("dense", kv_cache="int8")]
    if device.backend.has_own_memory:
        models.append(ModelCheck("int4", gpu_layers=1))
    checks += [(str(model), model.tolerance(device), partial(_model_error, model, device)) for model in models]
    for done, (name, tolerance, measure) in enumerate(checks):
        monitor.report(Progress(f"Checking {device.name}", done, len(checks)))
        try:
            error = measure()
        except Cancelled:
            raise
        except Exception as fault:
            yield CheckResult(name, tolerance, fault=summary(fault))
        else:
            if np.isfinite(error):
                yield CheckResult(name, tolerance, error)
            else:
                yield CheckResult(name, tolerance, fault="not a number")


def _kernel_error(trial: Trial, device: Device) -> float:
    # A CUDA fallback would hide a broken kernel. MPS has no kernel for some layouts, and unpacks them by design.
    monitor = Monitor(_refuse_fallback) if device.backend.name == "cuda" else Monitor()
    with closing(device.open(trial.capacity, monitor)) as ops:
        return trial.error(ops, TorchOps(trial.capacity, rounds_activations=device.runs_c_kernels))


def _model_error(model: ModelCheck, device: Device) -> float:
    found = _logits(model, device)
    return largest_error(found, _logits(replace(model, gpu_layers=None), replace(REFERENCE, threads=device.threads)))


def _logits(model: ModelCheck, device: Device) -> list[Floats]:
    """A prompt, then single tokens, which replay a graph, then drafts, then several sequences."""
    arch, layout = read_architecture(shape_config("tiny"), Path("tiny")), model.layout
    config = EngineConfig(
        device=device,
        quant=layout,
        context=48,
        chunk_tokens=32,
        kv_cache=model.kv_cache,
        parallel=3,
        host=cpu_device(LoadOptions(), Monitor()) if model.gpu_layers else None,
        gpu_layers=model.gpu_layers,
    )
    with closing(build_engine(arch, RandomWeights(layout), layout, config, Monitor(_refuse_fallback))) as engine:
        prompt = engine.feed(range(100, 120), "last").copy()
        alone = [engine.feed(ids, "all").copy() for ids in ([7], [8], [9, 10, 11])]
        return [prompt, *alone, *_logits_of_several(engine)]


def _logits_of_several(engine: NativeEngine) -> Iterator[Floats]:
    """A branch and a new prompt join, which grows the cache. Then one graph serves two mixes of three tokens."""
    first, branch, other = engine.sequence, engine.fork(engine.sequence, 10), engine.new_sequence()
    steps = [
        [Feed(first, [12], 1), Feed(other, range(30, 48), 1), Feed(branch, [13], 1)],
        [Feed(first, [14], 1), Feed(branch, [15], 1), Feed(other, [16], 1)],
        [Feed(other, [17, 18], 2), Feed(first, [19], 1)],
    ]
    for feeds in steps:
        if not all(engine.reserve(feed.sequence, len(feed.ids)) for feed in feeds):
            raise MemoryError("the KV cache cannot grow")
        yield np.concatenate(engine.step(feeds))


def _refuse_fallback(event: Progress | Notice) -> None:
    if isinstance(event, Notice):
        raise ChatuiError(event.text)
