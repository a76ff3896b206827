"""A tensor of a checkpoint, whatever the file format: known by its header, and read when it is asked for."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from chatui.engines.formats.safetensors import FLOAT_TYPES, StoredTensor
from chatui.kernels.layouts import BLOCK, PANEL, ROW_MULTIPLE, Affine, Dense, Matrix, Table, round_up

Shape = tuple[int, ...]

WEIGHTS_AT_ONCE = 1 << 19  # Few enough to stay in the CPU's cache.


@dataclass(frozen=True)
class LazyTensor:
    """A stack of matrices counts as one tall matrix, and a vector is read as a `Dense` with one axis."""

    shape: Shape
    read: Callable[[], Matrix]
    packed_bytes: int = 0
    """Its size in memory, if it is quantized."""
    fault: str | None = None
    read_rows: Callable[[slice], Dense] | None = None
    """Where some rows can be read without the rest."""


def flattened(shape: Shape) -> Shape:
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 1 else shape or (1,)


def packed_size(shape: Shape, bits: int, group: int, factors: int) -> int:
    """`factors` counts the scales and offsets of a group."""
    height, width = round_up(shape[0], ROW_MULTIPLE), round_up(shape[1], max(group, BLOCK))
    return height * width * bits // 8 + height * width // group * factors * 2


def pack_in_pieces(shape: Shape, pack: Callable[[slice], Affine | Table]) -> Affine | Table:
    """A few rows at a time, so that a large matrix is held only once, and only packed."""
    rows, step = shape[0], round_up(-(-WEIGHTS_AT_ONCE // shape[1]), ROW_MULTIPLE)
    first = pack(slice(0, min(step, rows)))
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
    rows_lie_in_file = type(tensor) is StoredTensor and shape == tensor.shape
    return LazyTensor(
        shape,
        lambda: Dense(tensor.read().reshape(shape)),
        fault=None if tensor.dtype in FLOAT_TYPES else f"holds {tensor.dtype}, not floats",
        read_rows=(lambda rows: Dense(tensor.rows(rows).read())) if rows_lie_in_file else None,
    )


Entry = LazyTensor  # BRIDGE: LazyTensor
