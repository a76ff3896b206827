"""Flash attention for a long chunk in a sliding-window layer. SDPA would need a mask, and compute all that it hides."""

from dataclasses import dataclass

import triton.language as tl
from torch import Tensor

from chatui.kernels.cuda.attention import Scoring
from chatui.kernels.cuda.launch import Launch, jit_for_any_count, power_of_two, tiles
from chatui.kernels.cuda.matmul import has_tensor_cores
from chatui.kernels.cuda.pools import CacheShape
from chatui.kernels.cuda.rowwise import softcapped

TILE_BYTES = 16384
_NOTHING_YET = tl.constexpr(-1e30)  # Finite, since a row may see nothing in its first tile.


@dataclass(frozen=True)
class WindowTiling:
    queries: int
    positions: int
    group: int
    has_sinks: bool


@jit_for_any_count
def window_kernel(
    out: tl.tensor,
    queries: tl.tensor,
    strides: tl.tuple,
    entries: tl.tensor,
    sinks: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    ahead: tl.tensor,
    scale: tl.tensor,
    SOFTCAP: tl.constexpr,
    CACHE: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """Query 0 stands at position `first` of `entries`, and each query also sees the `ahead` after it."""
    head, first_token = tl.program_id(1), tl.program_id(0) * TILING.queries
    token, index = first_token + tl.arange(0, TILING.queries), tl.arange(0, CACHE.padded_size)[None, :]
    inside = (token < count)[:, None] & (index < CACHE.size)
    query = tl.load(queries + token[:, None] * strides[1] + head * CACHE.size + index, inside, 0)
    oldest, latest = first + token - CACHE.window + 1, tl.minimum(first + token + ahead, first + count - 1)
    begin = tl.maximum(first + first_token - CACHE.window + 1, 0)
    end = tl.minimum(first + first_token + TILING.queries + ahead, first + count)
    row_max = tl.full(token.shape, _NOTHING_YET, tl.float32)
    exp_sum = tl.zeros(token.shape, tl.float32)
    output = tl.zeros(query.shape, tl.float32)
    for start in range(begin, end, TILING.positions):
        position = start + tl.arange(0, TILING.positions)
        cells = entries + (position[:, None] * 2 * CACHE.heads + head // TILING.group) * CACHE.size + index
        present = (position < end)[:, None] & (index < CACHE.size)
        keys, values = tl.load(cells, present, 0), tl.load(cells + CACHE.heads * CACHE.size, present, 0)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = softcapped(scores, SOFTCAP)
        visible = (position[None, :] >= oldest[:, None]) & (position[None, :] <= latest[:, None])
        scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
        exp_sum, row_max = exp_sum * rescale + tl.sum(weights, 1), new_max
        output = tl.dot(weights.to(query.dtype), values, output * rescale[:, None], input_precision="ieee")
    if TILING.has_sinks:
        exp_sum += tl.exp(tl.load(sinks + head) - row_max)
    tl.store(out + token[:, None] * strides[0] + head * CACHE.size + index, output / exp_sum[:, None], inside)


def attend(
    out: Tensor, queries: Tensor, entries: Tensor, cache: CacheShape, scoring: Scoring, sees_ahead: bool
) -> Launch:
    """`entries` are `[positions, keys or values, heads, head size]`, and end with the queries' own."""
    count, heads = len(queries), queries.shape[1] // cache.size
    row_bytes = cache.padded_size * queries.element_size()
    side = power_of_two(TILE_BYTES // row_bytes, least=16, most=64 if has_tensor_cores(queries) else 16)
    tiling = WindowTiling(side, side, heads // cache.heads, scoring.sinks is not None)
    buffers = (
        out,
        queries,
        (out.stride(0), queries.stride(0)),
        entries,
        entries if scoring.sinks is None else scoring.sinks,
    )
    places = count, len(entries) - count, count if sees_ahead else 0
    constants = float(scoring.scale), float(scoring.softcap), cache, tiling
    grid = tiles(count, side), heads
    return Launch(window_kernel, grid, *buffers, *places, *constants, num_stages=2 if row_bytes <= 1024 else 1)
