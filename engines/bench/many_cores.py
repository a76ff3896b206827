"""How a step would be shared among more threads than this machine has cores. It is a model, not a measurement.

The tasks are cut as for that many threads and run on one. It leaves out the memory's limit and the barriers' own cost.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from chatui.engines.backends.native.engine import NativeEngine
from chatui.engines.core.contract import Engine
from chatui.engines.core.errors import ChatuiError
from chatui.kernels.cpu import instruction_sets

DEPTH = 100  # Within one page, where attention has the fewest tasks.
DECODE_REPEATS = 5


@dataclass(frozen=True)
class ModelledStep:
    threads: int
    tokens: int
    barriers: int
    tasks: int
    serial_s: float
    """What the leader does alone, in the kernels."""
    speedup: float
    """Over one thread."""


def model_threads(engine: Engine, counts: Sequence[int]) -> list[ModelledStep]:
    """A decode step and a chunk of a prompt, for each number of threads."""
    if not counts:
        return []
    if not isinstance(engine, NativeEngine) or engine.info.kernels not in instruction_sets():
        raise ChatuiError("--model-threads counts the C kernels' tasks, and they do not run this model. Leave it out.")
    ids = random.Random(0).choices(range(engine.info.vocab_size), k=min(engine.chunk_tokens, engine.info.context))
    depth = min(DEPTH, engine.info.context - DECODE_REPEATS)
    steps = []
    for threads in counts:
        engine.rewind(0)
        engine.feed((ids * 2)[:depth], "none")
        decodes = [_model(engine, threads, 1, partial(engine.feed, [token], "last")) for token in ids[:DECODE_REPEATS]]
        steps.append(sorted(decodes, key=lambda step: step.serial_s)[len(decodes) // 2])
        engine.rewind(0)
        steps.append(_model(engine, threads, len(ids), partial(engine.feed, ids, "last")))
    return steps


def _model(engine: NativeEngine, threads: int, tokens: int, run: Callable[[], object]) -> ModelledStep:
    from chatui.kernels.cpu.ops import CpuOps
    from chatui.kernels.cpu.runtime import Runtime

    ops = engine.ops
    assert isinstance(ops, CpuOps)
    real, ops.runtime = ops.runtime, Runtime(threads, ops.name, is_model=True)
    try:
        ops.runtime.start_profile()
        run()
        total_s = sum(ops.runtime.stop_profile().values())
        barriers, tasks, task_s, parallel_s = ops.runtime.modelled.tolist()
    finally:
        ops.runtime = real
    serial_s = total_s - task_s
    return ModelledStep(threads, tokens, int(barriers), int(tasks), serial_s, total_s / (serial_s + parallel_s))
