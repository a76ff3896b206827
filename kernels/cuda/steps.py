"""A recorded step: launched one by one when it is long, replayed as a CUDA graph when it is short."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch

from chatui.kernels.cuda import SHORT_STEP
from chatui.kernels.cuda.inputs import UsedPools
from chatui.kernels.cuda.launch import Action
from chatui.kernels.ops import Chunk

# What one operation does for a given number of tokens. Kernels read all else from the GPU: see `inputs.py`.
Stage = Callable[[int], Action | Sequence[Action]]
Capture = Callable[[Sequence[Action]], Action]


def capture_graph(actions: Sequence[Action]) -> Action:
    """Runs nothing. The kernels must have run before, since loading one is not allowed during a capture."""
    graph = torch.cuda.CUDAGraph()
    # `torch.cuda.graph` would also collect garbage and empty the allocator's cache, in the middle of a reply.
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            for action in actions:
                action()
        finally:
            graph.capture_end()
    return graph.replay


class StepRunner(Protocol):
    def running(self, chunks: Sequence[Chunk], pools: UsedPools) -> AbstractContextManager[None]: ...

    def try_capture(self, actions: Sequence[Action]) -> Sequence[Action]: ...


class TritonStep:
    def __init__(self, ops: StepRunner, stages: list[Stage], pools: UsedPools) -> None:
        self._ops, self._stages, self._pools = ops, stages, pools
        self._replays: dict[int, Sequence[Action]] = {}

    def actions(self, count: int) -> Iterator[Action]:
        for stage in self._stages:
            planned = stage(count)
            yield from planned if isinstance(planned, Sequence) else [planned]

    def drop_graphs(self) -> None:
        self._replays.clear()

    def run(self, chunks: Sequence[Chunk]) -> None:
        count = sum(chunk.tokens for chunk in chunks)
        with self._ops.running(chunks, self._pools):
            if count > SHORT_STEP:
                _run_all(self.actions(count))
            elif count in self._replays:
                _run_all(self._replays[count])
            else:
                actions = list(self.actions(count))
                _run_all(actions)
                self._replays[count] = self._ops.try_capture(actions)


def _run_all(actions: Iterator[Action] | Sequence[Action]) -> None:
    for action in actions:
        action()
