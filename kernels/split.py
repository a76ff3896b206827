"""The operations of two devices behind one `Ops`, for a model that fits neither alone.

An operation runs where its matrix or cache is, and any other where the one before it ran. A buffer exists on each side
that uses it, and is copied across when a side is about to read what the other wrote. So no forward pass knows of the
split, whatever it passes from layer to layer.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chatui.kernels.layouts import Floats, Matrix
from chatui.kernels.ops import KvCache, Ops, Step

# These read their first argument. All others only write it, and `linear` writes its projections' buffers.
_READS_FIRST = ("add", "rotate", "take_last", "linear")


@dataclass(eq=False)
class Placed:
    """A matrix or a cache, on one side."""

    side: Ops
    held: Any

    def save(self, length: int) -> NDArray[np.uint8]:
        saved: NDArray[np.uint8] = self.held.save(length)
        return saved

    def load(self, saved: NDArray[np.uint8], length: int) -> None:
        self.held.load(saved, length)


@dataclass(eq=False)
class Mirrored:
    """A buffer or a constant, made on a side when that first needs it."""

    shape: tuple[int, ...]
    make: Callable[[Ops], Any]
    has_token_rows: bool = False
    copies: dict[Ops, Any] = field(default_factory=dict)
    writer: Ops | None = None  # The side whose copy is newer than the other's, if one is.

    def on(self, side: Ops) -> Any:
        if side not in self.copies:
            self.copies[side] = self.make(side)
        return self.copies[side]

    def __getitem__(self, index: tuple[slice, slice]) -> "View":
        return View(self, range(self.shape[1])[index[1]])

    def bring_to(self, side: Ops, count: int) -> None:
        if self.writer is not None and self.writer is not side:
            side.write(
                self.on(side), self.writer.read(self.on(self.writer), count if self.has_token_rows else self.shape[0])
            )
            self.writer = None


@dataclass(frozen=True)
class View:
    whole: Mirrored
    columns: range

    @property
    def shape(self) -> tuple[int, int]:
        return self.whole.shape[0], len(self.columns)

    def __getitem__(self, index: tuple[slice, slice]) -> "View":
        return View(self.whole, self.columns[index[1]])


@dataclass(frozen=True)
class Call:
    name: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def side(self) -> Ops | None:
        return next((item.side for item in _leaves(self.arguments) if isinstance(item, Placed)), None)

    def reads(self) -> list[Mirrored]:
        """A buffer that is written only in part counts too: the rest must not go stale."""
        outputs = self.arguments[1:] if self.name == "linear" else self.arguments[: self.name not in _READS_FIRST]
        inputs = (
            self.arguments[:1] if self.name == "linear" else (*self.arguments[len(outputs) :], *self.keywords.values())
        )
        return [*_buffers(inputs), *(item.whole for item in _leaves(outputs) if isinstance(item, View))]

    def writes(self) -> list[Mirrored]:
        state = self.arguments[3] if self.name == "convolve" else self.keywords.get("state")
        return _buffers((self.arguments[self.name == "linear"], state))

    def bound_to(self, side: Ops) -> Callable[[], None]:
        keywords = {name: _on(side, value) for name, value in self.keywords.items()}
        return partial(getattr(side, self.name), *_on(side, self.arguments), **keywords)


class Segment:
    """Operations that follow each other on one side."""

    def __init__(self, side: Ops, calls: list[Call]) -> None:
        self._side = side
        self._inputs: set[Mirrored] = set()
        self._outputs: set[Mirrored] = set()
        for call in calls:
            self._inputs |= set(call.reads()) - self._outputs
            self._outputs |= set(call.writes())
        bound = [call.bound_to(side) for call in calls]

        def operations() -> None:
            for operation in bound:
                operation()

        self._step = side.record(operations)

    def run(self, count: int, position: int) -> None:
        for buffer in self._inputs:
            buffer.bring_to(self._side, count)
        self._step.run(count, position)
        for buffer in self._outputs:
            buffer.writer = self._side


@dataclass
class SplitStep:
    segments: list[Segment]

    def run(self, count: int, position: int) -> None:
        for segment in self.segments:
            segment.run(count, position)


class SplitOps:
    """New matrices and caches go to `placing_on`, which the loader sets as it goes."""

    def __init__(self, card: Ops, host: Ops) -> None:
        self.card, self.host, self.placing_on = card, host, card
        self.name, self.device = f"{card.name}+{host.name}", f"{card.device}+{host.device}"
        self.capacity = min(card.capacity, host.capacity)
        self._calls: list[Call] = []

    def close(self) -> None:
        self.card.close()
        self.host.close()

    def buffer(self, width: int) -> Mirrored:
        return Mirrored((self.capacity, width), lambda side: side.buffer(width), has_token_rows=True)

    def float_buffer(self, rows: int, width: int) -> Mirrored:
        return Mirrored((rows, width), lambda side: side.float_buffer(rows, width))

    def constant(self, values: Floats) -> Mirrored:
        return Mirrored(values.shape, lambda side: side.constant(values))

    def matrix(self, matrix: Matrix) -> Placed:
        return Placed(self.placing_on, self.placing_on.matrix(matrix))

    def kv_cache(self, heads: int, head_size: int, context: int) -> KvCache:
        return Placed(self.placing_on, self.placing_on.kv_cache(heads, head_size, context))

    def record(self, operations: Callable[[], None]) -> Step:
        calls = self._calls = []
        try:
            operations()
        finally:
            self._calls = []
        first = next((call.side for call in calls if call.side), self.card)
        sides = list(itertools.accumulate((call.side for call in calls), lambda last, own: own or last, initial=first))
        runs = itertools.groupby(zip(sides[1:], calls, strict=True), key=lambda pair: pair[0] or first)
        return SplitStep([Segment(side, [call for _, call in pairs]) for side, pairs in runs])

    def set_tokens(self, ids: Sequence[int]) -> None:
        self.card.set_tokens(ids)
        self.host.set_tokens(ids)

    def read(self, buffer: Mirrored, rows: int) -> Floats:
        side = buffer.writer or next(iter(buffer.copies), self.host)
        return side.read(buffer.on(side), rows)

    def write(self, buffer: Mirrored, values: Floats) -> None:
        side = buffer.writer = buffer.writer or next(iter(buffer.copies), self.host)
        side.write(buffer.on(side), values)

    def __getattr__(self, name: str) -> Callable[..., None]:
        """Every operation within a step is only noted."""
        if not hasattr(Ops, name):
            raise AttributeError(name)
        return lambda *arguments, **keywords: self._calls.append(Call(name, arguments, keywords))


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _buffers(value: object) -> list[Mirrored]:
    wholes = (item.whole if isinstance(item, View) else item for item in _leaves(value))
    return [item for item in wholes if isinstance(item, Mirrored)]


def _on(side: Ops, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_on(side, item) for item in value)
    if isinstance(value, View):
        return value.whole.on(side)[:, value.columns.start : value.columns.stop]
    if isinstance(value, Mirrored):
        return value.on(side)
    return value.held if isinstance(value, Placed) else value
