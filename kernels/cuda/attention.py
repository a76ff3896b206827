"""Attention: for a short step, split over the cache and then merged; for prefill, torch's SDPA."""

from dataclasses import dataclass

import torch
import triton.language as tl
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from chatui.kernels.cuda import SHORT_STEP
from chatui.kernels.cuda.launch import Launch, jit, power_of_two, tiles

MAX_SPLITS = 64
# Not cuDNN attention, which builds a plan for every new length.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class AttentionShape:
    """The padded sizes are powers of two that the tensor cores take."""

    group: int  # The query heads that share a KV head, and so one pass over its entries.
    padded_group: int
    size: int
    padded_size: int
    positions: int  # Taken at once.
    splits: int
    window: int


@jit
def attend_kernel(
    partials: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    strides: tl.tuple,
    position: tl.tensor,
    scale: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """The grid never changes: each program works out its share of the cache from the position."""
    split, kv_head, token = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    end = tl.load(position) + token + 1
    begin = tl.maximum(end - SHAPE.window, 0) if SHAPE.window else 0
    share = tl.cdiv(end - begin, SHAPE.splits * SHAPE.positions) * SHAPE.positions
    begin += split * share
    end = tl.minimum(end, begin + share)
    member, index = tl.arange(0, SHAPE.padded_group), tl.arange(0, SHAPE.padded_size)[None, :]
    head, is_head = kv_head * SHAPE.group + member, member < SHAPE.group
    inside = is_head[:, None] & (index < SHAPE.size)
    query = tl.load(queries + token * strides[0] + head[:, None] * SHAPE.size + index, inside, 0)
    cache += kv_head.to(tl.int64) * strides[2]
    row_max = tl.full(member.shape, float("-inf"), tl.float32)
    exp_sum = tl.zeros(member.shape, tl.float32)
    output = tl.zeros(query.shape, tl.float32)
    for start in range(begin, end, SHAPE.positions):
        at = start + tl.arange(0, SHAPE.positions)
        entries, visible = cache + at[:, None] * SHAPE.size + index, (at < end)[:, None] & (index < SHAPE.size)
        keys, values = tl.load(entries, visible, 0), tl.load(entries + strides[1], visible, 0)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where((at < end)[None, :], scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
        output = tl.dot(weights.to(values.dtype), values, output * rescale[:, None], input_precision="ieee")
        exp_sum, row_max = exp_sum * rescale + tl.sum(weights, 1), new_max
    record = partials + ((token * tl.num_programs(1) * SHAPE.group + head) * SHAPE.splits + split) * (
        SHAPE.padded_size + 4
    )
    tl.store(record[:, None] + index, output, is_head[:, None])
    tl.store(record + SHAPE.padded_size, row_max, is_head)
    tl.store(record + SHAPE.padded_size + 1, exp_sum, is_head)


@jit
def merge_kernel(
    out: tl.tensor, out_stride: tl.tensor, partials: tl.tensor, SHAPE: tl.constexpr, TILE: tl.constexpr
) -> None:
    head, token = tl.program_id(0), tl.program_id(1)
    split, index = tl.arange(0, SHAPE.splits), tl.program_id(2) * TILE + tl.arange(0, TILE)
    record = partials + ((token * tl.num_programs(0) + head) * SHAPE.splits + split) * (SHAPE.padded_size + 4)
    parts, exp_sums = tl.load(record[:, None] + index[None, :]), tl.load(record + SHAPE.padded_size + 1)
    split_maxes = tl.load(record + SHAPE.padded_size)
    weights = tl.exp(split_maxes - tl.max(split_maxes, 0))
    output = tl.sum(parts * weights[:, None], 0) / tl.sum(exp_sums * weights, 0)
    tl.store(out + token * out_stride + head * SHAPE.size + index, output, index < SHAPE.size)


def split_shape(queries: Tensor, cache: Tensor, window: int, sm_count: int) -> AttentionShape:
    _, kv_heads, context, size = cache.shape
    group, padded_size = queries.shape[1] // (kv_heads * size), power_of_two(size, least=16)
    positions = power_of_two(16384 // (padded_size * cache.element_size()), least=16, most=64)
    splits = power_of_two(min(tiles(sm_count, kv_heads), tiles(window or context, positions)), most=MAX_SPLITS)
    return AttentionShape(group, power_of_two(group, least=16), size, padded_size, positions, splits, window)


def partial_values(queries: Tensor, shape: AttentionShape) -> int:
    """Each split of a head leaves its sum of values, its highest score and its sum of weights, padded to 16 bytes."""
    return SHORT_STEP * (queries.shape[1] // shape.size) * shape.splits * (shape.padded_size + 4)


def attend(
    out: Tensor,
    queries: Tensor,
    cache: Tensor,
    scale: float,
    shape: AttentionShape,
    partials: Tensor,
    position: Tensor,
    count: int,
) -> list[Launch]:
    kv_heads, strides = cache.shape[1], (queries.stride(0), cache.stride(0), cache.stride(1))
    arguments = partials, queries, cache, strides, position, float(scale), shape
    stages = 2 if shape.padded_size * cache.element_size() <= 1024 else 1
    tile = min(shape.padded_size, max(32, 1024 // shape.splits))
    merge_grid = kv_heads * shape.group, count, tiles(shape.size, tile)
    return [
        Launch(attend_kernel, (shape.splits, kv_heads, count), *arguments, num_stages=stages),
        Launch(merge_kernel, merge_grid, out, out.stride(0), partials, shape, tile),
    ]


def attend_prefill(out: Tensor, queries: Tensor, cache: Tensor, scale: float, window: int, end: int) -> None:
    """`out` and `queries` are the step's rows, the last of which is at position `end - 1`."""
    from torch.nn.attention.bias import causal_lower_right

    count, (_, kv_heads, _, size) = len(queries), cache.shape
    start = max(0, end - count - window + 1) if window else 0
    # A KV head for each item of the batch, shared by its query heads: every fused backend takes that.
    by_head = queries.view(count, kv_heads, -1, size).permute(1, 2, 0, 3)
    keys, values = cache[:, :, None, start:end].expand(-1, -1, by_head.shape[1], -1, -1)
    visible: Tensor
    if window and end > window:
        positions = torch.arange(start, end, device=cache.device)
        distance = positions[-count:, None] - positions
        visible = (distance >= 0) & (distance < window)
    else:
        visible = causal_lower_right(count, end)  # Not a real mask, which would rule out flash attention.
    with sdpa_kernel(BACKENDS):
        output = functional.scaled_dot_product_attention(by_head, keys, values, visible, scale=scale)
    out.view(count, kv_heads, -1, size).copy_(output.permute(2, 0, 1, 3))
