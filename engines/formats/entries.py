"""A tensor of a checkpoint, whatever the file format: known by its header, and read when it is asked for."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from chatui.kernels.layouts import BLOCK, ROW_MULTIPLE, Matrix, round_up, stack

Shape = tuple[int, ...]

WEIGHTS_AT_ONCE = 1 << 19  # Few enough to stay in the CPU's cache.


@dataclass(frozen=True)
class Entry:
    """A stack of matrices counts as one tall matrix, and a vector is read as a `Dense` with one axis."""

    shape: Shape
    read: Callable[[], Matrix]
    packed_bytes: int = 0
    """Its size in memory, if it is quantized."""
    fault: str | None = None


def flattened(shape: Shape) -> Shape:
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 1 else shape or (1,)


def packed_size(shape: Shape, bits: int, group: int, factors: int) -> int:
    """`factors` counts the scales and offsets of a group."""
    height, width = round_up(shape[0], ROW_MULTIPLE), round_up(shape[1], max(group, BLOCK))
    return height * width * bits // 8 + height * width // group * factors * 2


def pack_in_pieces(shape: Shape, pack: Callable[[slice], Matrix]) -> Matrix:
    """A few rows at a time, so that a large matrix is never held with a whole byte for each weight."""
    step = round_up(-(-WEIGHTS_AT_ONCE // shape[1]), ROW_MULTIPLE)
    return stack([pack(slice(start, min(start + step, shape[0]))) for start in range(0, shape[0], step)])
