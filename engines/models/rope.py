"""Rotary position embeddings, as a table of cosines and sines."""

import math
from dataclasses import dataclass

import numpy as np

from chatui.kernels.layouts import Floats


@dataclass(frozen=True, kw_only=True)
class Rope:
    """Every variant comes down to its frequencies, one for each pair of elements, and an amplitude."""

    frequencies: tuple[float, ...]
    amplitude: float = 1.0
    original_context: int = 0
    long_frequencies: tuple[float, ...] = ()
    """They replace the others at every position, once the text is longer than the original context."""
    query_growth: float = 0.0
    """Queries grow by this much times the logarithm of the number of original contexts begun."""

    def angles(self, context: int, long: bool = False) -> Floats:
        # In float32, as the models were trained.
        positions = np.arange(context, dtype=np.float32)
        radians = np.outer(positions, np.array(self.long_frequencies if long else self.frequencies, np.float32))
        angles: Floats = np.concatenate([np.cos(radians), np.sin(radians)], axis=1) * np.float32(self.amplitude)
        if self.query_growth:
            angles *= 1 + self.query_growth * np.log1p(positions[:, None] // self.original_context)
        return angles


def plain_frequencies(size: int, theta: float) -> Floats:
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    return np.reciprocal((theta ** exponents.astype(np.float64)).astype(np.float32))


def llama3_share(plain: Floats, original_context: int, low: float, high: float) -> Floats:
    """How far each frequency is slowed, from 0 to 1."""
    turns = original_context * plain / (2 * np.pi)
    return np.clip((high - turns) / max(high - low, 1e-9), 0, 1).astype(np.float32)


def yarn_share(size: int, theta: float, original_context: int, turns: tuple[float, float], whole: bool) -> Floats:
    """How far each frequency is slowed, from 0 to 1."""
    first, last = (size * math.log(original_context / (2 * math.pi * n)) / (2 * math.log(theta)) for n in turns)
    if whole:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    return np.clip((np.arange(size // 2, dtype=np.float32) - first) / (last - first or 1e-3), 0, 1)
