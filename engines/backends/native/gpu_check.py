"""Compares a few steps on a GPU with the CPU's reference, once for each driver and each version of the libraries."""

from contextlib import closing, suppress
from dataclasses import replace

import numpy as np

from chatui.engines.backends.native.probe_model import probe_engine
from chatui.engines.core.disk_cache import DiskCache, digest
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.hardware import Device
from chatui.engines.hardware.cpu import CPU
from chatui.kernels.layouts import Floats

# Of the largest logit. Roundings to 16 bits or to int8 add up over the layers; a wrong kernel is off by about 1.
ROUNDED_MODEL_TOLERANCE = 0.05
_PROMPT_TOKENS = 20


class GpuMismatch(Exception):
    """The GPU's results are wrong."""


def check_gpu(gpu: Device, quant: str, cache_dir: str | None, monitor: Monitor) -> None:
    """Only a pass is remembered, so a fallback is explained at every load."""
    quant = quant if quant in ("none", "int8") else "int4"
    cache = DiskCache.named("gpu-checks", cache_dir)
    subject = ", ".join([gpu.identity, gpu.kernels, gpu.precision, quant, *_library_versions()])
    if cache.read(digest(subject)):
        return
    monitor.report(Progress("Checking the GPU (first time only)"))
    expected = _logits(replace(gpu, backend=CPU, name="cpu", kernels="torch", bf16=False), quant)
    error = float(np.abs(_logits(gpu, quant) - expected).max() / np.abs(expected).max())
    if not error <= ROUNDED_MODEL_TOLERANCE:
        raise GpuMismatch(
            f"they differ from the CPU's by {error:.0%}" if np.isfinite(error) else "they are not numbers"
        )
    cache.write(digest(subject), subject.encode())


def _logits(device: Device, quant: str) -> Floats:
    """A prompt, a token, another that replays its graph, and drafts."""
    with closing(probe_engine(device, quant, hidden=256, layers=2, context=_PROMPT_TOKENS + 5)) as engine:
        rows = [engine.compute(range(_PROMPT_TOKENS), "last").copy()]
        return np.concatenate([*rows, *(engine.compute(ids, "all").copy() for ids in ([7], [8], [9, 10, 11]))])


def _library_versions() -> list[str]:
    from importlib.metadata import PackageNotFoundError, version  # A load on the CPU does not wait for it.

    versions = []
    for library in ("chatui", "torch", "triton"):
        with suppress(PackageNotFoundError):
            versions.append(f"{library} {version(library)}")
    return versions
