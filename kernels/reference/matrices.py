"""Weight layouts as torch tensors. Packed ones stay packed, and are expanded a few rows at a time."""

import warnings
from functools import cache
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from chatui.kernels.layouts import (
    BLOCK,
    PANEL,
    QUADS,
    Array,
    Dense,
    Packed,
    Table,
    bit_fields,
    hadamard_matrix,
    round_up,
)

EXPANDED_WEIGHTS = 1 << 20
EXPANDED_WEIGHTS_ON_A_GPU = 1 << 24  # There each operation is a launch, so fewer and larger ones are faster.


def to_tensor(values: Array) -> Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        if values.dtype == np.uint16:
            return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(values)


def round_to_int8(x: Tensor, per_token: bool) -> Tensor:
    """The values that activations have after a trip through int8, with a scale for each token or each block."""
    columns = x.shape[-1]
    size = columns if per_token else BLOCK
    blocks = functional.pad(x.float(), (0, -columns % size)).unflatten(-1, (-1, size))
    largest = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-5 if per_token else 1e-20)
    rounded: Tensor = (blocks * torch.full_like(largest, 127).div(largest)).round() * (largest / 127)
    return rounded.flatten(-2)[..., :columns].to(x.dtype)


@cache
def hadamard_on(device: torch.device | str, size: int) -> Tensor:
    with torch.inference_mode(False):  # It is kept, and may be used outside that mode.
        return to_tensor(hadamard_matrix(size)).to(device)


def hadamard_transform(x: Tensor, matrix: Tensor) -> Tensor:
    """Of each run of `len(matrix)` elements, in float32."""
    return (x.float().reshape(-1, len(matrix)) @ matrix).view(x.shape)


def rotate_like(x: Tensor, rotation: int) -> Tensor:
    """As the columns of a matrix with this `rotation` are."""
    return hadamard_transform(x, hadamard_on(x.device, rotation)).to(x.dtype) if rotation else x


def column_order_of(matrix: Dense | Packed, device: torch.device | str) -> Tensor | None:
    if isinstance(matrix, Dense) or matrix.column_order is None:
        return None
    return to_tensor(matrix.column_order).to(device).contiguous()


class TorchMatrix(Protocol):
    rows: int
    columns: int

    def look_up(self, ids: Tensor) -> Tensor: ...

    def multiply(self, x: Tensor, first: int, end: int) -> Tensor:
        """x · matrix[first:end]ᵀ"""


class DenseMatrix:
    def __init__(self, matrix: Dense, device: torch.device, dtype: torch.dtype) -> None:
        self.rows, self.columns = matrix.rows, matrix.columns
        self.values = to_tensor(matrix.values).to(device, dtype)

    def look_up(self, ids: Tensor) -> Tensor:
        return self.values[ids]

    def multiply(self, x: Tensor, first: int, end: int) -> Tensor:
        return functional.linear(x, self.values[first:end])


class PackedMatrix:
    def __init__(self, matrix: Packed, device: torch.device, rounds_activations: bool = False) -> None:
        self.rows, self.columns, self.bits, self.group = matrix.rows, matrix.columns, matrix.bits, matrix.group
        self.multiplier, self.rounds_per_token = matrix.multiplier, matrix.rounds_per_token
        self.rounds_activations = rounds_activations or matrix.rounds_per_token
        self.planes = to_tensor(matrix.planes.view(np.uint8)).unflatten(-1, (PANEL, 4)).to(device)
        self.factors = to_tensor(matrix.factors).to(device)
        self.centroids = to_tensor(matrix.centroids).to(device) if isinstance(matrix, Table) else None
        self.column_order, self.rotation = column_order_of(matrix, device), matrix.rotation

    def look_up(self, ids: Tensor) -> Tensor:
        panels, lanes = ids // PANEL, ids % PANEL
        rows = self._expand(self.planes[panels, :, :, lanes], self.factors[panels, :, :, lanes])
        if self.column_order is None:
            return rotate_like(rows, self.rotation)
        return rows.gather(1, self.column_order.argsort()[ids * len(self.column_order) // self.rows])

    def multiply(self, x: Tensor, first: int, end: int) -> Tensor:
        if self.column_order is not None:
            x = x[:, self.column_order[first * len(self.column_order) // self.rows]]
        x = rotate_like(x, self.rotation)
        if self.rounds_activations:
            x = round_to_int8(x, self.rounds_per_token)
        at_once = EXPANDED_WEIGHTS if x.is_cpu else EXPANDED_WEIGHTS_ON_A_GPU
        step = round_up(-(-at_once // self.columns), PANEL)
        pieces = [self._rows(start, min(start + step, end)).to(x.dtype) @ x.T for start in range(first, end, step)]
        return torch.cat(pieces).T

    def _rows(self, first: int, end: int) -> Tensor:
        panels = slice(first // PANEL, -(-end // PANEL))
        planes, factors = (tensor[panels].movedim(3, 1).flatten(0, 1) for tensor in (self.planes, self.factors))
        return self._expand(planes, factors)[first % PANEL :][: end - first]

    def _expand(self, planes: Tensor, factors: Tensor) -> Tensor:
        """From planes `[rows, blocks, bits, 4]` and factors `[rows, groups, n]`."""
        codes = planes.new_zeros((*planes.shape[:2], QUADS, 4))
        for first, width in bit_fields(self.bits):
            shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=planes.device)[:, None]
            fields = planes[:, :, first : first + width, None] >> shifts & (1 << width) - 1
            codes |= fields.flatten(2, 3) << first
        codes = codes.reshape(len(planes), -1, self.group)
        weights = codes.float() - (1 << self.bits - 1) if self.centroids is None else self.centroids[codes.long()]
        if factors.shape[2] >= 1:
            weights = weights * factors[:, :, :1].float()
        if factors.shape[2] == 2:
            weights = weights + factors[:, :, 1:].float()
        return weights.flatten(1)[:, : self.columns] * self.multiplier
