"""The layers that carry a state from token to token. A program keeps its share of a chunk's in registers."""

from dataclasses import dataclass

import triton.language as tl
from torch import Tensor

from chatui.kernels.cuda import SHORT_STEP
from chatui.kernels.cuda.inputs import CHUNK_ROW, CHUNK_SLOT, CHUNK_TOKENS, StepInputs, read_field
from chatui.kernels.cuda.launch import Launch, jit, power_of_two, tiles
from chatui.kernels.cuda.pools import CudaPool
from chatui.kernels.cuda.rowwise import activate
from chatui.kernels.ops import Activation

CHANNELS = 32


@dataclass(frozen=True)
class DeltaShape:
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
def convolve_kernel(
    out: tl.tensor,
    x: tl.tensor,
    strides: tl.tuple,
    taps: tl.tensor,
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
    for token in range(count):
        tap = (slot + TAPS - token % TAPS) % TAPS
        value = tl.load(x + (first + token) * strides[1] + channel, inside, 0).to(tl.float32)
        ring = tl.where((tap == TAPS - 1) & (slot < TAPS), value, ring)
        total = tl.sum(ring * tl.load(taps + tap * WIDTH + channel, inside, 0), 0, keep_dims=True)
        tl.store(out + (first + token) * strides[0] + channel, activate(total, ACTIVATION), inside)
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
    head, row = tl.program_id(0), tl.arange(0, SHAPE.padded_key_size)[:, None]
    column = tl.program_id(1) * SHAPE.value_tile + tl.arange(0, SHAPE.value_tile)[None, :]
    first, count, state_slot = _chunk(inputs, tl.program_id(2))
    if count == 0:
        return
    is_row, is_column = row < SHAPE.key_size, column < SHAPE.value_size
    key_at, value_at = head // SHAPE.group * SHAPE.key_size + row, head * SHAPE.value_size + column
    state += state_slot * tl.num_programs(0) * (SHAPE.key_size * SHAPE.value_size)
    cells = state + (head * SHAPE.key_size + row) * SHAPE.value_size + column
    recurrent_state = tl.load(cells, is_row & is_column, 0)
    head_rate, head_bias = tl.load(rate + head), tl.load(decay_bias + head)
    for token in range(first, first + count):
        query = tl.load(queries + token * strides[1] + key_at, is_row, 0).to(tl.float32)
        key = tl.load(keys + token * strides[2] + key_at, is_row, 0).to(tl.float32)
        value = tl.load(values + token * strides[3] + value_at, is_column, 0).to(tl.float32)
        step = tl.load(decay + token * strides[4] + head).to(tl.float32) + head_bias
        beta = tl.sigmoid(tl.load(beta_logits + token * strides[5] + head).to(tl.float32))
        query *= tl.rsqrt(tl.sum(query * query, 0, keep_dims=True) + 1e-6) * SHAPE.key_size**-0.5
        key *= tl.rsqrt(tl.sum(key * key, 0, keep_dims=True) + 1e-6)
        softplus = tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))
        recurrent_state *= tl.exp(head_rate * softplus)
        recurrent_state += key * ((value - tl.sum(recurrent_state * key, 0, keep_dims=True)) * beta)
        tl.store(out + token * strides[0] + value_at, tl.sum(recurrent_state * query, 0, keep_dims=True), is_column)
    tl.store(cells, recurrent_state, is_row & is_column)


def convolve(
    out: Tensor, x: Tensor, taps: Tensor, history: CudaPool, activation: Activation, inputs: StepInputs, count: int
) -> Launch:
    length, width = taps.shape
    arguments = out, x, (out.stride(0), x.stride(0)), taps, history.tensors[0], inputs.array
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
    (slots,), heads = state.tensors, len(rate)
    key_size, value_size = slots.shape[1] // heads, slots.shape[2]
    # A warp has a narrow tile to itself: its sums need no barrier, and there are programs enough to fill the GPU.
    tile = power_of_two(value_size, most=max(8, 1024 // power_of_two(key_size)))
    shape = DeltaShape(heads // key_heads, key_size, power_of_two(key_size), value_size, tile)
    strides = tuple(buffer.stride(0) for buffer in buffers)
    grid = heads, tiles(value_size, shape.value_tile), _chunks(inputs, count)
    return Launch(delta_rule_kernel, grid, buffers, strides, rate, decay_bias, slots, inputs.array, shape, num_warps=1)


def _chunks(inputs: StepInputs, count: int) -> int:
    """A graph must serve even if each row is a chunk. The programs for which there is none do nothing."""
    return count if count <= SHORT_STEP else inputs.chunks
