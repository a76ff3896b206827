"""The layers that carry a state from token to token. A program keeps its share of a chunk's in registers."""

from dataclasses import dataclass
from typing import Any

import triton.language as tl
from torch import Tensor

from chatui.kernels.cuda import SHORT_STEP
from chatui.kernels.cuda.inputs import CHUNK_ROW, CHUNK_SLOT, CHUNK_TOKENS, DRAFT_SLOT, StepInputs, read_field
from chatui.kernels.cuda.launch import Launch, jit, power_of_two, tiles
from chatui.kernels.cuda.pools import CudaPool
from chatui.kernels.cuda.rowwise import activate
from chatui.kernels.ops import Activation

CHANNELS = 32


@dataclass(frozen=True)
class StateShape:
    """In Mamba-2, B and C play the keys and queries, and x the values."""

    group: int  # The value heads that share a key head.
    key_size: int
    padded_key_size: int
    value_size: int
    value_tile: int


@jit
def _chunk(inputs: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its first row, its length and its state slot."""
    first, count = read_field(inputs, index, CHUNK_ROW), read_field(inputs, index, CHUNK_TOKENS)
    return first, count, read_field(inputs, index, CHUNK_SLOT).to(tl.int64)


@jit
def _softplus(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x)))


@jit
def _state_tile(state: tl.tensor, slot: tl.tensor, SHAPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's cells, their columns in the keys and in the values, and which of those exist."""
    head, row = tl.program_id(0), tl.arange(0, SHAPE.padded_key_size)[:, None]
    column = tl.program_id(1) * SHAPE.value_tile + tl.arange(0, SHAPE.value_tile)[None, :]
    state += slot * tl.num_programs(0) * (SHAPE.key_size * SHAPE.value_size)
    cells = state + (head * SHAPE.key_size + row) * SHAPE.value_size + column
    key_at, value_at = head // SHAPE.group * SHAPE.key_size + row, head * SHAPE.value_size + column
    return cells, key_at, value_at, row < SHAPE.key_size, column < SHAPE.value_size


@jit
def _save_before_draft(
    inputs: tl.tensor, row: tl.tensor, cells: tl.tensor, values: tl.tensor, inside: tl.tensor, slots: tl.tuple
) -> None:
    """`cells` lie in the chunk's own slot. `slots` is that one's number, and the size of each."""
    draft_slot = read_field(inputs, row, DRAFT_SLOT)
    if draft_slot >= 0:
        tl.store(cells + (draft_slot - slots[0]) * slots[1], values, inside)


@jit
def convolve_kernel(
    out: tl.tensor,
    x: tl.tensor,
    strides: tl.tuple,
    taps: tl.tensor,
    bias: tl.tensor,
    history: tl.tensor,
    inputs: tl.tensor,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    SLOTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The last inputs are a ring, in which input i of (history, then x) has slot i mod TAPS."""
    slot, channel = tl.arange(0, SLOTS)[:, None], tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
    first, count, state_slot = _chunk(inputs, tl.program_id(1))
    if count == 0:
        return
    history += state_slot * ((TAPS - 1) * WIDTH)
    inside = channel < WIDTH
    ring = tl.load(history + slot * WIDTH + channel, inside & (slot < TAPS - 1), 0)
    biases = tl.load(bias + channel, inside, 0)
    for token in range(count):
        tap = (slot + TAPS - token % TAPS) % TAPS
        is_kept, slots = inside & (slot < TAPS) & (tap < TAPS - 1), (state_slot, (TAPS - 1) * WIDTH)
        _save_before_draft(inputs, first + token, history + tap * WIDTH + channel, ring, is_kept, slots)
        value = tl.load(x + (first + token) * strides[1] + channel, inside, 0).to(tl.float32)
        ring = tl.where((tap == TAPS - 1) & (slot < TAPS), value, ring)
        total = tl.sum(ring * tl.load(taps + tap * WIDTH + channel, inside, 0), 0, keep_dims=True)
        tl.store(out + (first + token) * strides[0] + channel, activate(total + biases, ACTIVATION), inside)
    age = (slot + TAPS - count % TAPS) % TAPS
    tl.debug_barrier()  # Other threads read the rows that this one writes.
    tl.store(history + age * WIDTH + channel, ring, inside & (slot < TAPS) & (age < TAPS - 1))


@jit
def delta_rule_kernel(
    buffers: tl.tuple,
    strides: tl.tuple,
    rate: tl.tensor,
    decay_bias: tl.tensor,
    state: tl.tensor,
    inputs: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    out, queries, keys, values, decay, beta_logits = buffers
    head = tl.program_id(0)
    first, count, state_slot = _chunk(inputs, tl.program_id(2))
    if count == 0:
        return
    cells, key_at, value_at, is_row, is_column = _state_tile(state, state_slot, SHAPE)
    recurrent_state = tl.load(cells, is_row & is_column, 0)
    head_rate, head_bias = tl.load(rate + head), tl.load(decay_bias + head)
    slots = state_slot, tl.num_programs(0) * (SHAPE.key_size * SHAPE.value_size)
    for token in range(first, first + count):
        _save_before_draft(inputs, token, cells, recurrent_state, is_row & is_column, slots)
        query = tl.load(queries + token * strides[1] + key_at, is_row, 0).to(tl.float32)
        key = tl.load(keys + token * strides[2] + key_at, is_row, 0).to(tl.float32)
        value = tl.load(values + token * strides[3] + value_at, is_column, 0).to(tl.float32)
        step = tl.load(decay + token * strides[4] + head).to(tl.float32) + head_bias
        beta = tl.sigmoid(tl.load(beta_logits + token * strides[5] + head).to(tl.float32))
        query *= tl.rsqrt(tl.sum(query * query, 0, keep_dims=True) + 1e-6) * SHAPE.key_size**-0.5
        key *= tl.rsqrt(tl.sum(key * key, 0, keep_dims=True) + 1e-6)
        recurrent_state *= tl.exp(head_rate * _softplus(step))
        recurrent_state += key * ((value - tl.sum(recurrent_state * key, 0, keep_dims=True)) * beta)
        tl.store(out + token * strides[0] + value_at, tl.sum(recurrent_state * query, 0, keep_dims=True), is_column)
    tl.store(cells, recurrent_state, is_row & is_column)


@jit
def selective_scan_kernel(
    buffers: tl.tuple,
    strides: tl.tuple,
    rates: tl.tensor,
    biases: tl.tensor,
    skips: tl.tensor,
    state: tl.tensor,
    inputs: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    out, xs, bs, cs, time_step = buffers
    head = tl.program_id(0)
    first, count, state_slot = _chunk(inputs, tl.program_id(2))
    if count == 0:
        return
    cells, group_at, x_at, is_row, is_column = _state_tile(state, state_slot, SHAPE)
    recurrent_state = tl.load(cells, is_row & is_column, 0)
    rate, bias, skip = tl.load(rates + head), tl.load(biases + head), tl.load(skips + head)
    slots = state_slot, tl.num_programs(0) * (SHAPE.key_size * SHAPE.value_size)
    for token in range(first, first + count):
        _save_before_draft(inputs, token, cells, recurrent_state, is_row & is_column, slots)
        x = tl.load(xs + token * strides[1] + x_at, is_column, 0).to(tl.float32)
        b = tl.load(bs + token * strides[2] + group_at, is_row, 0).to(tl.float32)
        c = tl.load(cs + token * strides[3] + group_at, is_row, 0).to(tl.float32)
        step = _softplus(tl.load(time_step + token * strides[4] + head).to(tl.float32) + bias)
        recurrent_state = recurrent_state * tl.exp(rate * step) + b * (step * x)
        tl.store(out + token * strides[0] + x_at, tl.sum(recurrent_state * c, 0, keep_dims=True) + skip * x, is_column)
    tl.store(cells, recurrent_state, is_row & is_column)


def convolve(
    out: Tensor,
    x: Tensor,
    taps: Tensor,
    bias: Tensor,
    history: CudaPool,
    activation: Activation,
    inputs: StepInputs,
    count: int,
) -> Launch:
    length, width = taps.shape
    arguments = out, x, (out.stride(0), x.stride(0)), taps, bias, history.tensors[0], inputs.array
    constants = activation, width, length, power_of_two(length), CHANNELS
    grid = tiles(width, CHANNELS), _chunks(inputs, count)
    # One warp and no prefetch, so that `out` may be `x`.
    return Launch(convolve_kernel, grid, *arguments, *constants, num_warps=1, num_stages=1)


def delta_rule(
    buffers: tuple[Tensor, ...],
    rate: Tensor,
    decay_bias: Tensor,
    state: CudaPool,
    key_heads: int,
    inputs: StepInputs,
    count: int,
) -> Launch:
    """`buffers` are the output, the queries, keys and values, the decay and beta's logits."""
    return _over_states(delta_rule_kernel, buffers, (rate, decay_bias), state, key_heads, inputs, count)


def selective_scan(
    buffers: tuple[Tensor, ...],
    constants: tuple[Tensor, ...],
    state: CudaPool,
    groups: int,
    inputs: StepInputs,
    count: int,
) -> Launch:
    """`buffers` are the output, x, B, C and the time step."""
    return _over_states(selective_scan_kernel, buffers, constants, state, groups, inputs, count)


def _over_states(
    kernel: Any,
    buffers: tuple[Tensor, ...],
    constants: tuple[Tensor, ...],
    state: CudaPool,
    key_heads: int,
    inputs: StepInputs,
    count: int,
) -> Launch:
    (slots,), heads = state.tensors, len(constants[0])
    key_size, value_size = slots.shape[1] // heads, slots.shape[2]
    # A warp has a narrow tile to itself: its sums need no barrier, and there are programs enough to fill the GPU.
    tile = power_of_two(value_size, most=max(8, 1024 // power_of_two(key_size)))
    shape = StateShape(heads // key_heads, key_size, power_of_two(key_size), value_size, tile)
    strides = tuple(buffer.stride(0) for buffer in buffers)
    grid = heads, tiles(value_size, shape.value_tile), _chunks(inputs, count)
    return Launch(kernel, grid, buffers, strides, *constants, slots, inputs.array, shape, num_warps=1)


def _chunks(inputs: StepInputs, count: int) -> int:
    """A graph must serve even if each row is a chunk. The programs for which there is none do nothing."""
    return count if count <= SHORT_STEP else inputs.chunks
