"""A recorded step: launched one by one when it is long, replayed as a CUDA graph when it is short."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch

from chatui.kernels.cuda import SHORT_STEP
from chatui.kernels.cuda.launch import Action

# What one operation does for a given number of tokens. The position is not an argument: kernels read it from the GPU.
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
    def running(self, count: int, position: int) -> AbstractContextManager[None]: ...

    def try_capture(self, actions: Sequence[Action]) -> Sequence[Action]: ...


class TritonStep:
    def __init__(self, ops: StepRunner, stages: list[Stage]) -> None:
        self._ops, self._stages = ops, stages
        self._replays: dict[int, Sequence[Action]] = {}

    def actions(self, count: int) -> Iterator[Action]:
        for stage in self._stages:
            planned = stage(count)
            yield from planned if isinstance(planned, Sequence) else [planned]

    def run(self, count: int, position: int) -> None:
        with self._ops.running(count, position):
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
