"""Matrices on the GPU. Packed ones keep the panels of `chatui.kernels.layouts`, so loading them is one copy."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from chatui.kernels.layouts import Dense, Floats, Matrix, Table, low_bits
from chatui.kernels.reference.matrices import column_order_of, to_tensor

WARP = 32


@dataclass(frozen=True)
class Format:
    """All that a kernel is compiled for. Matrices of one format can share a launch."""

    columns: int
    width: int = 0  # With the padding.
    bits: int = 0  # 0 for dense.
    group: int = 0
    factors: int = 0
    has_table: bool = False
    rounds_per_token: bool = False
    low_bits: int = 0
    rotation: int = 0


@dataclass(frozen=True, eq=False)
class CudaMatrix:
    format: Format
    rows: int
    # The weights, factors, centroids and multiplier. What a format lacks points at the weights, and is never read.
    parts: tuple[Tensor, Tensor, Tensor, float]
    column_order: Tensor | None = None


def place_matrix(matrix: Matrix, device: str, dtype: torch.dtype) -> CudaMatrix:
    if isinstance(matrix, Dense):
        values = to_tensor(matrix.values).to(device).to(dtype).contiguous()
        return CudaMatrix(Format(matrix.columns), matrix.rows, (values, values, values, 1.0))
    planes = to_tensor(matrix.planes.view(np.int32)).to(device).contiguous()
    factors = to_tensor(matrix.factors).to(device).contiguous() if matrix.factors.size else planes
    has_table = isinstance(matrix, Table)
    centroids = _place_table(matrix.levels, device) if has_table else planes
    count = matrix.factors.shape[2]
    layout = (
        matrix.bits,
        matrix.group,
        count,
        has_table,
        matrix.rounds_per_token,
        low_bits(matrix.bits),
        matrix.rotation,
    )
    form, parts = Format(matrix.columns, matrix.width, *layout), (planes, factors, centroids, float(matrix.multiplier))
    return CudaMatrix(form, matrix.rows, parts, column_order_of(matrix, device))


def _place_table(centroids: Floats, device: str) -> Tensor:
    """A small table is repeated, so that `unpack.look_up` finds a centroid for each lane of a warp."""
    return to_tensor(np.resize(centroids, max(len(centroids), WARP))).to(device, torch.float32)
