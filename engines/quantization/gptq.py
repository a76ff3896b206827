"""GPTQ: quantizes a matrix to 4 bits, calibrated on the inputs that it really sees.

Each group's scale and offset minimise the error weighted by its columns' importance. The columns are then rounded one
by one, and each one's error is passed on to those not yet rounded, as far as their inputs are correlated. The
Hessian is taken to be block-diagonal, which keeps the cost linear in the size of the matrix.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from chatui.kernels.layouts import Affine, round_up

BITS = 4
GROUP = 64
LOWEST, HIGHEST = -8, 7
BLOCK_COLUMNS = 1024
DAMPING = 0.25  # High, because a short calibration text overstates how correlated the columns are.
SHRINKS = (1.0, 0.85)  # The starting ranges, as parts of a group's full range.
REFITS = 2
WEIGHTS_AT_ONCE = 1 << 17  # Few enough to stay in the CPU's cache.


@dataclass(frozen=True)
class HessianBlock:
    """Neighbouring columns whose rounding errors feed into each other. `order` puts the most important first."""

    columns: slice
    importance: Tensor  # The Hessian's diagonal
    order: Tensor
    feedback: Tensor  # [i, j]: how much of the i-th rounded column's error the j-th takes on


@contextmanager
def _one_thread() -> Iterator[None]:
    """The fit is many small operations. torch's threads synchronize after each, which is slow on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@_one_thread()
def hessian_blocks(inputs: Tensor) -> list[HessianBlock]:
    """The diagonal blocks of the Hessian of `inputs[tokens, columns]`, factored for `fit_int4`."""
    width = round_up(inputs.shape[1], GROUP)
    inputs = functional.pad(inputs.float().nan_to_num(0, 0, 0), (0, width - inputs.shape[1]))
    step = round_up(math.ceil(width / math.ceil(width / BLOCK_COLUMNS)), GROUP)
    return [_hessian_block(inputs, slice(start, start + step)) for start in range(0, width, step)]


def _hessian_block(inputs: Tensor, columns: slice) -> HessianBlock:
    hessian = inputs[:, columns].T @ inputs[:, columns]
    # The added floor keeps some importance for columns that the calibration text did not use.
    hessian.diagonal().mul_(1 + DAMPING).add_(0.05 * hessian.diagonal().median() + 1e-12)
    importance = hessian.diagonal().clone()
    order = importance.argsort(descending=True, stable=True)
    # With hessian = U·Uᵀ and U upper triangular, the best next target is the weight plus the earlier errors times U.
    backwards = order.flip(0)
    upper = torch.linalg.cholesky(hessian[backwards][:, backwards]).flip(0, 1)
    return HessianBlock(columns, importance, order, upper / upper.diagonal())


@_one_thread()
def fit_int4(weights: Tensor, hessians: list[HessianBlock]) -> Affine:
    rows, columns = weights.shape
    width = round_up(columns, GROUP)
    codes = torch.empty((rows, width), dtype=torch.uint8)
    grids = []
    for hessian in hessians:
        block = weights[:, hessian.columns].float()
        block = functional.pad(block, (0, len(hessian.order) - block.shape[1])).T.contiguous()  # [columns, rows]
        groups = zip(block.split(GROUP), hessian.importance.split(GROUP), strict=True)
        grid = torch.stack([_fit_group(group, importance) for group, importance in groups], dim=1)
        codes[:, hessian.columns] = (_round_with_feedback(block, grid[0], grid[1], hessian) - LOWEST).byte().T
        grids.append(grid)
    scales, offsets = torch.cat(grids, dim=1).transpose(1, 2).cpu().numpy()
    return Affine.pack(codes[:, :columns].numpy(), scales, offsets, bits=BITS, group=GROUP)


def _fit_group(group: Tensor, importance: Tensor) -> Tensor:
    """`[scale or offset, rows]` for `group[GROUP, rows]`, as float16 will store them."""
    pieces = group.split(WEIGHTS_AT_ONCE // GROUP, dim=1) if group.is_cpu else [group]
    grid = torch.cat([_best_grid(piece, importance / importance.sum()) for piece in pieces], dim=1)
    grid[0].clamp_(min=2**-24)
    return grid.half().float()


def _best_grid(group: Tensor, share: Tensor) -> Tensor:
    """From a few starting ranges, alternates between rounding and weighted least squares."""
    mean = share @ group
    centred = group - mean
    low, high = centred.amin(0), centred.amax(0)
    best, best_gain = torch.zeros_like(group[:2]), torch.full_like(mean, -1)
    for shrink in SHRINKS:
        scale = ((high - low) * (shrink / (HIGHEST - LOWEST))).clamp(min=1e-12)
        offset = low * shrink - LOWEST * scale
        for _ in range(REFITS):
            levels = torch.addcdiv(-offset / scale, centred, scale).round_().clamp_(LOWEST, HIGHEST)
            level_mean, covariance = share @ levels, share @ (levels * centred)
            variance = share @ levels.square_() - level_mean.square()
            scale = torch.where(variance > 1e-4, covariance / variance, scale).clamp(min=1e-12)
            offset = -scale * level_mean
        gain = scale * covariance  # The part of the weights' variance that the fit explains.
        best = torch.where(gain <= best_gain, best, torch.stack([scale, offset + mean]))
        best_gain = torch.maximum(gain, best_gain)
    return best


def _round_with_feedback(block: Tensor, scales: Tensor, offsets: Tensor, hessian: HessianBlock) -> Tensor:
    """The levels of `block[columns, rows]`."""
    order, feedback = hessian.order, hessian.feedback.T.contiguous()
    groups = (order // GROUP).tolist()
    errors = block[order] - offsets[groups]  # Each row holds a column's weights until it is rounded, then its error.
    levels = torch.empty_like(errors)
    for start in range(0, len(order), 32):
        stop = start + 32
        targets = torch.addmm(errors[start:stop], feedback[start:stop, :start], errors[:start])
        for index, target in enumerate(targets, start):
            scale = scales[groups[index]]
            target.addmv_(errors[start:index].T, feedback[index, start:index])
            level = torch.div(target, scale, out=levels[index]).round_().clamp_(LOWEST, HIGHEST)
            errors[index].addcmul_(level, scale, value=-1)
    return levels[order.argsort()]
