"""Times a Mac's GPU against its CPU on a random model, once. Either can be the faster."""

import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from chatui.engines.backends.native.builder import EngineConfig, build_engine
from chatui.engines.core.errors import Cancelled, summary
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.formats.rounding import round_to_int8
from chatui.engines.hardware import Device, apple, cpu_device
from chatui.engines.models.architecture import read_architecture
from chatui.engines.planning.machine import Machine
from chatui.kernels.layouts import ROW_MULTIPLE, Dense, Floats, Matrix, stack

PROMPT_TOKENS, REPLY_TOKENS = 64, 32
# SmolLM2-360M's shape.
CONFIG = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_hidden_layers": 32,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
    "tie_word_embeddings": True,
}


class _TiledWeights:
    """A few random rows, copied to fill each matrix: quick to make, and as slow to multiply as real weights."""

    def __init__(self, quant: str) -> None:
        self._quant, self._random = quant, np.random.default_rng(0)

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        floats = Dense(self._random.standard_normal((ROW_MULTIPLE, columns), np.float32) / np.float32(columns**0.5))
        tile: Matrix = round_to_int8(floats) if self._quant == "int8" else floats.with_width(True)
        return stack([tile] * (rows // ROW_MULTIPLE))

    def values(self, name: str, shape: tuple[int, ...]) -> Floats:
        return np.ones(shape, np.float32)


def with_timed_gpu(machine: Machine, options: LoadOptions, monitor: Monitor) -> Machine:
    """Finds out whether the GPU beats the CPU, if `--device auto` depends on that and it is not known yet."""
    gpu = machine.gpu
    if gpu is None or gpu.beats_cpu is not None or options.device != "auto":
        return machine
    return replace(machine, gpu=replace(gpu, beats_cpu=_beats_cpu(gpu, options, monitor)))


def _beats_cpu(gpu: Device, options: LoadOptions, monitor: Monitor) -> bool:
    monitor.report(Progress("Timing the GPU and the CPU (first time only)"))
    seconds = {"cpu": turn_seconds(cpu_device(LoadOptions(threads=options.threads), Monitor()), monitor)}
    try:
        seconds[gpu.name] = turn_seconds(replace(gpu, bf16=True), monitor)
    except Cancelled:
        raise
    except Exception as error:  # Not saved, since the cause may pass.
        monitor.notice(f"The Apple GPU could not be timed ({summary(error)}), so the CPU runs the model.")
        return False
    faster = min(seconds, key=seconds.__getitem__)
    monitor.notice(
        f"A short test took {seconds[gpu.name]:.2f} s on the GPU and {seconds['cpu']:.2f} s on the CPU, "
        f"so --device auto means {faster} from now on."
    )
    apple.save_timing(faster, seconds, options.cache_dir)
    return faster == gpu.name


def turn_seconds(device: Device, monitor: Monitor) -> float:
    """The better of two short chat turns, at the precision that a load on this device starts from."""

    def turn() -> float:
        engine.rewind(0)
        start = time.perf_counter()
        engine.feed(range(PROMPT_TOKENS), "last")
        for token in range(REPLY_TOKENS):
            monitor.check()
            engine.feed([token], "last")
        return time.perf_counter() - start

    quant, context, quiet = "int8" if device.runs_c_kernels else "none", PROMPT_TOKENS + REPLY_TOKENS, Monitor()
    config = EngineConfig(device=device.start(quiet), quant=quant, context=context, chunk_tokens=context)
    arch = read_architecture(CONFIG, Path("config.json"))
    with closing(build_engine(arch, _TiledWeights(quant), "timing", config, quiet)) as engine:
        return min(turn(), turn())
