"""Matrices as C reads them. `fields` follows the structs of `program.h`."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from chatui.kernels.cpu.memory import Arena
from chatui.kernels.cpu.program import Field
from chatui.kernels.layouts import BLOCK, PANEL, Affine, Dense, Matrix, Table, largest_centroid, round_up

FLOAT_FORMATS = {np.dtype(np.float32): 0, np.dtype(np.float16): 1, np.dtype(np.uint16): 2}
AFFINE_FORMAT, TABLE_FORMAT = 4, 5


@dataclass(frozen=True, eq=False)
class CpuMatrix:
    rows: int
    columns: int
    kind: tuple[object, ...]  # Matrices of one kind can share their rounded activations.
    fields: tuple[Field, ...]
    column_orders: int = 0


def place_matrix(matrix: Matrix, arena: Arena) -> CpuMatrix:
    if isinstance(matrix, Dense):
        return _place_dense(matrix, arena)
    centroids, level_bits = None, matrix.bits
    if isinstance(matrix, Table):
        matrix = matrix.with_integer_centroids()
        level_bits = _level_bits(matrix)
        centroids = (matrix.centroids + (1 << level_bits - 1)).astype(np.uint8)
        if matrix.bits == 8:  # Too many for a byte shuffle, but each fits in the place of its index.
            shared = {name: value for name, value in vars(matrix).items() if name != "centroids"}
            planes = centroids[np.ascontiguousarray(matrix.planes).view(np.uint8)].view(np.uint32)
            matrix, centroids = replace(Affine(**shared), planes=planes), None
        else:
            centroids = _shuffle_tables(centroids, matrix.bits)
    form = AFFINE_FORMAT if centroids is None else TABLE_FORMAT
    factor_count = matrix.factors.shape[2]
    order = None if matrix.column_order is None else np.ascontiguousarray(matrix.column_order)
    fields = (
        *(form, matrix.rows, matrix.columns, arena.hold(matrix.planes)),
        *(matrix.bits, level_bits, matrix.group, matrix.width // BLOCK),
        arena.hold(matrix.factors) if factor_count else None,
        *(factor_count == 2, matrix.rounds_per_token, matrix.rotation, centroids, order, float(matrix.multiplier)),
    )
    order_key = None if order is None else order.tobytes()
    corrections = 4 if level_bits in (5, 6) and matrix.group >= BLOCK else level_bits  # See `correction_slot` in C.
    kind = "packed", corrections, matrix.group, matrix.rounds_per_token, matrix.rotation, order_key
    return CpuMatrix(matrix.rows, matrix.columns, kind, fields, 0 if order is None else len(order))


def _level_bits(table: Table) -> int:
    """FP4's levels fit five bits, and AVX2 multiplies those in half the instructions of eight."""
    if table.bits == 4 and np.abs(table.centroids).max() < 16:
        return 5
    return largest_centroid(table.bits).bit_length() + 1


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
    fields = (form, matrix.rows, matrix.columns, panels, 0, 0, 0, 0, None, False, False, 0, None, None, 1.0)
    return CpuMatrix(matrix.rows, matrix.columns, (form,), fields)
