"""A checkpoint's tensors in any file format: described by its header, and read on demand."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from msgspec import Struct

from chatui.engines.formats.safetensors import FLOAT_TYPES, StoredTensor
from chatui.kernels.layouts import BLOCK, PANEL, ROW_MULTIPLE, Affine, Dense, Matrix, Table, round_up

Shape = tuple[int, ...]

WEIGHTS_AT_ONCE = 1 << 19  # Few enough to stay in the CPU's cache.


class LazyTensor(Struct, frozen=True):
    """A stack of matrices counts as one tall matrix, and a vector is read as a `Dense` with one axis."""

    shape: Shape
    read: Callable[[], Matrix]
    packed_bytes: int = 0
    """Its size in memory, if it is quantized."""
    fault: str | None = None
    """Why it cannot be used. That is an error only if the model needs this tensor."""
    read_rows: Callable[[slice], Dense] | None = None
    """Reads some rows without the rest, if the format allows that."""
    layout: str = ""
    """Quantized matrices that name the same layout can be stacked."""


def flattened(shape: Shape) -> Shape:
    """A stack of matrices as one matrix, and a scalar as a vector."""
    if len(shape) > 1:
        return math.prod(shape[:-1]), shape[-1]
    return shape or (1,)


def packed_size(shape: Shape, bits: int, group: int, factors: int) -> int:
    """In bytes. `factors` counts a group's float16 values: its scale and its offset, if it has them."""
    height, width = round_up(shape[0], ROW_MULTIPLE), round_up(shape[1], max(group, BLOCK))
    return height * width * bits // 8 + height * width // group * factors * 2


def pack_in_pieces(
    shape: Shape, pack: Callable[[slice], Affine | Table], weights: int = WEIGHTS_AT_ONCE
) -> Affine | Table:
    """A few rows at a time, so that a large matrix is held only once, and only packed."""
    rows, step = shape[0], round_up(math.ceil(weights / shape[1]), ROW_MULTIPLE)
    first = pack(slice(0, min(step, rows)))
    if step >= rows:
        return first
    panels = round_up(rows, ROW_MULTIPLE) // PANEL
    planes = np.empty((panels, *first.planes.shape[1:]), np.uint32)
    factors = np.empty((panels, *first.factors.shape[1:]), np.float16)
    for start in range(0, rows, step):
        piece = pack(slice(start, min(start + step, rows))) if start else first
        place = slice(start // PANEL, (start + step) // PANEL)
        planes[place], factors[place] = piece.planes, piece.factors
    return replace(first, rows=rows, planes=planes, factors=factors)


def float_entry(tensor: StoredTensor) -> LazyTensor:
    shape = flattened(tensor.shape)
    is_plain_matrix = type(tensor) is StoredTensor and shape == tensor.shape
    return LazyTensor(
        shape,
        lambda: Dense(tensor.read().reshape(shape)),
        fault=None if tensor.dtype in FLOAT_TYPES else f"holds {tensor.dtype}, not floats",
        read_rows=(lambda rows: Dense(tensor.rows(rows).read())) if is_plain_matrix else None,
    )
