"""Choosing experts, and joining their results. The choices stay on the GPU."""

import triton.language as tl
from torch import Tensor

from chatui.kernels.cuda.launch import Launch, jit, jit_for_any_count, power_of_two, tiles


@jit
def route_kernel(
    choice: tl.tensor,
    logits: tl.tensor,
    sigmoid_bias: tl.tensor,
    strides: tl.tuple,
    CHOSEN: tl.constexpr,
    EXPERTS: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, expert = tl.program_id(0), tl.arange(0, TILE)
    scores = tl.load(logits + token * strides[1] + expert, expert < EXPERTS, float("-inf")).to(tl.float32)
    if SIGMOID:
        weights = tl.sigmoid(scores)
        scores = weights + tl.load(sigmoid_bias + expert, expert < EXPERTS, 0)
    else:
        weights = tl.exp(scores - tl.max(scores, 0))
    # A NaN spoils the weights, as it should, but the numbers must still be those of different experts that exist.
    scores = tl.where(expert < EXPERTS, tl.where(scores > -1e38, scores, -1e38), float("-inf"))
    rank = tl.full((TILE,), CHOSEN, tl.int32)
    for place in range(CHOSEN):
        is_best = expert == tl.min(tl.where(scores == tl.max(scores, 0), expert, TILE), 0)
        rank, scores = tl.where(is_best, place, rank), tl.where(is_best, float("-inf"), scores)
    is_chosen = rank < CHOSEN
    if NORMALIZE:
        weights /= tl.sum(tl.where(is_chosen, weights, 0.0), 0) + 1e-20
    elif not SIGMOID:
        weights /= tl.sum(weights, 0)
    tl.store(choice + token * strides[0] + rank, expert.to(tl.float32), is_chosen)
    tl.store(choice + token * strides[0] + CHOSEN + rank, weights, is_chosen)


@jit_for_any_count
def enqueue_kernel(
    queues: tl.tensor, choice: tl.tensor, strides: tl.tuple, count: tl.tensor, CHOSEN: tl.constexpr, TILE: tl.constexpr
) -> None:
    expert = tl.program_id(0)
    queue, length = queues + expert * strides[0], 0
    for start in range(0, count * CHOSEN, TILE):
        slot = start + tl.arange(0, TILE)
        numbers = tl.load(choice + slot // CHOSEN * strides[1] + slot % CHOSEN, slot < count * CHOSEN, -1)
        is_mine = (numbers.to(tl.int32) == expert).to(tl.int32)
        tl.store(queue + length + tl.cumsum(is_mine, 0), slot, is_mine == 1)
        length += tl.sum(is_mine, 0)
    tl.store(queue, length)


@jit
def bias_kernel(
    out: tl.tensor, bias: tl.tensor, choice: tl.tensor, strides: tl.tuple, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> None:
    token, rank, column = tl.program_id(0), tl.program_id(1), tl.program_id(2) * TILE + tl.arange(0, TILE)
    expert = tl.load(choice + token * strides[1] + rank).to(tl.int32)
    cells, inside = out + token * strides[0] + rank * WIDTH + column, column < WIDTH
    tl.store(
        cells, tl.load(cells, inside, 0).to(tl.float32) + tl.load(bias + expert * WIDTH + column, inside, 0), inside
    )


@jit
def combine_kernel(
    out: tl.tensor,
    x: tl.tensor,
    choice: tl.tensor,
    strides: tl.tuple,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, column = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE,), tl.float32)
    for rank in tl.static_range(CHOSEN):
        weight = tl.load(choice + token * strides[2] + CHOSEN + rank)
        total += tl.load(x + token * strides[1] + rank * WIDTH + column, column < WIDTH, 0).to(tl.float32) * weight
    tl.store(out + token * strides[0] + column, total, column < WIDTH)


def route(choice: Tensor, logits: Tensor, normalize: bool, sigmoid_bias: Tensor | None, count: int) -> Launch:
    experts, strides = logits.shape[1], (choice.stride(0), logits.stride(0))
    bias = choice if sigmoid_bias is None else sigmoid_bias  # The kernel takes a pointer for what is absent too.
    constants = choice.shape[1] // 2, experts, sigmoid_bias is not None, normalize, power_of_two(experts, least=32)
    return Launch(route_kernel, (count,), choice, logits, bias, strides, *constants, num_warps=1)


def add_bias(out: Tensor, bias: Tensor, choice: Tensor, count: int) -> Launch:
    width, strides = bias.shape[1], (out.stride(0), choice.stride(0))
    return Launch(bias_kernel, (count, choice.shape[1] // 2, tiles(width, 512)), out, bias, choice, strides, width, 512)


def enqueue(queues: Tensor, choice: Tensor, count: int) -> Launch:
    """For each expert: how many tokens chose it, then `token * k + rank` for each of them."""
    strides = queues.stride(0), choice.stride(0)
    return Launch(enqueue_kernel, (len(queues),), queues, choice, strides, count, choice.shape[1] // 2, 1024)


def combine(out: Tensor, x: Tensor, choice: Tensor, count: int) -> Launch:
    width, strides = out.shape[1], (out.stride(0), x.stride(0), choice.stride(0))
    return Launch(combine_kernel, (count, tiles(width, 512)), out, x, choice, strides, choice.shape[1] // 2, width, 512)
