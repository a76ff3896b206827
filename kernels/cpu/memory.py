"""Aligned memory that the system hands over page by page, and takes back as soon as it is dropped."""

import contextlib
import math
import mmap
import sys
from typing import BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from chatui.kernels.layouts import Array, round_up

ALIGNMENT = 64
HUGE_PAGE = 2 << 20
SLAB_BYTES = 64 << 20


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Costs memory only where it is written, which keeps an unused page free."""
    size = math.prod(shape)
    return np.frombuffer(_map(size * np.dtype(dtype).itemsize, huge=False), dtype, size).reshape(shape)


def huge_bytes(size: int) -> Array:
    """Memory in huge pages where there are any, since a step streams through all the weights."""
    memory = np.frombuffer(_map(size + 2 * HUGE_PAGE, huge=True), np.uint8)
    return memory[-memory.ctypes.data % HUGE_PAGE :][:size]


def map_file(file: BinaryIO) -> Array:
    """A file's bytes, read-only, and shared with every other process that maps them."""
    memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _advise(memory, huge=True)
    return np.frombuffer(memory, np.uint8)


def is_mapped(array: Array) -> bool:
    """Whether an array lies, aligned and in one piece, in memory that was mapped for it."""
    return _mapping_of(array) is not None and array.flags.c_contiguous and array.ctypes.data % ALIGNMENT == 0


def release_from(array: Array) -> None:
    """Give back the memory of a `zeros` array, from where this view of it starts to its end."""
    mapping = _mapping_of(array)
    if mapping is None:
        return
    start = round_up(array.ctypes.data - np.frombuffer(mapping, np.uint8).ctypes.data, mmap.PAGESIZE)
    if start < len(mapping):
        mapping.madvise(getattr(mmap, "MADV_FREE_REUSABLE", mmap.MADV_DONTNEED), start)  # The first is macOS's.


class Arena:
    """Lays weights end to end in huge pages."""

    def __init__(self) -> None:
        self._free: Array = np.empty(0, np.uint8)

    def take(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._free):
            self._free = huge_bytes(max(size, SLAB_BYTES))
        taken, self._free = self._free[:size], self._free[round_up(size, ALIGNMENT) :]
        return taken.view(dtype).reshape(shape)

    def hold(self, array: Array) -> Array:
        if is_mapped(array):
            return array
        copy = self.take(array.shape, array.dtype)
        copy[...] = array
        return copy


def _mapping_of(array: Array) -> mmap.mmap | None:
    owner: object = array
    while isinstance(owner, np.ndarray) and owner.base is not None:
        owner = owner.base
    if isinstance(owner, memoryview):
        owner = owner.obj
    return owner if isinstance(owner, mmap.mmap) else None


def _map(size: int, huge: bool) -> mmap.mmap:
    try:
        memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot map {size} bytes") from error
    _advise(memory, huge)
    return memory


def _advise(memory: mmap.mmap, huge: bool) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # A kernel may be built without huge pages.
            memory.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
