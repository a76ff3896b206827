"""RoPE on the queries and keys, and the write to the cache, in one launch."""

import triton.language as tl
from torch import Tensor

from chatui.kernels.cuda.launch import Launch, jit, power_of_two


@jit
def _rotate(
    head: tl.tensor,
    copy: tl.tensor,
    rope_table: tl.tensor,
    HALF: tl.constexpr,
    TILE: tl.constexpr,
    COPIES: tl.constexpr,
) -> None:
    index = tl.arange(0, TILE)
    inside = index < HALF
    low, high = tl.load(head + index, inside, 0).to(tl.float32), tl.load(head + HALF + index, inside, 0).to(tl.float32)
    cosine, sine = tl.load(rope_table + index, inside, 0), tl.load(rope_table + HALF + index, inside, 0)
    low, high = low * cosine - high * sine, high * cosine + low * sine
    tl.debug_barrier()  # The stores may be dealt to other threads than the loads were.
    tl.store(head + index, low, inside)
    tl.store(head + HALF + index, high, inside)
    if COPIES:
        tl.store(copy + index, low, inside)
        tl.store(copy + HALF + index, high, inside)


@jit
def rotate_and_store_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    cache: tl.tensor,
    strides: tl.tuple,
    rope_table: tl.tensor,
    position: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, head = tl.program_id(0), tl.program_id(1) - QUERY_HEADS
    at = (tl.load(position) + token).to(tl.int64)
    rope_table += at * (2 * HALF)
    if head < 0:
        query = queries + token * strides[0] + tl.program_id(1) * SIZE
        _rotate(query, query, rope_table, HALF, TILE // 2, False)
    else:
        key, value = keys + token * strides[1] + head * SIZE, values + token * strides[2] + head * SIZE
        entry = cache + head.to(tl.int64) * strides[4] + at * SIZE
        index = tl.arange(0, TILE)
        tl.store(entry + strides[3] + index, tl.load(value + index, index < SIZE), index < SIZE)
        if 2 * HALF < SIZE:
            unrotated = (index >= 2 * HALF) & (index < SIZE)
            tl.store(entry + index, tl.load(key + index, unrotated), unrotated)
        if HALF > 0:
            _rotate(key, entry, rope_table, HALF, TILE // 2, True)


def rotate(x: Tensor, rope_table: Tensor, head_size: int, position: Tensor, count: int) -> Launch:
    heads = x.shape[1] // head_size
    buffers = x, x, x, x, (x.stride(0), 0, 0, 0, 0), rope_table, position
    constants = heads, head_size, rope_table.shape[1] // 2, power_of_two(head_size, least=2)
    return Launch(rotate_and_store_kernel, (count, heads), *buffers, *constants, num_warps=1)


def store(
    cache: Tensor,
    keys: Tensor,
    values: Tensor,
    queries: Tensor | None,
    rope_table: Tensor | None,
    position: Tensor,
    count: int,
) -> Launch:
    """With `rope_table`, the keys are rotated first, and the queries too if they are given."""
    _, heads, _, size = cache.shape
    query_heads = 0 if queries is None else queries.shape[1] // size
    half = 0 if rope_table is None else rope_table.shape[1] // 2
    # The kernel takes a pointer for what is absent too, and never reads it.
    queries = keys if queries is None else queries
    rope_table = keys if rope_table is None else rope_table
    strides = queries.stride(0), keys.stride(0), values.stride(0), cache.stride(0), cache.stride(1)
    buffers = queries, keys, values, cache, strides, rope_table, position
    constants = query_heads, size, half, power_of_two(size, least=2)
    return Launch(rotate_and_store_kernel, (count, query_heads + heads), *buffers, *constants, num_warps=1)
