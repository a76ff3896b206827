"""GPTQ: quantizes a matrix to a few bits, calibrated on the inputs that it really sees.

The Hessian is taken to be block-diagonal, which keeps the cost linear in the size of the matrix.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, cast

import numpy as np
from threadpoolctl import ThreadpoolController

from chatui.engines.core.progress import Monitor
from chatui.engines.formats.lazy_tensor import pack_in_pieces
from chatui.kernels.cpu import instruction_sets
from chatui.kernels.layouts import GROUPS, ROTATIONS, Affine, Dense, Floats, rotated, round_up
from chatui.kernels.reference import gptq as reference
from chatui.kernels.reference.gptq import HessianBlock

STAGE = "Calibrating to int4 (first load only)"
WEIGHTS_AT_ONCE = 1 << 25  # So that a cancel stays prompt.
BLOCK_COLUMNS = 512
# A short text overstates how correlated the columns are, so the diagonal grows: by shares of itself and its median.
DAMPING = 0.2
FLOOR = 1.0
_WIDEST_GROUP = max(GROUPS)


class Hessian(NamedTuple):
    """Of a matrix's inputs, after the rotation."""

    blocks: list[HessianBlock]
    rotation: int


class Gptq:
    """On all cores, where the C kernels were compiled."""

    def __init__(self, threads: int, monitor: Monitor) -> None:
        self._threads, self._monitor, self._blas = threads, monitor, ThreadpoolController()
        self._fit: Callable[..., Affine] = reference.fit_affine
        if instruction_sets():
            from chatui.kernels.cpu.gptq import fit_affine
            from chatui.kernels.cpu.runtime import Runtime

            self._fit = partial(fit_affine, Runtime(threads))

    def hessian_of(self, inputs: Floats) -> Hessian:
        """From `inputs[tokens, columns]`. A thread for each block beats BLAS's own, and changes no result."""
        rotation = _rotation_for(inputs.shape[1])

        def factor(part: slice) -> HessianBlock:
            return _factored(inputs[:, part], part.stop - part.start, rotation)

        with self._blas.limit(limits=1, user_api="blas"), ThreadPoolExecutor(self._threads) as pool:
            return Hessian(list(pool.map(factor, _blocks(inputs.shape[1]))), rotation)

    def fit(self, matrix: Dense, hessian: Hessian, bits: int, group: int) -> Affine:
        *blocks, (importance, feedback) = hessian.blocks
        size = len(importance) - (round_up(matrix.columns, _WIDEST_GROUP) - round_up(matrix.columns, group))
        last = HessianBlock(importance[:size], None if feedback is None else feedback[:size, :size])

        def fit_rows(rows: slice) -> Affine:
            self._monitor.check()
            return self._fit(matrix.take_rows(rows), [*blocks, last], bits, group, hessian.rotation)

        return cast(Affine, pack_in_pieces((matrix.rows, matrix.columns), fit_rows, WEIGHTS_AT_ONCE))


def uncalibrated(columns: int) -> Hessian:
    """Every column counts alike, and keeps its own error."""
    blocks = [HessianBlock(np.ones(part.stop - part.start, np.float32), None) for part in _blocks(columns)]
    return Hessian(blocks, _rotation_for(columns))


def _rotation_for(columns: int) -> int:
    return max(size for size in ROTATIONS if columns % (size or 1) == 0)


def _blocks(columns: int) -> list[slice]:
    width = round_up(columns, _WIDEST_GROUP)
    step = round_up(math.ceil(width / math.ceil(width / BLOCK_COLUMNS)), _WIDEST_GROUP)
    return [slice(first, min(first + step, width)) for first in range(0, width, step)]


def _factored(inputs: Floats, size: int, rotation: int) -> HessianBlock:
    hessian = np.zeros((size, size), np.float32)
    with np.errstate(all="ignore"):
        products = inputs.T @ inputs
    if np.isfinite(products.diagonal()).all():  # Damaged weights show in the logits.
        hessian[: len(products), : len(products)] = products
    diagonal = hessian.diagonal()
    np.fill_diagonal(hessian, diagonal * (1 + DAMPING) + FLOOR * np.median(diagonal) + 1e-5 * diagonal.max() + 1e-12)
    hessian = rotated(np.ascontiguousarray(rotated(hessian, rotation).T), rotation)
    # With hessian = U·Uᵀ and U upper triangular, the best next target is the weight plus the earlier errors times U.
    upper = np.linalg.cholesky(hessian[::-1, ::-1])[::-1, ::-1]
    return HessianBlock(upper.diagonal() ** 2, np.ascontiguousarray((upper / upper.diagonal()).T))
