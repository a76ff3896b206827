"""Every kernel, and a small random model, on each device beside the float32 references on the CPU."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from chatui.engines.backends.native.builder import EngineConfig, build_engine
from chatui.engines.bench.random_weights import RandomWeights
from chatui.engines.bench.shapes import shape_config
from chatui.engines.core.errors import Cancelled, ChatuiError, summary
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor, Notice, Progress
from chatui.engines.hardware import Device, choose_device, cpu_device
from chatui.engines.hardware.cpu import CPU
from chatui.engines.hardware.cuda import CUDA
from chatui.engines.hardware.registry import device_names
from chatui.engines.models.architecture import read_architecture
from chatui.kernels.layouts import Floats
from chatui.kernels.reference.ops import TorchOps
from chatui.kernels.selftest.fixtures import largest_error
from chatui.kernels.selftest.trials import Trial, every_kernel

# Of the largest logit. Roundings to 16 bits or to int8 add up over the layers; a wrong kernel is off by about 1.
ROUNDED_MODEL_TOLERANCE = 0.05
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


def devices_to_check(asked: str, monitor: Monitor) -> list[Device]:
    names = device_names() if asked == "auto" else [asked]
    # A CPU's kernels compute in float32, so they are held to it.
    return [choose_device(LoadOptions(device=name, bf16=name != "cpu"), monitor) for name in names]


def check_device(device: Device, monitor: Monitor) -> Iterator[CheckResult]:
    checks: list[tuple[str, float, Callable[[], float]]] = [
        (str(trial), trial.tolerance(device.precision), partial(_kernel_error, trial, device))
        for trial in every_kernel()
    ]
    models: list[tuple[str, int | None]] = [("dense", None), ("int4", None)]
    if device.backend.has_own_memory:
        models.append(("int4", 1))
    for layout, gpu_layers in models:
        is_exact = layout == "dense" and not device.bf16
        name = f"model-{layout}{'-split' if gpu_layers else ''}"
        tolerance = EXACT_MODEL_TOLERANCE if is_exact else ROUNDED_MODEL_TOLERANCE
        checks.append((name, tolerance, partial(_model_error, layout, gpu_layers, device)))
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
    monitor = Monitor(_refuse_fallback) if device.backend is CUDA else Monitor()
    with closing(device.open(trial.capacity, monitor)) as ops:
        return trial.error(ops, TorchOps(trial.capacity, rounds_activations=device.runs_c_kernels))


def _model_error(layout: str, gpu_layers: int | None, device: Device) -> float:
    found = _logits(layout, device, gpu_layers)
    return largest_error(found, _logits(layout, replace(REFERENCE, threads=device.threads), None))


def _logits(layout: str, device: Device, gpu_layers: int | None) -> list[Floats]:
    """A prompt, then single tokens, which replay a graph, then drafts."""
    arch = read_architecture(shape_config("tiny"), Path("tiny"))
    host = cpu_device(LoadOptions(), Monitor()) if gpu_layers else None
    config = EngineConfig(device=device, quant=layout, context=48, chunk_tokens=32, host=host, gpu_layers=gpu_layers)
    with closing(build_engine(arch, RandomWeights(layout), layout, config, Monitor(_refuse_fallback))) as engine:
        prompt = engine.feed(range(100, 120), "last").copy()
        return [prompt, *(engine.feed(ids, "all").copy() for ids in ([7], [8], [9, 10, 11]))]


def _refuse_fallback(event: Progress | Notice) -> None:
    if isinstance(event, Notice):
        raise ChatuiError(event.text)
