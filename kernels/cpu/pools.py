"""KV caches and recurrent states: blocks of memory that C finds through a table of their addresses."""

import numpy as np
from numpy.typing import NDArray

from chatui.kernels.cache_spec import PAGE_TOKENS, SCALE_BYTES, CacheSpec
from chatui.kernels.cpu import memory
from chatui.kernels.cpu._runtime import MAX_HEAD_SIZE
from chatui.kernels.layouts import PANEL, round_up

FLOAT32_FORMAT, FLOAT16_FORMAT, INT8_FORMAT = 0, 1, 3


class CpuPool:
    """Each growth maps a new extent, so no block ever moves."""

    def __init__(self, block_bytes: int) -> None:
        self.block_bytes = block_bytes
        self.blocks: list[NDArray[np.uint8]] = []
        self.addresses = np.zeros(0, np.uintp)
        # The `MemoryPool` of `program.h`. Records point here, so they stay valid when `addresses` is replaced.
        self.header = np.zeros(1, np.uintp)

    def grow(self, blocks: int) -> None:
        added = blocks - len(self.blocks)
        if added <= 0:
            return
        stride = round_up(max(self.block_bytes, 1), memory.ALIGNMENT)
        extent = memory.zeros((added, stride), np.uint8)
        new_addresses = extent.ctypes.data + stride * np.arange(added, dtype=np.uintp)
        addresses = np.concatenate([self.addresses, new_addresses])
        self.blocks += list(extent[:, : self.block_bytes])
        self.addresses = addresses
        self.header[0] = addresses.ctypes.data

    def shrink(self, blocks: int) -> None:
        if blocks >= len(self.blocks):
            return
        # Later extents are unmapped with their last block; this one may still hold earlier blocks.
        memory.release_from(self._bytes_of(blocks))
        del self.blocks[blocks:]
        self.addresses = self.addresses[:blocks]

    def clear(self, block: int) -> None:
        self._bytes_of(block).fill(0)

    def copy(self, source: int, target: int) -> None:
        self._bytes_of(target)[:] = self._bytes_of(source)

    def save(self, block: int) -> NDArray[np.uint8]:
        return self._bytes_of(block).copy()

    def load(self, block: int, saved: NDArray[np.uint8]) -> None:
        if saved.shape != (self.block_bytes,):
            raise ValueError(f"the saved block has {saved.size} bytes, not {self.block_bytes}")
        self._bytes_of(block)[:] = saved

    def _bytes_of(self, block: int) -> NDArray[np.uint8]:
        if not 0 <= block < len(self.blocks):
            raise ValueError(f"there is no block {block} in a pool of {len(self.blocks)}")
        return self.blocks[block]


class CpuCache(CpuPool):
    """`kv_cache.h` describes a page."""

    def __init__(self, spec: CacheSpec, half: bool) -> None:
        if not 0 < spec.head_size <= MAX_HEAD_SIZE:
            raise ValueError(f"a KV cache has heads of size 1 to {MAX_HEAD_SIZE}, not {spec.head_size}")
        if spec.heads < 1:
            raise ValueError("a KV cache needs at least one head")
        if spec.window < 0:
            raise ValueError("a KV cache needs a sliding window that is not negative")
        self.spec = spec
        padded_size = round_up(spec.head_size, PANEL)
        if spec.int8:
            self.format, vector_bytes = INT8_FORMAT, padded_size + SCALE_BYTES
        elif half:
            self.format, vector_bytes = FLOAT16_FORMAT, padded_size * 2
        else:
            self.format, vector_bytes = FLOAT32_FORMAT, padded_size * 4
        super().__init__(spec.heads * 2 * PAGE_TOKENS * vector_bytes)


class CpuState(CpuPool):
    def __init__(self, rows: int, width: int) -> None:
        if rows < 0 or width < 1:
            raise ValueError(f"a recurrent state cannot have {rows} rows of {width}")
        self.shape = rows, width
        super().__init__(rows * width * np.dtype(np.float32).itemsize)
