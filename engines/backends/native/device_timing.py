"""Times a Mac's GPU against its CPU, once for each kind of model. Either can be the faster."""

import time
from contextlib import closing
from dataclasses import replace

from chatui.engines.backends.native.probe_model import probe_engine
from chatui.engines.core.errors import Cancelled, summary
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.hardware import Device, apple, cpu_device
from chatui.engines.planning.machine import Machine
from chatui.engines.planning.profile import Profile

PROMPT_TOKENS, REPLY_TOKENS = 128, 32
# Both the bytes and the GPU's launches grow with the layers, so a few of the model's own width stand for them all.
# Together they must outgrow the CPU's caches.
LEAST_WEIGHTS = 300_000_000
_WEIGHTS_PER_SQUARE = 11.5  # In a layer of the probe, over the square of its width.


def with_timed_gpu(machine: Machine, profile: Profile, options: LoadOptions, monitor: Monitor) -> Machine:
    """Finds out whether the GPU beats the CPU, if `--device auto` depends on that and it is not known yet."""
    gpu = machine.gpu
    if gpu is None or gpu.beats_cpu is None or profile.timing_kind in gpu.beats_cpu or options.device != "auto":
        return machine
    results = {**gpu.beats_cpu, profile.timing_kind: _beats_cpu(gpu, profile, options, monitor)}
    return replace(machine, gpu=replace(gpu, beats_cpu=results))


def _beats_cpu(gpu: Device, profile: Profile, options: LoadOptions, monitor: Monitor) -> bool:
    monitor.report(Progress("Timing the GPU and the CPU (once for this size of model)"))
    on_cpu = turn_seconds(cpu_device(LoadOptions(threads=options.threads), Monitor()), profile, monitor)
    try:
        on_gpu = turn_seconds(replace(gpu, bf16=True), profile, monitor)
    except Cancelled:
        raise
    except Exception as error:  # Not saved, since the cause may pass.
        monitor.notice(f"The Apple GPU could not be timed ({summary(error)}), so the CPU runs the model.")
        return False
    monitor.notice(
        f"A short test took {on_gpu:.2f} s on the GPU and {on_cpu:.2f} s on the CPU, "
        f"so --device auto means {gpu.name if on_gpu < on_cpu else 'cpu'} for models like this one."
    )
    apple.save_timing(profile.timing_kind, on_gpu < on_cpu, options.cache_dir)
    return on_gpu < on_cpu


def turn_seconds(device: Device, profile: Profile, monitor: Monitor) -> float:
    """The better of two short chat turns, at the precision that a load on this device starts from."""

    def turn() -> float:
        engine.rewind(0)
        start = time.perf_counter()
        engine.feed(range(PROMPT_TOKENS), "last")
        for token in range(REPLY_TOKENS):
            monitor.check()
            engine.feed([token], "last")
        return time.perf_counter() - start

    quant = "int4" if profile.stored_quant else "int8" if device.runs_c_kernels else "none"
    layers = min(int(LEAST_WEIGHTS / _WEIGHTS_PER_SQUARE / profile.hidden**2) + 1, profile.layers)
    context = PROMPT_TOKENS + REPLY_TOKENS
    with closing(probe_engine(device.start(Monitor()), quant, profile.hidden, layers, context)) as engine:
        return min(turn(), turn())
