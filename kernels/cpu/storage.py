"""Matrices and KV caches as C reads them. `fields` follows the structs of `program.h`."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import DTypeLike, NDArray

from chatui.kernels.cpu._runtime import MAX_HEAD_SIZE, SPAN
from chatui.kernels.cpu.memory import Arena, zeros
from chatui.kernels.cpu.program import Field
from chatui.kernels.layouts import BLOCK, PANEL, Affine, Dense, Matrix, Table, largest_centroid, round_up

FLOAT_FORMATS = {np.dtype(np.float32): 0, np.dtype(np.float16): 1, np.dtype(np.uint16): 2}
AFFINE_FORMAT, TABLE_FORMAT = 3, 4


@dataclass(frozen=True, eq=False)
class CpuMatrix:
    rows: int
    columns: int
    kind: tuple[object, ...]  # Matrices of one kind can share their rounded activations.
    fields: tuple[Field, ...]


def place_matrix(matrix: Matrix, arena: Arena) -> CpuMatrix:
    if isinstance(matrix, Dense):
        return _place_dense(matrix, arena)
    centroids = None
    if isinstance(matrix, Table):
        matrix = matrix.with_integer_centroids()
        centroids = (matrix.centroids + largest_centroid(matrix.bits) + 1).astype(np.uint8)
        if matrix.bits == 8:  # Too many for a byte shuffle, but each fits in the place of its index.
            shared = {name: value for name, value in vars(matrix).items() if name != "centroids"}
            planes = centroids[np.ascontiguousarray(matrix.planes).view(np.uint8)].view(np.uint32)
            matrix, centroids = replace(Affine(**shared), planes=planes), None
        else:
            centroids = _shuffle_tables(centroids, matrix.bits)
    form = AFFINE_FORMAT if centroids is None else TABLE_FORMAT
    factor_count = matrix.factors.shape[2]
    fields = (
        *(form, matrix.rows, matrix.columns, arena.hold(matrix.planes)),
        *(matrix.bits, matrix.group, matrix.width // BLOCK, arena.hold(matrix.factors) if factor_count else None),
        *(factor_count == 2, matrix.rounds_per_token, centroids, float(matrix.multiplier)),
    )
    return CpuMatrix(matrix.rows, matrix.columns, (form, matrix.bits, matrix.group, matrix.rounds_per_token), fields)


def _shuffle_tables(centroids: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """A nibble holds 4 // bits codes. For each of those, 16 bytes that give its centroid by the nibble's value."""
    nibbles, shifts = np.arange(16), np.arange(0, 4, bits)[:, None]
    codes = (nibbles >> shifts) & ((1 << bits) - 1)
    return np.take(centroids, codes)


def _place_dense(matrix: Dense, arena: Arena) -> CpuMatrix:
    values, form = matrix.values, FLOAT_FORMATS[matrix.values.dtype]
    whole, rest = divmod(matrix.rows, PANEL)
    panels = arena.take((round_up(matrix.rows, PANEL) // PANEL, matrix.columns, PANEL), values.dtype)
    panels[:whole] = values[: whole * PANEL].reshape(whole, PANEL, matrix.columns).transpose(0, 2, 1)
    if rest:
        panels[whole, :, :rest] = values[whole * PANEL :].T
    fields = (form, matrix.rows, matrix.columns, panels, 0, 0, 0, None, False, False, None, 1.0)
    return CpuMatrix(matrix.rows, matrix.columns, (form,), fields)


class CpuCache:
    def __init__(self, heads: int, head_size: int, context: int, dtype: DTypeLike) -> None:
        if not 0 < head_size <= MAX_HEAD_SIZE:
            raise ValueError(f"a KV cache has heads of size 1 to {MAX_HEAD_SIZE}, not {head_size}")
        if heads < 1:
            raise ValueError("a KV cache needs at least one head")
        if context < 1:
            raise ValueError("a KV cache needs at least one position")
        self.heads, self.head_size, self.context = heads, head_size, context
        spans = -(-context // SPAN)
        self._entries = zeros((2, heads, spans, SPAN * round_up(head_size, PANEL)), dtype)
        self.fields: tuple[Field, ...] = (FLOAT_FORMATS[np.dtype(dtype)], heads, head_size, spans, *self._entries)

    def save(self, length: int) -> NDArray[np.uint8]:
        return self._entries[:, :, : -(-length // SPAN)].flatten().view(np.uint8)

    def load(self, saved: NDArray[np.uint8], length: int) -> None:
        target = self._entries[:, :, : -(-length // SPAN)]
        if saved.size != target.nbytes:
            raise ValueError("the saved cache has another size")
        target[...] = saved.view(target.dtype).reshape(target.shape)
