"""Attention for a long chunk. torch's flash attention takes no page table, so the pages are first copied together."""

from functools import partial

import torch
import triton.language as tl
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from chatui.kernels.cache_spec import PAGE_TOKENS, first_visible_page, pages_for
from chatui.kernels.cuda import window_attention
from chatui.kernels.cuda.attention import Scoring
from chatui.kernels.cuda.inputs import POSITION, StepInputs, page_table, read_field
from chatui.kernels.cuda.launch import Action, Launch, jit_for_any_count, power_of_two, tiles
from chatui.kernels.cuda.pools import PAGE, CacheShape, CudaCache, key_index
from chatui.kernels.ops import Chunk
from chatui.kernels.reference.attention import explicit_attention

# Not cuDNN attention, which builds a plan for every new length.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
TILE_VALUES = 4096


@jit_for_any_count
def unpage_kernel(
    out: tl.tensor, cache: tl.tuple, inputs: tl.tensor, first: tl.tensor, CACHE: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Copies whole tiles, from the first page that row `first` sees. A head past the keys' is one of the values."""
    entries, scales = cache
    head, offset = tl.program_id(1), tl.arange(0, TILE)[:, None]
    index, start = tl.arange(0, CACHE.padded_size)[None, :], tl.program_id(0) * TILE
    skipped = tl.maximum(read_field(inputs, first, POSITION) - CACHE.window + 1, 0) // PAGE if CACHE.window else 0
    at = key_index(page_table(inputs, first, CACHE.table) + skipped, start, head, CACHE.heads) + offset
    values = tl.load(entries + at * CACHE.size + index, index < CACHE.size, 0)
    if CACHE.int8:
        values = values.to(tl.float32) * tl.load(scales + at)
    target = (start + offset).to(tl.int64) * (2 * CACHE.heads) + head
    tl.store(out + target * CACHE.size + index, values, index < CACHE.size)


def attend(
    out: Tensor, queries: Tensor, cache: CudaCache, shape: CacheShape, scoring: Scoring, inputs: StepInputs, count: int
) -> list[Action]:
    """A short step has no long chunk, so its graph holds none of this."""
    return [partial(_attend_chunk, out, queries, cache, shape, scoring, inputs, *each) for each in inputs.long_chunks]


def _attend_chunk(
    out: Tensor,
    queries: Tensor,
    cache: CudaCache,
    shape: CacheShape,
    scoring: Scoring,
    inputs: StepInputs,
    first: int,
    chunk: Chunk,
) -> None:
    """For the chunk that starts at row `first`."""
    count, sees_ahead = chunk.tokens, chunk.sees_ahead(shape.window > 0)
    entries = _visible_entries(cache, shape, queries.dtype, inputs, first, chunk)
    keys, values = entries.permute(1, 2, 0, 3)
    by_head = queries[first : first + count].view(count, shape.heads, -1, shape.size).permute(1, 2, 0, 3)
    if shape.window:
        rows = slice(first, first + count)
        window_attention.attend(out[rows], queries[rows], entries, shape, scoring, sees_ahead)()
        return
    if scoring.softcap or scoring.sinks is not None:
        output = explicit_attention(by_head, keys, values, shape.window, sees_ahead, *scoring)
    else:
        output = _fused_attention(by_head, keys, values, sees_ahead, scoring.scale)
    out[first : first + count].view(count, shape.heads, -1, shape.size).copy_(output.permute(2, 0, 1, 3))


def _fused_attention(queries: Tensor, keys: Tensor, values: Tensor, sees_ahead: bool, scale: float) -> Tensor:
    from torch.nn.attention.bias import causal_lower_right

    group, count, length = queries.shape[1], queries.shape[2], keys.shape[1]
    # A KV head for each item of the batch, shared by its query heads: every fused backend takes that.
    keys, values = (entries[:, None].expand(-1, group, -1, -1) for entries in (keys, values))
    visible = None
    if not sees_ahead:
        # Not a real mask, which would rule out flash attention. Made at its real size, it would allocate one.
        visible = causal_lower_right(1, 1)
        visible.seq_len_q, visible.seq_len_kv = count, length
    with sdpa_kernel(BACKENDS):
        return functional.scaled_dot_product_attention(queries, keys, values, visible, scale=scale)


def _visible_entries(
    cache: CudaCache, shape: CacheShape, dtype: torch.dtype, inputs: StepInputs, first: int, chunk: Chunk
) -> Tensor:
    """`[positions, keys or values, heads, head size]`, as floats."""
    skipped = first_visible_page(chunk.position, shape.window) * PAGE_TOKENS
    start = max(0, chunk.position - shape.window + 1) if shape.window else 0
    length = chunk.position + chunk.tokens - skipped
    # Few different sizes, so that torch's allocator uses the same memory again as a prompt goes on.
    pages = max(pages_for(length), min(power_of_two(pages_for(length)), cache.blocks))
    entries = torch.empty((pages * PAGE_TOKENS, 2, shape.heads, shape.size), dtype=dtype, device=inputs.array.device)
    tile = min(PAGE_TOKENS, TILE_VALUES // shape.padded_size)
    grid = tiles(length, tile), 2 * shape.heads
    Launch(unpage_kernel, grid, entries, cache.pointers, inputs.array, first, shape, tile)()
    return entries[start - skipped : length]
