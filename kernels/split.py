"""The operations of two devices behind one `Ops`, for a model that fits neither alone.

An operation runs where its matrix or pool is, and any other where the one before it ran. A buffer exists on each side
that uses it, and is copied across when a side is about to read what the other wrote. So no forward pass knows of the
split, whatever it passes from layer to layer.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chatui.kernels.cache_spec import CacheSpec
from chatui.kernels.effects import EFFECTS, Call, flattened
from chatui.kernels.layouts import Floats, Matrix
from chatui.kernels.ops import Chunk, KvCache, Ops, Pool, RecurrentState, Step


@dataclass(eq=False)
class Placed:
    """A matrix or a pool, on one side."""

    side: Ops
    held: Any


class PlacedPool(Placed):
    held: Pool

    def grow(self, blocks: int) -> None:
        self.held.grow(blocks)

    def shrink(self, blocks: int) -> None:
        self.held.shrink(blocks)

    def clear(self, block: int) -> None:
        self.held.clear(block)

    def copy(self, source: int, target: int) -> None:
        self.held.copy(source, target)

    def save(self, block: int) -> NDArray[np.uint8]:
        return self.held.save(block)

    def load(self, block: int, saved: NDArray[np.uint8]) -> None:
        self.held.load(block, saved)


@dataclass(eq=False)
class Mirrored:
    """A buffer or a constant, made on a side when that first needs it."""

    shape: tuple[int, ...]
    make: Callable[[Ops], Any]
    copies: dict[Ops, Any] = field(default_factory=dict)
    writer: Ops | None = None  # The side whose copy is newer than the other's, if one is.

    def on(self, side: Ops) -> Any:
        if side not in self.copies:
            self.copies[side] = self.make(side)
        return self.copies[side]

    def __getitem__(self, index: tuple[slice, slice]) -> "ColumnView":
        return ColumnView(self, range(self.shape[1])[index[1]])

    def bring_to(self, side: Ops, count: int) -> None:
        if self.writer is not None and self.writer is not side:
            rows = min(count, self.shape[0])
            side.write(self.on(side), self.writer.read(self.on(self.writer), rows))
            self.writer = None


@dataclass(frozen=True)
class ColumnView:
    whole: Mirrored
    columns: range

    @property
    def shape(self) -> tuple[int, int]:
        return self.whole.shape[0], len(self.columns)

    def __getitem__(self, index: tuple[slice, slice]) -> "ColumnView":
        return ColumnView(self.whole, self.columns[index[1]])


class Segment:
    """Operations that follow each other on one side."""

    def __init__(self, side: Ops, calls: list[Call]) -> None:
        self._side = side
        self._inputs: set[Mirrored] = set()
        self._outputs: set[Mirrored] = set()
        for call in calls:
            # A buffer that is written only in part is an input too: its other columns must not go stale.
            partly_written = [item for item in call.writes() if isinstance(item, ColumnView)]
            self._inputs |= _buffers(call.reads() + partly_written) - self._outputs
            self._outputs |= _buffers(call.writes())
        bound = [_bind(call, side) for call in calls]

        def operations() -> None:
            for operation in bound:
                operation()

        self._step = side.record(operations)

    def run(self, chunks: Sequence[Chunk]) -> None:
        count = sum(chunk.tokens for chunk in chunks)
        for buffer in self._inputs:
            buffer.bring_to(self._side, count)
        self._step.run(chunks)
        for buffer in self._outputs:
            buffer.writer = self._side


@dataclass
class SplitStep:
    segments: list[Segment]

    def run(self, chunks: Sequence[Chunk]) -> None:
        for segment in self.segments:
            segment.run(chunks)


class SplitOps:
    """New matrices and pools go to `placing_on`, which the loader sets as it goes."""

    def __init__(self, gpu: Ops, host: Ops) -> None:
        self.gpu, self.host, self.placing_on = gpu, host, gpu
        self.name, self.device = f"{gpu.name}+{host.name}", f"{gpu.device}+{host.device}"
        self.capacity = min(gpu.capacity, host.capacity)
        self._calls: list[Call] = []

    def close(self) -> None:
        self.gpu.close()
        self.host.close()

    def buffer(self, width: int) -> Mirrored:
        return Mirrored((self.capacity, width), lambda side: side.buffer(width))

    def float_buffer(self, rows: int, width: int) -> Mirrored:
        return Mirrored((rows, width), lambda side: side.float_buffer(rows, width))

    def constant(self, values: Floats) -> Mirrored:
        return Mirrored(values.shape, lambda side: side.constant(values))

    def matrix(self, matrix: Matrix) -> Placed:
        return Placed(self.placing_on, self.placing_on.matrix(matrix))

    def kv_cache(self, spec: CacheSpec) -> KvCache:
        return PlacedPool(self.placing_on, self.placing_on.kv_cache(spec))

    def recurrent_state(self, rows: int, width: int) -> RecurrentState:
        return PlacedPool(self.placing_on, self.placing_on.recurrent_state(rows, width))

    def record(self, operations: Callable[[], None]) -> Step:
        calls = self._calls = []
        try:
            operations()
        finally:
            self._calls = []
        sides = [_required_side(call) for call in calls]
        side = router_side = next((side for side in sides if side), self.gpu)
        placed = []
        for call, required in zip(calls, sides, strict=True):
            side = required or side
            placed.append((side, call))
            if call.operation == "route":
                router_side = side
            elif call.operation == "combine":  # The experts may lie apart from the rest of their layer.
                side = router_side
        runs = itertools.groupby(placed, key=lambda pair: pair[0])
        return SplitStep([Segment(side, [call for _, call in pairs]) for side, pairs in runs])

    def set_tokens(self, ids: Sequence[int]) -> None:
        self.gpu.set_tokens(ids)
        self.host.set_tokens(ids)

    def read(self, buffer: Mirrored, rows: int) -> Floats:
        side = buffer.writer or next(iter(buffer.copies), self.host)
        return side.read(buffer.on(side), rows)

    def write(self, buffer: Mirrored, values: Floats) -> None:
        """To each side that uses the buffer, so that neither has to read it back from the other."""
        sides = list(buffer.copies) or [self.host]
        for side in sides:
            side.write(buffer.on(side), values)
        if len(sides) == 1:
            buffer.writer = sides[0]

    def __getattr__(self, name: str) -> Callable[..., None]:
        """The operations within a step are recorded, for `record` to deal out to the two sides."""
        if name not in EFFECTS:
            raise AttributeError(name)
        return lambda *arguments, **keywords: self._calls.append(Call(name, arguments, keywords))


def _required_side(call: Call) -> Ops | None:
    placed = [item for item in flattened([*call.arguments, *call.keywords.values()]) if isinstance(item, Placed)]
    return placed[0].side if placed else None


def _bind(call: Call, side: Ops) -> Callable[[], None]:
    keywords = {name: _on(side, value) for name, value in call.keywords.items()}
    return partial(getattr(side, call.operation), *_on(side, call.arguments), **keywords)


def _buffers(items: list[Any]) -> set[Mirrored]:
    wholes = [item.whole if isinstance(item, ColumnView) else item for item in items]
    return {item for item in wholes if isinstance(item, Mirrored)}


def _on(side: Ops, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_on(side, item) for item in value)
    if isinstance(value, ColumnView):
        return value.whole.on(side)[:, value.columns.start : value.columns.stop]
    if isinstance(value, Mirrored):
        return value.on(side)
    return value.held if isinstance(value, Placed) else value
