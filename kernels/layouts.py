"""The three weight layouts that every file format becomes: dense, affine and table.

Packed codes are stored in panels of 16 rows and blocks of 32 columns. A block of a panel is `bits` planes of 64 bytes:
four bytes for each row. The block's eight quads of four columns share those bytes, the first quad in the low bits of
the first plane. Codes of 3, 5 or 6 bits have the planes of their low 2 or 4 bits, then those of the rest. So one vector
load and a mask give four neighbouring weights of 16 rows, which is what the CPUs' dot-product instructions take.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

PANEL = 16
BLOCK = 32
QUADS = BLOCK // 4
ROW_MULTIPLE = 2 * PANEL
AFFINE_BITS = (2, 3, 4, 5, 6, 8)
TABLE_BITS = (1, 2, 4, 8)
GROUPS = (16, 32, 64)
ROTATIONS = (0, 32, 64)

Floats = NDArray[np.float32]
Codes = NDArray[np.uint8]
Array = NDArray[Any]


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def widen(values: Array) -> Floats:
    """Float32 from any float array. numpy has no bfloat16, so that travels as uint16."""
    if values.dtype == np.uint16:
        return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    return values.astype(np.float32, copy=False)


def to_bfloat16(values: Floats) -> NDArray[np.uint16]:
    bits = values.view(np.uint32)
    rounded = ((bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype(np.uint16)
    rounded[np.isnan(values)] = 0x7FC0
    return rounded


@cache
def hadamard_matrix(size: int) -> Floats:
    """Sylvester's, scaled so that it is its own inverse."""
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix * np.float32(size**-0.5)


def rotated(values: Floats, size: int) -> Floats:
    """Each run of `size` columns times the Hadamard matrix; for 0, as they are."""
    return (values.reshape(-1, size) @ hadamard_matrix(size)).reshape(values.shape) if size else values


@dataclass(frozen=True, eq=False)
class Dense:
    values: Array  # [rows, columns] of float32, float16 or bfloat16

    @property
    def rows(self) -> int:
        return int(self.values.shape[0])

    @property
    def columns(self) -> int:
        return int(self.values.shape[1])

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def expand(self) -> Floats:
        return widen(self.values)

    def take_rows(self, rows: slice | Array) -> Dense:
        return Dense(self.values[rows])

    def with_width(self, bf16: bool) -> Dense:
        if not bf16:
            return Dense(self.expand())
        return Dense(to_bfloat16(self.values)) if self.values.dtype == np.float32 else self


