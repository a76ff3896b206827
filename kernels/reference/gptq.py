"""GPTQ's rounding in numpy: the truth for the C kernel, and its stand-in where that was not compiled.

The columns are rounded one by one, and each one's error is passed on to those not yet rounded, as far as their inputs
are correlated. Each group is rounded in that way with several scales, and the one that loses least is kept.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from chatui.kernels.layouts import Affine, Dense, Floats, rotated, round_up


class HessianBlock(NamedTuple):
    """Neighbouring columns, in whole groups, whose rounding errors feed into each other."""

    importance: Floats
    """What a column's squared error costs, after the later ones have made up for it."""
    feedback: Floats | None
    """[i, j]: how much of column j's error column i takes on, for j < i."""


def trial_levels(bits: int) -> Floats:
    """Those that a group's largest weight may get. They are negative, since the lowest level is the largest."""
    beyond = np.linspace(-0.6 if bits <= 4 else -1.2, 1.4, 8, dtype=np.float32)  # Twice as many gain under 2%.
    levels: Floats = -((1 << bits - 1) + beyond)
    return levels


def fit_affine(matrix: Dense, blocks: Sequence[HessianBlock], bits: int, group: int, rotation: int) -> Affine:
    levels, scales = [], []
    with np.errstate(all="ignore"):  # A weight that is not finite spoils its scale, and so shows in the logits.
        padding = (0, 0), (0, round_up(matrix.columns, group) - matrix.columns)
        remaining = np.pad(rotated(matrix.expand(), rotation), padding).T.copy()
        for importance, feedback in blocks:
            # Each weight gives way to its error once it is rounded.
            cells, remaining = np.split(remaining, [len(importance)])
            shares = np.zeros((len(cells), len(cells)), np.float32) if feedback is None else feedback
            for first in range(0, len(cells), group):
                own = slice(first, first + group)
                targets = cells[own] + shares[own, :first] @ cells[:first]
                best_levels, scale = _best_trial(cells[own], targets, shares[own, own], importance[own], bits)
                cells[own] -= best_levels * scale
                levels.append(best_levels)
                scales.append(scale)
        codes = (np.vstack(levels).T + (1 << bits - 1)).astype(np.uint8)[:, : matrix.columns]
        return Affine.pack(codes, np.array(scales).T, bits=bits, group=group, rotation=rotation)


def _best_trial(
    weights: Floats, targets: Floats, shares: Floats, importance: Floats, bits: int
) -> tuple[Floats, Floats]:
    """The levels `[columns, rows]` and the scales `[rows]` of one group."""
    rows = np.arange(weights.shape[1])
    extreme = targets[np.abs(targets).argmax(axis=0), rows]
    scales = (extreme / trial_levels(bits)[:, None]).astype(np.float16).astype(np.float32)  # [trials, rows]
    inverses, costs = np.where(scales == 0, 0, 1 / scales), np.zeros_like(scales)
    levels, errors = np.empty((2, len(weights), *scales.shape), np.float32)
    for column, target in enumerate(targets):
        wanted = target + np.tensordot(shares[column, :column], errors[:column], 1)
        levels[column] = np.rint((wanted * inverses).clip(-(1 << bits - 1), (1 << bits - 1) - 1))
        errors[column] = weights[column] - levels[column] * scales
        costs += importance[column] * np.square(wanted - levels[column] * scales)
    best = costs.argmin(axis=0)
    return levels[:, best, rows], scales[best, rows]
