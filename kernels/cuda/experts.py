"""Choosing experts, and joining their results. The choices stay on the GPU."""

import triton.language as tl
from torch import Tensor

from chatui.kernels.cuda.launch import Launch, jit, jit_for_any_count, power_of_two, tiles


@jit
def route_kernel(
    choice: tl.tensor,
    logits: tl.tensor,
    strides: tl.tuple,
    CHOSEN: tl.constexpr,
    EXPERTS: tl.constexpr,
    NORMALIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, expert = tl.program_id(0), tl.arange(0, TILE)
    scores = tl.load(logits + token * strides[1] + expert, expert < EXPERTS, float("-inf")).to(tl.float32)
    weights = tl.exp(scores - tl.max(scores, 0))
    # A NaN spoils the weights, as it should, but the numbers must still be those of different experts that exist.
    scores = tl.where(expert < EXPERTS, tl.where(scores > -1e38, scores, -1e38), float("-inf"))
    rank = tl.full((TILE,), CHOSEN, tl.int32)
    for place in range(CHOSEN):
        is_best = expert == tl.min(tl.where(scores == tl.max(scores, 0), expert, TILE), 0)
        rank, scores = tl.where(is_best, place, rank), tl.where(is_best, float("-inf"), scores)
    is_chosen = rank < CHOSEN
    weights /= tl.sum(tl.where(is_chosen, weights, 0.0) if NORMALIZE else weights, 0)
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


def route(choice: Tensor, logits: Tensor, normalize: bool, count: int) -> Launch:
    experts = logits.shape[1]
    constants = choice.shape[1] // 2, experts, normalize, power_of_two(experts, least=32)
    return Launch(route_kernel, (count,), choice, logits, (choice.stride(0), logits.stride(0)), *constants, num_warps=1)


def enqueue(queues: Tensor, choice: Tensor, count: int) -> Launch:
    """For each expert: how many tokens chose it, then `token * k + rank` for each of them."""
    strides = queues.stride(0), choice.stride(0)
    return Launch(enqueue_kernel, (len(queues),), queues, choice, strides, count, choice.shape[1] // 2, 1024)


def combine(out: Tensor, x: Tensor, choice: Tensor, count: int) -> Launch:
    width, strides = out.shape[1], (out.stride(0), x.stride(0), choice.stride(0))
    return Launch(combine_kernel, (count, tiles(width, 512)), out, x, choice, strides, choice.shape[1] // 2, width, 512)
