"""The rotation of the int8 cache and of int4 weights, as a fast Walsh-Hadamard transform."""

import triton.language as tl
from torch import Tensor

from chatui.kernels.cache_spec import MAX_HADAMARD_SIZE
from chatui.kernels.cuda.launch import Launch, jit, tiles


@jit
def _butterfly(x: tl.tensor, LENGTH: tl.constexpr, DISTANCE: tl.constexpr) -> tl.tensor:
    """Elements a and b, `DISTANCE` apart, become a + b and a - b."""
    pairs = tl.reshape(x, (LENGTH // (2 * DISTANCE), 2, DISTANCE))
    is_second = (tl.arange(0, 2) == 1)[None, :, None]
    sums = tl.sum(pairs, 1, keep_dims=True)
    return tl.reshape(tl.where(is_second, sums - 2 * pairs, sums), (LENGTH,))


@jit
def transformed(x: tl.tensor, LENGTH: tl.constexpr, STAGES: tl.constexpr) -> tl.tensor:
    """Each run of 2 ** STAGES elements by itself."""
    for stage in tl.static_range(STAGES):
        x = _butterfly(x, LENGTH, 1 << stage)
    return x * 0.5 ** (STAGES / 2)


@jit
def hadamard_kernel(
    out: tl.tensor, x: tl.tensor, strides: tl.tuple, WIDTH: tl.constexpr, STAGES: tl.constexpr, TILE: tl.constexpr
) -> None:
    token, column = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    values = transformed(tl.load(x + token * strides[1] + column, column < WIDTH, 0).to(tl.float32), TILE, STAGES)
    tl.debug_barrier()  # `out` may be `x`, and the stores may be dealt to other threads than the loads were.
    tl.store(out + token * strides[0] + column, values, column < WIDTH)


def transform(out: Tensor, x: Tensor, stages: int, count: int) -> Launch:
    width, tile = x.shape[1], MAX_HADAMARD_SIZE
    arguments = out, x, (out.stride(0), x.stride(0)), width, stages, tile
    return Launch(hadamard_kernel, (count, tiles(width, tile)), *arguments, num_warps=1)
