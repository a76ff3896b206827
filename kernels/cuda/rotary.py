"""RoPE on the queries and keys, and the write to the cache, in one launch."""

import triton.language as tl
from torch import Tensor

from chatui.kernels.cuda.hadamard import transformed
from chatui.kernels.cuda.inputs import POSITION, StepInputs, page_table, read_field
from chatui.kernels.cuda.launch import Launch, jit, power_of_two
from chatui.kernels.cuda.pools import PAGE, CacheShape, CudaCache, key_index
from chatui.kernels.cuda.rowwise import round_to_even


@jit
def _rotate(
    head: tl.tensor, rope_row: tl.tensor, SIZE: tl.constexpr, HALF: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """In place. Returns the whole head as it is stored, with zeros after it."""
    index = tl.arange(0, TILE)
    x = tl.load(head + index, index < SIZE, 0).to(tl.float32)
    if HALF > 0:
        turns, is_low = index < 2 * HALF, index < HALF
        pair = tl.where(is_low, index, index - HALF)
        partner = tl.load(head + tl.where(is_low, pair + HALF, pair), turns, 0).to(tl.float32)
        cosine, sine = tl.load(rope_row + pair, turns, 1), tl.load(rope_row + HALF + pair, turns, 0)
        x = x * cosine + tl.where(is_low, -partner, partner) * sine
        tl.debug_barrier()  # Other threads read the elements that this one writes.
        tl.store(head + index, x, turns)
    return x.to(head.dtype.element_ty).to(tl.float32)


@jit
def _write_head(cache: tl.tuple, at: tl.tensor, x: tl.tensor, CACHE: tl.constexpr) -> None:
    entries, scales = cache
    index = tl.arange(0, CACHE.padded_size)
    if CACHE.int8:
        x = transformed(x, CACHE.padded_size, CACHE.hadamard_stages)
        scale = tl.div_rn(tl.max(tl.abs(x), 0), 127.0)
        tl.store(scales + at, scale)
        x = round_to_even(tl.div_rn(x, tl.maximum(scale, 1e-30))).to(tl.int32)
    tl.store(entries + at * CACHE.size + index, x, index < CACHE.size)


@jit
def rotate_kernel(
    x: tl.tensor, rope_table: tl.tensor, strides: tl.tuple, SIZE: tl.constexpr, HALF: tl.constexpr, TILE: tl.constexpr
) -> None:
    token = tl.program_id(0)
    _rotate(x + token * strides[0] + tl.program_id(1) * SIZE, rope_table + token * strides[1], SIZE, HALF, TILE)


@jit
def rotate_and_store_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rope_table: tl.tensor,
    strides: tl.tuple,
    cache: tl.tuple,
    inputs: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    CACHE: tl.constexpr,
) -> None:
    token, head = tl.program_id(0), tl.program_id(1) - QUERY_HEADS
    rope_row = rope_table + token * strides[3]
    if head < 0:
        query = queries + token * strides[0] + tl.program_id(1) * CACHE.size
        _rotate(query, rope_row, CACHE.size, HALF, CACHE.padded_size)
    else:
        index = tl.arange(0, CACHE.padded_size)
        at = key_index(page_table(inputs, token, CACHE.table), read_field(inputs, token, POSITION), head, CACHE.heads)
        value = tl.load(values + token * strides[2] + head * CACHE.size + index, index < CACHE.size, 0)
        key = _rotate(keys + token * strides[1] + head * CACHE.size, rope_row, CACHE.size, HALF, CACHE.padded_size)
        _write_head(cache, at, key, CACHE)
        _write_head(cache, at + CACHE.heads * PAGE, value.to(tl.float32), CACHE)


def rotate(x: Tensor, rope_table: Tensor, head_size: int, count: int) -> Launch:
    _check_rows(rope_table, count)
    arguments = x, rope_table, (x.stride(0), rope_table.stride(0))
    constants = head_size, rope_table.shape[1] // 2, power_of_two(head_size, least=2)
    return Launch(rotate_kernel, (count, x.shape[1] // head_size), *arguments, *constants, num_warps=1)


def store(
    cache: CudaCache,
    shape: CacheShape,
    keys: Tensor,
    values: Tensor,
    queries: Tensor | None,
    rope_table: Tensor | None,
    inputs: StepInputs,
    count: int,
) -> Launch:
    """With `rope_table`, the keys are rotated first, and the queries too if they are given."""
    query_heads = 0 if queries is None else queries.shape[1] // shape.size
    half = 0 if rope_table is None else rope_table.shape[1] // 2
    # The kernel takes a pointer for what is absent too, and never reads it.
    buffers = [keys if buffer is None else buffer for buffer in (queries, keys, values, rope_table)]
    _check_rows(buffers[-1], count)
    strides = tuple(buffer.stride(0) for buffer in buffers)
    arguments = *buffers, strides, cache.pointers, inputs.array, query_heads, half, shape
    return Launch(rotate_and_store_kernel, (count, query_heads + shape.heads), *arguments, num_warps=1)


def _check_rows(rope_table: Tensor, count: int) -> None:
    if count > len(rope_table):
        raise ValueError(f"{count} tokens do not fit a RoPE table of {len(rope_table)} rows")
