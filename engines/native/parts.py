"""What a layer asks for while it is built. A `Workshop` supplies it on a device; an `Inventory` only takes note."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, cast

from chatui.engines.native.rope import Rope
from chatui.engines.native.weights import Shape, Weights
from chatui.kernels.ops import Buffer, Constant, DeviceMatrix, KvCache, Ops


class Parts(Protocol):
    def matrix(self, name: str, rows: int, columns: int) -> DeviceMatrix: ...

    def constant(self, name: str, *shape: int) -> Constant: ...

    def scratch(self, purpose: str, width: int) -> Buffer:
        """A buffer that all layers share: what one writes there, the next overwrites."""

    def angles(self, rope: Rope) -> Constant: ...

    def kv_cache(self, heads: int, head_size: int) -> KvCache: ...


class Workshop:
    def __init__(self, ops: Ops, weights: Weights, context: int, placed: Callable[[], None] | None = None) -> None:
        """`placed` is called after each matrix, for progress."""
        self.ops, self.context = ops, context
        self.weight_bytes = 0
        self.caches: list[KvCache] = []
        self._weights, self._placed = weights, placed
        self._scratch: dict[tuple[str, int], Buffer] = {}
        self._angles: dict[Rope, Constant] = {}

    def matrix(self, name: str, rows: int, columns: int) -> DeviceMatrix:
        matrix = self._weights.matrix(name, rows, columns)
        self.weight_bytes += matrix.nbytes
        if self._placed:
            self._placed()
        return self.ops.matrix(matrix)

    def constant(self, name: str, *shape: int) -> Constant:
        values = self._weights.values(name, shape)
        self.weight_bytes += values.nbytes
        return self.ops.constant(values)

    def scratch(self, purpose: str, width: int) -> Buffer:
        if (purpose, width) not in self._scratch:
            self._scratch[purpose, width] = self.ops.buffer(width)
        return self._scratch[purpose, width]

    def angles(self, rope: Rope) -> Constant:
        if rope not in self._angles:
            self._angles[rope] = self.ops.constant(rope.angles(self.context))
        return self._angles[rope]

    def kv_cache(self, heads: int, head_size: int) -> KvCache:
        self.caches.append(self.ops.kv_cache(heads, head_size, self.context))
        return self.caches[-1]


@dataclass
class Inventory:
    """What a decoder needs, learnt without reading a weight."""

    matrices: dict[str, tuple[int, int]] = field(default_factory=dict)
    constants: dict[str, Shape] = field(default_factory=dict)
    cache_values_per_token: int = 0

    @property
    def parameters(self) -> int:
        return sum(math.prod(shape) for shape in (*self.matrices.values(), *self.constants.values()))

    def matrix(self, name: str, rows: int, columns: int) -> None:
        self.matrices[name] = rows, columns

    def constant(self, name: str, *shape: int) -> None:
        self.constants[name] = shape

    def scratch(self, purpose: str, width: int) -> None:
        """Small beside the rest."""

    def angles(self, rope: Rope) -> None:
        """Small beside the rest."""

    def kv_cache(self, heads: int, head_size: int) -> KvCache:
        self.cache_values_per_token += 2 * heads * head_size
        return cast(KvCache, None)
