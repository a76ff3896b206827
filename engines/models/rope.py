"""Rotary position embeddings (RoPE), as a table of cosines and sines."""

import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from msgspec import Struct

from chatui.kernels.layouts import Floats

_BLOCK = 128
_CACHED_BLOCKS = 128


class Rope(Struct, frozen=True, kw_only=True):
    """Every variant comes down to a frequency for each pair of elements, and a factor on the cosines and sines."""

    frequencies: tuple[float, ...]
    attention_factor: float = 1.0
    original_context: int = 0
    long_frequencies: tuple[float, ...] = ()
    """LongRoPE switches to these, at every position, once the sequence is longer than the original context."""
    query_scaling_beta: float = 0.0
    """Llama 4's attention temperature: queries are scaled by 1 + beta * ln(1 + position // original_context)."""

    def table(self, start: int, end: int, long: bool = False) -> Floats:
        """`[position, cosines then sines]`, computed in float32 as the models were trained."""
        return self.table_at(np.arange(start, end).astype(np.float32)[:, None], long)

    def table_at(self, positions: Floats, long: bool = False) -> Floats:
        """`positions` has one column, or with M-RoPE one for each frequency."""
        radians = positions * np.array(self.long_frequencies if long else self.frequencies, np.float32)
        table: Floats = np.concatenate([np.cos(radians), np.sin(radians)], axis=1) * np.float32(self.attention_factor)
        if self.query_scaling_beta:
            table *= 1 + self.query_scaling_beta * np.log1p(positions[:, :1] // self.original_context)
        return table


class RopeCache:
    """Computes a RoPE table block by block as sequences reach it, so that an unused context costs nothing."""

    def __init__(self, rope: Rope) -> None:
        @lru_cache(_CACHED_BLOCKS)
        def block(start: int, long: bool) -> Floats:
            return rope.table(start, start + _BLOCK, long and bool(rope.long_frequencies))

        self.rope, self._block = rope, block

    def rows(self, position: int, count: int, long: bool) -> Iterator[Floats]:
        """The rows of `count` positions, in pieces."""
        for start in range(position - position % _BLOCK, position + count, _BLOCK):
            yield self._block(start, long)[max(position - start, 0) : position + count - start]


def base_frequencies(size: int, theta: float) -> Floats:
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    return np.reciprocal((theta ** exponents.astype(np.float64)).astype(np.float32))


def interpolated(frequencies: Floats, ramp: Floats, factor: float) -> Floats:
    """A frequency is kept where `ramp` is 0, and divided by `factor` where it is 1."""
    return (frequencies * (1 - ramp + ramp / factor)).astype(np.float32)


def llama3_ramp(frequencies: Floats, original_context: int, low: float, high: float) -> Floats:
    rotations = original_context * frequencies / (2 * np.pi)
    return np.clip((high - rotations) / max(high - low, 1e-9), 0, 1).astype(np.float32)


def yarn_ramp(size: int, theta: float, original_context: int, betas: tuple[float, float], truncate: bool) -> Floats:
    """It rises from the pair that rotates `beta_fast` times in the original context to the one with `beta_slow`."""
    first, last = (size * math.log(original_context / (2 * math.pi * beta)) / (2 * math.log(theta)) for beta in betas)
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    return np.clip((np.arange(size // 2, dtype=np.float32) - first) / (last - first or 1e-3), 0, 1)
