"""Matrices that an Apple GPU multiplies without expanding them at every token.

torch has two packed products there. That for int8 takes one scale for a whole row, which no layout of ours has. That
for int4 takes groups, so it serves for 8 bits too: a code is two nibbles, and the two products add up to the same.
"""

from dataclasses import dataclass, replace
from functools import cache, reduce
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from chatui.kernels.layouts import BLOCK, ROW_MULTIPLE, Affine, Codes, Dense, Floats, Matrix, Packed, round_up
from chatui.kernels.ops import MAX_DECODE_TOKENS
from chatui.kernels.reference.matrices import column_order_of, rotate_like, round_to_int8, to_tensor

TILE_ROWS = 8  # The first axis of a packed tensor counts these.
EXPANDED_WEIGHTS = 1 << 24


def stays_packed(matrix: Matrix) -> bool:
    return isinstance(matrix, Affine) and matrix.group >= BLOCK


@dataclass(frozen=True)
class DenseTerm:
    values: Tensor

    def multiply(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.values)

    def take(self, first: int, end: int) -> "DenseTerm":
        return DenseTerm(self.values[first:end])


@dataclass(frozen=True)
class Int4Term:
    """weight = (nibble - 8) * scale + zero"""

    packed: Tensor
    group: int
    factors: Tensor  # [groups, rows, (scale, zero)]

    def multiply(self, x: Tensor) -> Tensor:
        if missing := len(self.factors) * self.group - x.shape[1]:
            x = functional.pad(x, (0, missing))
        return torch._weight_int4pack_mm(x.contiguous(), self.packed, self.group, self.factors)

    def take(self, first: int, end: int) -> "Int4Term":
        tiles = self.packed[first // TILE_ROWS : end // TILE_ROWS]
        return Int4Term(tiles, self.group, self.factors[:, first:end].contiguous())

    def expand(self, shifts: tuple[int, int]) -> Tensor:
        """`[rows, columns]`, in float32."""
        scale, zero = self.factors.permute(2, 1, 0)[..., None].float()
        pairs = self.packed.view(torch.uint8).view(len(scale), -1)
        nibbles = torch.stack([pairs >> shift & 15 for shift in shifts], dim=-1).view(len(scale), -1, self.group)
        return torch.addcmul(zero, nibbles.float() - 8, scale).flatten(1)


@cache
def nibble_shifts(device: str) -> tuple[int, int] | None:
    """Where torch puts the two codes of a byte. It does not document that, so this packs a pattern to see."""
    pairs = torch.randint(256, (2 * TILE_ROWS, 128), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    for shifts, expected in (((4, 0), pairs), ((0, 4), pairs << 4 | pairs >> 4)):
        packed = (torch._convert_weight_to_int4pack(pairs.to(device), tiles) for tiles in (2, 4, 8))
        if all(torch.equal(one.view(torch.uint8).cpu().flatten(), expected.flatten()) for one in packed):
            return shifts
    return None


class MpsMatrix:
    """The sum of its terms."""

    def __init__(self, matrix: Matrix, device: str, dtype: torch.dtype) -> None:
        self.rows, self.columns, self._device = matrix.rows, matrix.columns, device
        self._rounds_per_token = isinstance(matrix, Packed) and matrix.rounds_per_token
        self._column_order = column_order_of(matrix, device)
        self._rotation = matrix.rotation if isinstance(matrix, Packed) and stays_packed(matrix) else 0
        if isinstance(matrix, Packed):  # The terms keep the columns as they are stored.
            matrix = replace(matrix, column_order=None)
        self._terms: list[DenseTerm] | list[Int4Term]
        self._table: Tensor | Matrix = matrix  # Mapped from its file, so only the rows that are looked up take memory.
        if isinstance(matrix, Affine) and stays_packed(matrix):
            self._terms = _as_nibbles(matrix, device, dtype)
        else:
            self._table = _expanded(matrix, device, dtype)
            self._terms = [DenseTerm(self._table)]

    def look_up(self, ids: Tensor) -> Tensor:
        """`ids` are on the host."""
        if isinstance(self._table, Tensor):
            return self._table[ids.to(self._device)]
        return to_tensor(self._table.take_rows(ids.numpy()).expand()).to(self._device)

    def multiply(self, x: Tensor, first: int, end: int) -> Tensor:
        if self._column_order is not None:
            x = x[:, self._column_order[first * len(self._column_order) // self.rows]]
        x = rotate_like(x, self._rotation)
        if self._rounds_per_token:
            x = round_to_int8(x, per_token=True)
        # The packed product unpacks every weight again for each token.
        if (
            len(x) > MAX_DECODE_TOKENS
            and not isinstance(self._table, Tensor)
            and (shifts := nibble_shifts(self._device))
        ):
            return self._by_slabs(x, first, end, shifts)
        terms = self._terms if end - first == self.rows else [term.take(first, end) for term in self._terms]
        return reduce(torch.add, [term.multiply(x) for term in terms])[:, : end - first]

    def _by_slabs(self, x: Tensor, first: int, end: int, shifts: tuple[int, int]) -> Tensor:
        step, products = round_up(-(-EXPANDED_WEIGHTS // self.columns), TILE_ROWS), []
        for start in range(first, end, step):
            stop = min(start + step, round_up(end, TILE_ROWS))
            terms = (cast(Int4Term, term).take(start, stop).expand(shifts) for term in self._terms)
            products.append(functional.linear(x, reduce(torch.add, terms)[:, : self.columns].to(x.dtype)))
        return torch.cat(products, dim=1)[:, : end - first]

    @property
    def nbytes(self) -> int:
        return sum(
            tensor.nbytes for term in self._terms for tensor in vars(term).values() if isinstance(tensor, Tensor)
        )


def _expanded(matrix: Matrix, device: str, dtype: torch.dtype) -> Tensor:
    if isinstance(matrix, Dense):
        return to_tensor(matrix.values).to(dtype).to(device)
    values = torch.empty((matrix.rows, matrix.columns), dtype=dtype, device=device)
    step = round_up(-(-EXPANDED_WEIGHTS // matrix.columns), ROW_MULTIPLE)
    for start in range(0, matrix.rows, step):
        rows = slice(start, start + step)
        values[rows] = to_tensor(matrix.take_rows(rows).expand()).to(dtype).to(device)
    return values


def _as_nibbles(matrix: Affine, device: str, dtype: torch.dtype) -> list[Int4Term]:
    height, groups = round_up(matrix.rows, ROW_MULTIPLE), matrix.width // matrix.group

    def padded(stored: NDArray[np.float16] | None, otherwise: float) -> Floats:
        values = np.full((height, groups), otherwise, np.float32)
        if stored is not None:
            values[: stored.shape[0], : stored.shape[1]] = stored
        return values * np.float32(matrix.multiplier)

    def term(nibbles: Codes, scale: Floats, zero: Floats) -> Int4Term:
        pairs = to_tensor(nibbles[:, ::2] << 4 | nibbles[:, 1::2]).contiguous().to(device)
        inner_tiles = next(count for count in (8, 4, 2) if matrix.width % (16 * count) == 0)
        factors = to_tensor(np.stack([scale.T, zero.T], axis=-1)).to(dtype).contiguous().to(device)
        return Int4Term(torch._convert_weight_to_int4pack(pairs, inner_tiles), matrix.group, factors)

    codes = np.pad(matrix.codes(), ((0, height - matrix.rows), (0, matrix.width - matrix.columns)))
    scales, offsets = padded(matrix.scales(), 1), padded(matrix.offsets(), 0)
    # Centred, so that no zero is large: its rounding to 16 bits would shift every weight of its group.
    if matrix.bits <= 4:
        return [term(codes + (8 - (1 << matrix.bits - 1)), scales, offsets)]
    high = (codes >> np.uint8(4)) + np.uint8(8 - (1 << matrix.bits - 5))
    return [term(high, 16 * scales, offsets), term(codes & np.uint8(15), scales, 8 * scales)]
