"""Attention for the rows of short chunks, of any sequences: split over each one's pages, and then merged."""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from chatui.kernels.cuda import SHORT_STEP
from chatui.kernels.cuda.inputs import (
    LATEST_IN_FULL,
    LATEST_IN_SLIDING,
    POSITION,
    SHORT_ROW,
    StepInputs,
    page_table,
    read_field,
)
from chatui.kernels.cuda.launch import Launch, jit_for_any_count, power_of_two, tiles
from chatui.kernels.cuda.pools import PAGE, CacheShape, CudaCache, key_index
from chatui.kernels.cuda.rowwise import softcapped

MAX_SPLITS = 64


class Scoring(NamedTuple):
    scale: float
    softcap: float
    sinks: Tensor | None


@dataclass(frozen=True)
class AttentionShape:
    group: int  # The query heads that share a KV head, and so one pass over its entries.
    padded_group: int  # A power of two that the tensor cores take.
    positions: int  # Taken at once. They divide a page.
    splits: int


@jit_for_any_count
def attend_kernel(
    partials: tl.tensor,
    queries: tl.tensor,
    query_stride: tl.tensor,
    cache: tl.tuple,
    inputs: tl.tensor,
    first: tl.tensor,
    scale: tl.tensor,
    SOFTCAP: tl.constexpr,
    CACHE: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """The grid does not depend on any length: each program works out its share from its row's position."""
    entries, scales = cache
    split, kv_head, token = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    row = read_field(inputs, first + token, SHORT_ROW)
    table = page_table(inputs, row, CACHE.table)
    end = read_field(inputs, row, LATEST_IN_SLIDING if CACHE.window else LATEST_IN_FULL) + 1
    oldest = tl.maximum(read_field(inputs, row, POSITION) + 1 - CACHE.window, 0) if CACHE.window else 0
    begin = oldest // SHAPE.positions * SHAPE.positions  # So that no tile straddles two pages.
    share = tl.cdiv(end - begin, SHAPE.splits * SHAPE.positions) * SHAPE.positions
    begin += split * share
    end = tl.minimum(end, begin + share)
    member, index = tl.arange(0, SHAPE.padded_group), tl.arange(0, CACHE.padded_size)[None, :]
    head, is_head = kv_head * SHAPE.group + member, member < SHAPE.group
    inside = is_head[:, None] & (index < CACHE.size)
    query = tl.load(queries + row * query_stride + head[:, None] * CACHE.size + index, inside, 0)
    row_max = tl.full(member.shape, float("-inf"), tl.float32)
    exp_sum = tl.zeros(member.shape, tl.float32)
    output = tl.zeros(query.shape, tl.float32)
    offset = tl.arange(0, SHAPE.positions)
    for start in range(begin, end, SHAPE.positions):
        key_at = key_index(table, start, kv_head, CACHE.heads)
        value_at = key_at + CACHE.heads * PAGE
        visible = (start + offset >= oldest) & (start + offset < end)
        cells, present = offset[:, None] * CACHE.size + index, visible[:, None] & (index < CACHE.size)
        keys = tl.load(entries + key_at * CACHE.size + cells, present, 0)
        values = tl.load(entries + value_at * CACHE.size + cells, present, 0)
        if CACHE.int8:
            keys, values = keys.to(tl.float32).to(query.dtype), values.to(tl.float32).to(query.dtype)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        if CACHE.int8:
            scores *= tl.load(scales + key_at + offset, visible, 0)[None, :]
        if SOFTCAP > 0:
            scores = softcapped(scores, SOFTCAP)
        scores = tl.where(visible[None, :], scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
        exp_sum, row_max = exp_sum * rescale + tl.sum(weights, 1), new_max
        if CACHE.int8:  # The 127 keeps a weight times a scale out of float16's subnormals.
            weights *= 127 * tl.load(scales + value_at + offset, visible, 0)[None, :]
        output = tl.dot(weights.to(query.dtype), values, output * rescale[:, None], input_precision="ieee")
    if CACHE.int8:
        output *= 1 / 127
    record = partials + ((token * CACHE.heads * SHAPE.group + head) * SHAPE.splits + split) * (CACHE.padded_size + 4)
    tl.store(record[:, None] + index, output, is_head[:, None])
    tl.store(record + CACHE.padded_size, row_max, is_head)
    tl.store(record + CACHE.padded_size + 1, exp_sum, is_head)


@jit_for_any_count
def merge_kernel(
    out: tl.tensor,
    out_stride: tl.tensor,
    partials: tl.tensor,
    inputs: tl.tensor,
    first: tl.tensor,
    sinks: tl.tensor,
    HAS_SINKS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    head, token = tl.program_id(0), tl.program_id(1)
    row = read_field(inputs, first + token, SHORT_ROW)
    split, index = tl.arange(0, SPLITS), tl.program_id(2) * TILE + tl.arange(0, TILE)
    record = partials + ((token * tl.num_programs(0) + head) * SPLITS + split) * (PADDED_SIZE + 4)
    parts, exp_sums = tl.load(record[:, None] + index[None, :]), tl.load(record + PADDED_SIZE + 1)
    split_maxes = tl.load(record + PADDED_SIZE)
    row_max = tl.max(split_maxes, 0)
    weights = tl.exp(split_maxes - row_max)
    exp_sum = tl.sum(exp_sums * weights, 0)
    if HAS_SINKS:
        exp_sum += tl.exp(tl.load(sinks + head) - row_max)
    output = tl.sum(parts * weights[:, None], 0) / exp_sum
    tl.store(out + row * out_stride + head * SIZE + index, output, index < SIZE)


def split_shape(queries: Tensor, cache: CacheShape, sm_count: int) -> AttentionShape:
    group = queries.shape[1] // (cache.heads * cache.size)
    positions = power_of_two(16384 // (cache.padded_size * queries.element_size()), least=16, most=64)
    splits = tiles(sm_count, cache.heads)
    if cache.window:  # One more, as a window seldom starts where a tile does.
        splits = min(splits, tiles(cache.window, positions) + 1)
    return AttentionShape(group, power_of_two(group, least=16), positions, power_of_two(splits, most=MAX_SPLITS))


def partial_values(cache: CacheShape, shape: AttentionShape) -> int:
    """Each split of a head leaves its sum of values, its highest score and its sum of weights, padded to 16 bytes."""
    return SHORT_STEP * cache.heads * shape.group * shape.splits * (cache.padded_size + 4)


def attend(
    out: Tensor,
    queries: Tensor,
    cache: CudaCache,
    shapes: tuple[CacheShape, AttentionShape],
    scoring: Scoring,
    partials: Tensor,
    inputs: StepInputs,
    count: int,
) -> list[Launch]:
    """As many rows at a time as `partials` holds."""
    (kept, shape), launches = shapes, []
    rows = count if count <= SHORT_STEP else inputs.short_rows
    stages = 2 if kept.padded_size * queries.element_size() <= 1024 else 1
    tile = min(kept.padded_size, max(32, 1024 // shape.splits))
    scaling = float(scoring.scale), float(scoring.softcap)
    sinking = (partials, False) if scoring.sinks is None else (scoring.sinks, True)
    sizes = kept.size, kept.padded_size, shape.splits, tile
    for first in range(0, rows, SHORT_STEP):
        taken = min(SHORT_STEP, rows - first)
        attending = partials, queries, queries.stride(0), cache.pointers, inputs.array, first, *scaling, *shapes
        merging = out, out.stride(0), partials, inputs.array, first, *sinking, *sizes
        launches += [
            Launch(attend_kernel, (shape.splits, kept.heads, taken), *attending, num_stages=stages),
            Launch(merge_kernel, (kept.heads * shape.group, taken, tiles(kept.size, tile)), *merging),
        ]
    return launches