@dataclass(frozen=True, eq=False, kw_only=True)
class Packed:
    """weight = (level(code) * scale + offset) * multiplier, with a scale and an offset for each `group` columns."""

    rows: int
    columns: int
    bits: int
    group: int
    planes: NDArray[np.uint32]  # [panels, blocks, bits, PANEL]
    factors: NDArray[np.float16]  # [panels, groups, n, PANEL]: n is 0, 1 (scales) or 2 (scales, offsets)
    multiplier: float = 1.0
    rounds_per_token: bool = False  # BitNet: the activations are int8 with one scale for each token, on every device
    column_order: NDArray[np.int32] | None = None
    """For GPTQ's act-order: the input that each stored column multiplies. It has a row for each matrix of a stack."""
    rotation: int = 0
    """If not 0, each run of this many columns is stored `rotated`, which evens out outliers. Inputs are rotated too."""

    def __post_init__(self) -> None:
        panels = round_up(self.rows, ROW_MULTIPLE) // PANEL
        if self.group not in GROUPS or min(self.rows, self.columns) < 1:
            raise ValueError(f"no packed layout is {self.rows}×{self.columns} in groups of {self.group}")
        if self.planes.dtype != np.uint32 or self.planes.shape != (panels, self.width // BLOCK, self.bits, PANEL):
            raise ValueError(f"planes {self.planes.shape} do not hold {self.rows}×{self.columns}×{self.bits} bits")
        shapes = [(panels, self.width // self.group, count, PANEL) for count in range(3)]
        if self.factors.dtype != np.float16 or self.factors.shape not in shapes:
            raise ValueError(f"scales {self.factors.shape} do not fit {self.rows}×{self.columns} weights")
        if self.rotation not in ROTATIONS or self.columns % (self.rotation or 1):
            raise ValueError(f"{self.columns} columns cannot be rotated in runs of {self.rotation}")
        if self.rotation and (self.column_order is not None or self.rounds_per_token):
            raise ValueError("a rotated matrix has its columns in order, and rounds its inputs by blocks")
        if self.column_order is not None:
            _check_order(self.column_order, self.rows, self.columns)

    @classmethod
    def pack(
        cls, codes: Codes, scales: Array | None, offsets: Array | None = None, *, bits: int, group: int, **fields: Any
    ) -> Self:
        """From `codes[rows, columns]` and `scales[rows, groups]`. Without scales, all are 1."""
        rows, columns = codes.shape
        height, width = round_up(rows, ROW_MULTIPLE), round_up(columns, max(group, BLOCK))
        given = [] if scales is None else [scales] if offsets is None else [scales, offsets]
        factors = np.zeros((height // PANEL, width // group, len(given), PANEL), np.float16)
        for index, values in enumerate(given):
            padded = _padded(values, height, width // group)
            factors[:, :, index] = padded.reshape(height // PANEL, PANEL, -1).transpose(0, 2, 1)
        planes = _to_planes(_padded(codes, height, width), bits)
        return cls(rows=rows, columns=columns, bits=bits, group=group, planes=planes, factors=factors, **fields)

    @property
    def width(self) -> int:
        """The columns with their padding."""
        return round_up(self.columns, max(self.group, BLOCK))

    @property
    def nbytes(self) -> int:
        return self.planes.nbytes + self.factors.nbytes + (0 if self.column_order is None else self.column_order.nbytes)

    @property
    def levels(self) -> Floats:
        """What each code stands for."""
        raise NotImplementedError

    def codes(self) -> Codes:
        return _from_planes(self.planes, self.bits)[: self.rows, : self.columns]

    def scales(self) -> NDArray[np.float16] | None:
        return self._factor(0)

    def offsets(self) -> NDArray[np.float16] | None:
        return self._factor(1)

    def expand(self) -> Floats:
        weights: Floats = self.levels[self.codes()]
        if (scales := self.scales()) is not None:
            weights *= np.repeat(scales, self.group, axis=1)[:, : self.columns]
        if (offsets := self.offsets()) is not None:
            weights += np.repeat(offsets, self.group, axis=1)[:, : self.columns]
        if self.column_order is not None:
            for part, order in zip(np.split(weights, len(self.column_order)), self.column_order, strict=True):
                part[:, order] = part.copy()
        return rotated(weights, self.rotation) * np.float32(self.multiplier)

    def take_rows(self, rows: slice | Array) -> Self:
        """Whole rows, moved without touching their codes."""
        if self.column_order is not None and len(self.column_order) > 1:
            raise ValueError("the rows of a stack with several column orders cannot be moved")
        chosen = np.arange(self.rows)[rows]
        order = np.resize(chosen, round_up(len(chosen), ROW_MULTIPLE))

        def gather(array: Array) -> Array:
            taken = array[order // PANEL, :, :, order % PANEL]
            panels = taken.reshape(len(order) // PANEL, PANEL, *taken.shape[1:])
            return np.ascontiguousarray(panels.transpose(0, 2, 3, 1))

        return replace(self, rows=len(chosen), planes=gather(self.planes), factors=gather(self.factors))

    def _factor(self, index: int) -> NDArray[np.float16] | None:
        if index >= self.factors.shape[2]:
            return None
        by_row = self.factors[:, :, index].transpose(0, 2, 1).reshape(-1, self.factors.shape[1])
        return by_row[: self.rows, : -(-self.columns // self.group)]


@dataclass(frozen=True, eq=False, kw_only=True)
class Affine(Packed):
    """Evenly spaced levels: a code stands for itself minus half its range."""

    def __post_init__(self) -> None:
        if self.bits not in AFFINE_BITS:
            raise ValueError(f"no affine layout has {self.bits} bits")
        super().__post_init__()

    @property
    def levels(self) -> Floats:
        return np.arange(1 << self.bits, dtype=np.float32) - (1 << self.bits - 1)


@dataclass(frozen=True, eq=False, kw_only=True)
class Table(Packed):
    """A code is an index into the centroids. There are no offsets."""

    centroids: Floats

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bits not in TABLE_BITS or self.centroids.shape != (1 << self.bits,):
            raise ValueError(f"no table layout has {self.bits} bits and {self.centroids.size} centroids")
        if self.factors.shape[2] > 1:
            raise ValueError("a table layout has no offsets")
        if self.group < BLOCK and self.bits != 4:
            raise ValueError(f"a table layout of {self.bits} bits has groups of at least {BLOCK}")

    @property
    def levels(self) -> Floats:
        return self.centroids

    def with_integer_centroids(self) -> Table:
        """Nearly the same weights, with the centroids rounded to the step that moves them least."""
        reach = float(np.abs(self.centroids).max()) or 1.0
        if reach <= largest_centroid(self.bits) and np.array_equal(self.centroids, np.rint(self.centroids)):
            return self
        steps = reach / np.arange(largest_centroid(self.bits), 0, -1)[:, None]
        rounded = np.rint(self.centroids / steps)
        best = np.abs(rounded * steps - self.centroids).max(axis=1).argmin()
        multiplier = self.multiplier * float(steps[best, 0])
        return replace(self, centroids=rounded[best].astype(np.float32), multiplier=multiplier)


Matrix = Dense | Affine | Table


def stack(matrices: list[Matrix]) -> Matrix:
    """One matrix from several that differ only in their rows. Packed ones must end on whole pairs of panels."""
    first = matrices[0]
    if isinstance(first, Dense):
        return Dense(np.concatenate([matrix.values for matrix in matrices if isinstance(matrix, Dense)]))
    packed = [matrix for matrix in matrices if isinstance(matrix, Packed)]
    if any(matrix.rows % ROW_MULTIPLE for matrix in packed[:-1]):
        raise ValueError(f"stacked matrices need a multiple of {ROW_MULTIPLE} rows")
    if any(
        (m.multiplier, m.rotation) != (first.multiplier, first.rotation) or not np.array_equal(m.levels, first.levels)
        for m in packed
    ):
        raise ValueError("stacked matrices need the same levels")
    return replace(
        first,
        rows=sum(matrix.rows for matrix in matrices),
        planes=np.concatenate([matrix.planes for matrix in packed]),
        factors=np.concatenate([matrix.factors for matrix in packed]),
        column_order=_stacked_orders(packed),
    )


def largest_centroid(bits: int) -> int:
    """As an integer. A few centroids round well to 7 bits, which AVX2 multiplies in fewer instructions than 8."""
    return 63 if bits <= 2 else 127


def bit_fields(bits: int) -> list[tuple[int, int]]:
    """(first bit, width) of each part of a code. A part's planes start at the plane of that number."""
    low = low_bits(bits)
    return [(0, bits)] if low == bits else [(0, low), (low, bits - low)]


def low_bits(bits: int) -> int:
    """The width of a code's first part: the largest power of two within it."""
    return 1 << bits.bit_length() - 1


def byte_mask(width: int) -> int:
    return 0x01010101 * ((1 << width) - 1)


def _check_order(order: Array, rows: int, columns: int) -> None:
    if order.dtype != np.int32 or order.shape[1:] != (columns,) or rows % len(order):
        raise ValueError(f"a column order of shape {order.shape} does not fit {rows}×{columns} weights")
    if order.min() < 0 or order.max() >= columns:
        raise ValueError(f"a column order names a column beyond {columns}")


def _stacked_orders(matrices: Sequence[Packed]) -> NDArray[np.int32] | None:
    if all(matrix.column_order is None for matrix in matrices):
        return None
    unchanged = np.arange(matrices[0].columns, dtype=np.int32)[None]
    return np.concatenate([unchanged if each.column_order is None else each.column_order for each in matrices])


def _padded(values: Array, height: int, width: int) -> Array:
    missing = ((0, height - values.shape[0]), (0, width - values.shape[1]))
    return np.pad(values, missing) if values.shape != (height, width) else np.ascontiguousarray(values)


def _to_planes(codes: Codes, bits: int) -> NDArray[np.uint32]:
    quads = codes.view(np.uint32).reshape(len(codes) // PANEL, PANEL, -1, QUADS).transpose(0, 2, 3, 1)
    quads = np.ascontiguousarray(quads)
    if bits == 8:
        return quads
    planes = np.zeros((*quads.shape[:2], bits, PANEL), np.uint32)
    for first, width in bit_fields(bits):
        for quad in range(QUADS):
            plane, shift = divmod(quad * width, 8)
            planes[:, :, first + plane] |= (quads[:, :, quad] >> first & byte_mask(width)) << shift
    return planes


def _from_planes(planes: NDArray[np.uint32], bits: int) -> Codes:
    panels, blocks = planes.shape[:2]
    quads = np.zeros((panels, blocks, QUADS, PANEL), np.uint32)
    for first, width in bit_fields(bits):
        for quad in range(QUADS):
            plane, shift = divmod(quad * width, 8)
            quads[:, :, quad] |= (planes[:, :, first + plane] >> shift & byte_mask(width)) << first
    return np.ascontiguousarray(quads.transpose(0, 3, 1, 2)).reshape(panels * PANEL, -1).view(np.uint8)
