"""Puts a product's inputs in the order of a matrix's stored columns."""

import triton.language as tl
from torch import Tensor

from chatui.kernels.cuda.launch import Launch, jit, power_of_two, tiles


@jit
def reorder_kernel(
    out: tl.tensor,
    x: tl.tensor,
    order: tl.tensor,
    choice: tl.tensor,
    strides: tl.tuple,
    COLUMNS: tl.constexpr,
    X_STEP: tl.constexpr,
    HAS_EXPERTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, rank, column = tl.program_id(0), tl.program_id(1), tl.program_id(2) * TILE + tl.arange(0, TILE)
    if HAS_EXPERTS:
        order += tl.load(choice + token * strides[2] + rank).to(tl.int32) * COLUMNS
    source = tl.load(order + column, column < COLUMNS, 0)
    values = tl.load(x + token * strides[1] + rank * X_STEP + source)
    tl.store(out + token * strides[0] + rank * COLUMNS + column, values, column < COLUMNS)


def reorder(out: Tensor, x: Tensor, order: Tensor, choice: Tensor | None, count: int) -> Launch:
    """With a `choice`, `out` gets an input for each chosen expert, in that expert's order."""
    columns, numbers = order.shape[1], x if choice is None else choice
    tile = power_of_two(columns, least=128, most=1024)
    buffers = out, x, order, numbers, (out.stride(0), x.stride(0), numbers.stride(0))
    constants = columns, 0 if x.shape[1] == columns else columns, choice is not None, tile
    return Launch(reorder_kernel, (count, out.shape[1] // columns, tiles(columns, tile)), *buffers, *constants)
