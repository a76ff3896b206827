"""Quantizes a matrix as LUT checkpoints do: a scale for each block, and centroids from one-dimensional k-means."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from chatui.engines.formats.lazy_tensor import WEIGHTS_AT_ONCE
from chatui.engines.formats.packed import LUT_BLOCK, join_codes
from chatui.kernels.layouts import Array, Codes, Floats, to_bfloat16, widen

# For each rule: a block's scale, and the largest magnitude that a weight divided by that scale can have.
SCALE_RULES: dict[str, tuple[Callable[[Floats], Array], float]] = {
    "absmean": (lambda blocks: np.abs(blocks).mean(axis=-1), LUT_BLOCK),
    "absmax": (lambda blocks: np.abs(blocks).max(axis=-1), 1),
    "rms": (lambda blocks: np.sqrt(np.square(blocks).mean(axis=-1)), LUT_BLOCK**0.5),
}
SMALLEST_SCALE = 1e-5
_BINS = 1 << 17
_MAX_ROUNDS = 1000


@dataclass(frozen=True)
class LutTensors:
    packed: Codes
    scales: Array  # bfloat16
    centroids: Floats


def fit_lut(values: Array, bits: int, rule: str) -> LutTensors:
    """k-means runs on a fine histogram of all the weights, so that a round costs the same for any size of matrix."""
    measure, bound = SCALE_RULES[rule]
    step = math.ceil(WEIGHTS_AT_ONCE / values.shape[1])
    pieces = [slice(start, start + step) for start in range(0, len(values), step)]
    scales = np.empty((len(values), values.shape[1] // LUT_BLOCK), np.uint16)

    def blocks(rows: slice) -> Floats:
        return widen(values[rows]).reshape(-1, scales.shape[1], LUT_BLOCK)

    def scaled(rows: slice) -> Array:
        return (blocks(rows) / widen(scales[rows])[..., None]).reshape(-1, values.shape[1])

    counts, sums = np.zeros(_BINS), np.zeros(_BINS)
    for rows in pieces:
        scales[rows] = to_bfloat16(np.maximum(measure(blocks(rows)), np.float32(SMALLEST_SCALE)))
        weights = scaled(rows).ravel()
        bins = ((weights / bound + 1) * (_BINS // 2)).clip(0, _BINS - 1).astype(np.intp)
        counts += np.bincount(bins, minlength=_BINS)
        sums += np.bincount(bins, weights, _BINS)
    centroids = _lloyd(counts[counts > 0], sums[counts > 0], 1 << bits)
    midpoints = (centroids[1:] + centroids[:-1]) / 2
    packed = [join_codes(_nearest_centroids(midpoints, scaled(rows)), bits) for rows in pieces]
    return LutTensors(np.concatenate(packed), scales, centroids)


def _lloyd(counts: Array, sums: Array, clusters: int) -> Floats:
    """Lloyd's algorithm on a histogram, given each bin's count and the sum of its values."""
    means = sums / counts
    total_counts, total_sums = (np.concatenate([[0], np.cumsum(values)]) for values in (counts, sums))
    # Optimal centroids follow the cube root of the density, so starting from that takes few rounds.
    density, edges = np.histogram(means, max(32, clusters), weights=counts)
    shares = np.concatenate([[0], np.cumsum(np.cbrt(density))])
    centroids = np.interp((np.arange(clusters) + 0.5) / clusters * shares[-1], shares, edges)
    for _ in range(_MAX_ROUNDS):
        cuts = np.concatenate(
            [[0], np.searchsorted(means, (centroids[1:] + centroids[:-1]) / 2, "right"), [len(means)]]
        )
        sizes = np.diff(total_counts[cuts])
        moved = np.where(sizes > 0, np.diff(total_sums[cuts]) / np.maximum(sizes, 1), centroids)
        if np.array_equal(moved, centroids):
            break
        centroids = moved
    return np.sort(centroids).astype(np.float32)


def _nearest_centroids(midpoints: Floats, weights: Array) -> Codes:
    if len(midpoints) > 15:
        codes: Codes = np.searchsorted(midpoints, weights).astype(np.uint8)
        return codes
    codes = np.zeros(weights.shape, np.uint8)
    for midpoint in midpoints:  # Several times faster than a search, for so few.
        codes += weights > midpoint
    return codes
