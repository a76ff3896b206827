"""Allocates a decoder's weights, buffers and caches: `DeviceAllocator` on a device, `ShapeRecorder` as a dry run."""

import math
from collections.abc import Callable
from typing import Protocol, cast

from msgspec import Struct, field

from chatui.engines.models.rope import Rope
from chatui.engines.models.weights import Shape, Weights
from chatui.kernels.cache_spec import CacheSpec
from chatui.kernels.layouts import Floats
from chatui.kernels.ops import Buffer, Constant, DeviceMatrix, KvCache, Ops, RecurrentState

Conversion = Callable[[Floats], Floats]


class Allocator(Protocol):
    def matrix(self, name: str, rows: int, columns: int) -> DeviceMatrix: ...

    def constant(self, name: str, *shape: int, convert: Conversion | None = None) -> Constant: ...

    def number(self, name: str) -> float: ...

    def given(self, values: Floats) -> Constant:
        """A constant that no checkpoint stores."""

    def scratch(self, purpose: str, width: int, exact: bool = False) -> Buffer:
        """A buffer that all layers share: what one writes there, the next overwrites. If `exact`, in float32."""

    def rope_table(self, rope: Rope) -> Buffer:
        """Whoever runs a step first writes its tokens' rows here."""

    def kv_cache(self, spec: CacheSpec, owner: int | None = None) -> KvCache:
        """Layers that name the same `owner` get the same cache."""

    def state(self, rows: int, width: int) -> RecurrentState:
        """It starts as zeros and, unlike a KV cache, cannot be truncated."""


class DeviceAllocator:
    def __init__(
        self, ops: Ops, weights: Weights, int8_cache: bool = False, placed: Callable[[], None] | None = None
    ) -> None:
        """`placed` is called after each matrix, for progress."""
        self.ops, self._int8_cache = ops, int8_cache
        self.weight_bytes = 0
        self.matrix_bytes: dict[str, int] = {}
        self.caches: list[tuple[CacheSpec, KvCache]] = []
        self.states: list[tuple[int, RecurrentState]] = []  # With the number of values in a slot.
        self.rope_tables: dict[Rope, Buffer] = {}
        self._weights, self._placed = weights, placed
        self._scratch: dict[tuple[str, int], Buffer] = {}
        self._shared_caches: dict[int, KvCache] = {}

    def matrix(self, name: str, rows: int, columns: int) -> DeviceMatrix:
        matrix = self._weights.matrix(name, rows, columns)
        self.weight_bytes += matrix.nbytes
        self.matrix_bytes[name] = matrix.nbytes
        if self._placed:
            self._placed()
        return self.ops.matrix(matrix)

    def constant(self, name: str, *shape: int, convert: Conversion | None = None) -> Constant:
        values = self._weights.values(name, shape)
        self.weight_bytes += values.nbytes
        return self.given(convert(values) if convert else values)

    def number(self, name: str) -> float:
        return float(self._weights.values(name, (1,))[0])

    def given(self, values: Floats) -> Constant:
        return self.ops.constant(values)

    def scratch(self, purpose: str, width: int, exact: bool = False) -> Buffer:
        if (purpose, width) not in self._scratch:
            ops = self.ops
            self._scratch[purpose, width] = ops.float_buffer(ops.capacity, width) if exact else ops.buffer(width)
        return self._scratch[purpose, width]

    def rope_table(self, rope: Rope) -> Buffer:
        if rope not in self.rope_tables:
            self.rope_tables[rope] = self.ops.float_buffer(self.ops.capacity, 2 * len(rope.frequencies))
        return self.rope_tables[rope]

    def kv_cache(self, spec: CacheSpec, owner: int | None = None) -> KvCache:
        if owner in self._shared_caches:
            return self._shared_caches[owner]
        spec = spec._replace(int8=self._int8_cache)
        cache = self.ops.kv_cache(spec)
        self.caches.append((spec, cache))
        if owner is not None:
            self._shared_caches[owner] = cache
        return cache

    def state(self, rows: int, width: int) -> RecurrentState:
        state = self.ops.recurrent_state(rows, width)
        self.states.append((rows * width, state))
        return state


class ShapeRecorder(Struct):
    """The shapes and sizes that a decoder needs, recorded without reading a weight."""

    matrices: dict[str, tuple[int, int]] = field(default_factory=dict)
    constants: dict[str, Shape] = field(default_factory=dict)
    caches: list[CacheSpec] = field(default_factory=list)
    """In the order of the layers. One that several layers share is listed once."""
    state_values: int = 0
    stored_quant: str | None = None
    """How the checkpoint is quantized, if it is."""
    packed_bytes: dict[str, int] = field(default_factory=dict)
    """The size in memory of each matrix that the checkpoint holds quantized."""
    _cache_owners: set[int | None] = field(default_factory=set)

    @property
    def shapes(self) -> dict[str, Shape]:
        return {**self.matrices, **self.constants}

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def matrix(self, name: str, rows: int, columns: int) -> None:
        self.matrices[name] = rows, columns

    def constant(self, name: str, *shape: int, convert: Conversion | None = None) -> None:
        self.constants[name] = shape

    def number(self, name: str) -> float:
        self.constants[name] = (1,)
        return 1.0

    def given(self, values: Floats) -> None:
        """Too small to count."""

    def scratch(self, purpose: str, width: int, exact: bool = False) -> None:
        """Too small to count."""

    def rope_table(self, rope: Rope) -> None:
        """Too small to count."""

    def kv_cache(self, spec: CacheSpec, owner: int | None = None) -> KvCache:
        if owner is None or owner not in self._cache_owners:
            self.caches.append(spec)
        self._cache_owners.add(owner)
        return cast(KvCache, None)

    def state(self, rows: int, width: int) -> RecurrentState:
        self.state_values += rows * width
        return cast(RecurrentState, None)
