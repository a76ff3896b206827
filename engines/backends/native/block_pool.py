"""Hands out the pages of KV caches, or the slots of recurrent states, and counts the references to each."""

import heapq
from collections.abc import Iterable

from chatui.kernels.cache_spec import NO_PAGE
from chatui.kernels.ops import Pool


class BlockPool:
    """One number stands for a block in each of `layers`. Low numbers go first, so that the rest stays untouched."""

    def __init__(self) -> None:
        self.layers: list[Pool] = []
        self.block_bytes = 0
        self.capacity = 0
        self._references: list[int] = []  # Of every block that has been written.
        self._free: list[int] = []  # A heap.

    @property
    def used(self) -> int:
        return len(self._references) - len(self._free)

    def add_layer(self, layer: Pool, block_bytes: int) -> None:
        self.layers.append(layer)
        self.block_bytes += block_bytes

    def untouched(self, count: int) -> int:
        """How many of the next `count` blocks were never written, and so take new memory."""
        return max(0, count - len(self._free))

    def grow(self, capacity: int) -> None:
        for layer in self.layers:
            layer.grow(capacity)
        self.capacity = capacity

    def take(self) -> int:
        if not self._free:
            assert len(self._references) < self.capacity
            self._references.append(1)
            return len(self._references) - 1
        block = heapq.heappop(self._free)
        self._references[block] = 1
        return block

    def is_shared(self, block: int) -> bool:
        return self._references[block] > 1

    def retain(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if block != NO_PAGE:
                self._references[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if block != NO_PAGE:
                self._references[block] -= 1
                if not self._references[block]:
                    heapq.heappush(self._free, block)

    def clear(self, block: int) -> None:
        for layer in self.layers:
            layer.clear(block)

    def copy(self, source: int, target: int) -> None:
        for layer in self.layers:
            layer.copy(source, target)

    def compact(self, tables: Iterable[list[int]]) -> None:
        """Move the used blocks to the front and give the rest back. `tables` are all that refer to them."""
        used = self.used
        sources = [block for block in range(used, len(self._references)) if self._references[block]]
        moves = dict(zip(sources, sorted(self._free), strict=False))
        for source, target in moves.items():
            self.copy(source, target)
            self._references[target] = self._references[source]
        for table in tables:
            table[:] = [moves.get(block, block) for block in table]
        self._references, self._free, self.capacity = self._references[:used], [], used
        for layer in self.layers:
            layer.shrink(used)
