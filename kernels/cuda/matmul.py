"""A matrix times several vectors on the tensor cores, for drafts and prefill.

The weights are unpacked in registers, and are the left operand, so that a few tokens need only a narrow tile.
"""

from dataclasses import dataclass

import torch
import triton.language as tl
from torch import Tensor

from chatui.kernels.cuda import MEDIUM_STEP, SHORT_STEP
from chatui.kernels.cuda.launch import Launch, jit, jit_for_any_count, power_of_two, tiles
from chatui.kernels.cuda.matrices import CudaMatrix, Format
from chatui.kernels.cuda.unpack import weight_tile


@dataclass(frozen=True)
class MatmulTiling:
    rows: int
    tokens: int
    depth: int
    warps: int


@jit
def _multiply_tile(
    outs: tl.tensor,
    inputs: tl.tensor,
    present: tl.tensor,
    matrix: tl.tuple,
    first: tl.tensor,
    height: tl.tensor,
    FORMAT: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """This program's share of the `height` rows from `first`, times each of the `inputs` that is `present`."""
    wanted = tl.program_id(1) * TILING.rows + tl.arange(0, TILING.rows)
    # The last tile repeats rows that exist, so that no load needs a mask. Packed rows exist in whole panels.
    row = first + wanted % (height if FORMAT.bits == 0 else (height + 15) // 16 * 16)
    sums = tl.zeros((wanted.shape[0], present.shape[0]), tl.float32)
    for step in range((FORMAT.columns + TILING.depth - 1) // TILING.depth):
        column = step * TILING.depth + tl.arange(0, TILING.depth)[:, None]
        x = tl.load(inputs[None, :] + column, present[None, :] & (column < FORMAT.columns), 0)
        weights = weight_tile(matrix, row, step * TILING.depth, FORMAT, TILING.depth)
        sums = tl.dot(weights.to(x.dtype), x, sums, input_precision="ieee")
    tl.store(outs[None, :] + wanted[:, None], sums * matrix[3], present[None, :] & (wanted < height)[:, None])


@jit_for_any_count
def matmul_kernel(
    out: tl.tensor,
    x: tl.tensor,
    strides: tl.tuple,
    matrix: tl.tuple,
    count: tl.tensor,
    height: tl.tensor,
    FORMAT: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """Neighbouring programs take the same weights, which then come from the L2 cache."""
    token = tl.program_id(0) * TILING.tokens + tl.arange(0, TILING.tokens)
    _multiply_tile(out + token * strides[0], x + token * strides[1], token < count, matrix, 0, height, FORMAT, TILING)


@jit
def expert_matmul_kernel(
    out: tl.tensor,
    x: tl.tensor,
    queues: tl.tensor,
    strides: tl.tuple,
    matrix: tl.tuple,
    height: tl.tensor,
    CHOSEN: tl.constexpr,
    X_STEP: tl.constexpr,
    FORMAT: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    start, expert = tl.program_id(0) * TILING.tokens, tl.program_id(2)
    queue = queues + expert * strides[2]
    length = tl.load(queue)
    if start < length:
        place = start + tl.arange(0, TILING.tokens)
        slot = tl.load(queue + 1 + place, place < length, 0)
        token, rank = slot // CHOSEN, slot % CHOSEN
        outs, inputs = out + token * strides[0] + rank * height, x + token * strides[1] + rank * X_STEP
        _multiply_tile(outs, inputs, place < length, matrix, expert * height, height, FORMAT, TILING)


def matmul(out: Tensor, x: Tensor, matrix: CudaMatrix, sm_count: int, count: int) -> Launch:
    form = matrix.format
    if count <= SHORT_STEP:  # Bound by memory: enough programs for every SM, and small enough to share one.
        rows = power_of_two(matrix.rows // (4 * sm_count), least=16, most=64)
        tiling = _fitted(x, form, MatmulTiling(rows, SHORT_STEP, 128, 4))
    else:
        tiling = _fitted(
            x, form, MatmulTiling(64, 64, 64, 4) if count <= MEDIUM_STEP else MatmulTiling(128, 128, 64, 8)
        )
    grid = tiles(count, tiling.tokens), tiles(matrix.rows, tiling.rows)
    arguments = out, x, (out.stride(0), x.stride(0)), matrix.parts, count, matrix.rows, form, tiling
    return Launch(matmul_kernel, grid, *arguments, num_warps=tiling.warps, num_stages=_stages(x))


def expert_matmul(out: Tensor, x: Tensor, matrix: CudaMatrix, queues: Tensor, count: int) -> Launch:
    """`queues` is what `experts.enqueue` wrote."""
    form, height = matrix.format, matrix.rows // len(queues)
    tiling = _fitted(x, form, MatmulTiling(64, 64, 64, 4))
    buffers = out, x, queues, (out.stride(0), x.stride(0), queues.stride(0)), matrix.parts
    constants = height, out.shape[1] // height, 0 if x.shape[1] == form.columns else form.columns, form, tiling
    grid = tiles(count, tiling.tokens), tiles(height, tiling.rows), len(queues)
    return Launch(expert_matmul_kernel, grid, *buffers, *constants, num_warps=tiling.warps, num_stages=_stages(x))


def has_tensor_cores(x: Tensor) -> bool:
    """That Triton uses for `x`: not for float32, and not before Ampere."""
    return x.element_size() == 2 and (not x.is_cuda or torch.cuda.get_device_capability(x.device) >= (8, 0))


def _fitted(x: Tensor, form: Format, tiling: MatmulTiling) -> MatmulTiling:
    if not has_tensor_cores(x):  # A larger tile would not fit the registers.
        return MatmulTiling(16, 16, 64, 8)
    return MatmulTiling(
        tiling.rows, tiling.tokens, power_of_two(form.columns, least=64, most=tiling.depth), tiling.warps
    )


def _stages(x: Tensor) -> int:
    """As many as fit the 99 KiB of shared memory that a program gets on a desktop GPU."""
    return 3 if x.element_size() == 2 else 2
