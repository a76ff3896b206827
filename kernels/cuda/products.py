"""Which kernel multiplies, by the number of tokens."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from chatui.kernels.cuda import LONG_STEP, SHORT_STEP, experts, unpack
from chatui.kernels.cuda.launch import Action, tiles
from chatui.kernels.cuda.matmul import expert_matmul, has_tensor_cores, matmul
from chatui.kernels.cuda.matrices import CudaMatrix
from chatui.kernels.cuda.matvec import expert_matvec, matvec
from chatui.kernels.layouts import round_up

SLAB_WEIGHTS = 32 << 20
SLAB_ROW_MULTIPLE = 128


def slabs_from(x: Tensor) -> int:
    return LONG_STEP if has_tensor_cores(x) else SHORT_STEP + 1


def _slab_rows(matrix: CudaMatrix) -> int:
    """Even slabs, so that the last is not a sliver."""
    most = SLAB_WEIGHTS // matrix.format.columns // SLAB_ROW_MULTIPLE * SLAB_ROW_MULTIPLE
    return round_up(tiles(matrix.rows, tiles(matrix.rows, most)), SLAB_ROW_MULTIPLE)


def linear(
    x: Tensor, projections: Sequence[tuple[Tensor, CudaMatrix]], slab: Tensor, sm_count: int, count: int
) -> list[Action]:
    """The matrices have one format."""
    if count == 1:
        return [matvec(x, projections, sm_count)]
    actions: list[Action] = []
    for out, matrix in projections:
        if count <= SHORT_STEP or out.dtype != x.dtype or (matrix.format.bits and count < slabs_from(x)):
            actions.append(matmul(out, x, matrix, sm_count, count))
        elif matrix.format.bits:
            actions += _by_slabs(out[:count], x[:count], matrix, slab)
        else:
            actions.append(partial(torch.mm, x[:count], matrix.parts[0].T, out=out[:count]))
    return actions


def expert_linear(
    out: Tensor, x: Tensor, matrix: CudaMatrix, choice: Tensor, queues: Tensor, sm_count: int, count: int
) -> list[Action]:
    if count <= SHORT_STEP:  # A few tokens seldom share an expert.
        return [expert_matvec(out, x, matrix, choice, len(queues), sm_count, count)]
    return [experts.enqueue(queues, choice, count), expert_matmul(out, x, matrix, queues, count)]


def _by_slabs(out: Tensor, x: Tensor, matrix: CudaMatrix, slab: Tensor) -> list[Action]:
    actions: list[Action] = []
    step, columns = _slab_rows(matrix), matrix.format.columns
    for first in range(0, matrix.rows, step):
        rows = min(step, matrix.rows - first)
        weights = slab[: rows * columns].view(rows, columns)
        actions.append(unpack.expand(slab, matrix, first, rows))
        actions.append(partial(torch.mm, x, weights.T, out=out[:, first : first + rows]))
    return actions
