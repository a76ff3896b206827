"""Random matrices in every layout. Packed planes are drawn directly, so a large model takes seconds."""

import math
import zlib
from functools import cache
from typing import Any

import numpy as np

from chatui.kernels.layouts import BLOCK, PANEL, ROW_MULTIPLE, Affine, Array, Dense, Floats, Matrix, Table, round_up

# The layouts that only checkpoints bring, with their bits per weight.
STORED_BITS = {"lut1": 1.25, "lut2": 2.25, "lut4": 4.25, "lut8": 8.25, "ternary": 2}
LAYOUTS = ("dense", "int8", "int4", *STORED_BITS)
POOL_SIZE = 1_000_003  # A prime, so that no two rows of a matrix repeat each other.


class RandomWeights:
    """The same weights for the same names. The embedding and head are stored as such checkpoints store them."""

    def __init__(self, layout: str, bf16: bool = True) -> None:
        self._layout, self._bf16 = layout, bf16

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        layout = self._layout
        if ".layers." not in name:
            layout = "int8" if layout.startswith("int") else "dense"
        return random_matrix(layout, rows, columns, zlib.crc32(name.encode()), self._bf16)

    def values(self, name: str, shape: tuple[int, ...]) -> Floats:
        return np.random.default_rng(zlib.crc32(name.encode())).uniform(0.5, 1.5, shape).astype(np.float32)


def random_matrix(layout: str, rows: int, columns: int, seed: int = 0, bf16: bool = True) -> Matrix:
    """A product with it keeps activations at about the same size."""
    spread = columns**-0.5
    if layout == "dense":
        return Dense(_draw(_normal_pool(spread, bf16), (rows, columns), seed))
    if layout == "ternary":
        fields = _packed_fields(rows, columns, 2, BLOCK, [], seed)
        fields["planes"] |= (~fields["planes"] & 0x55555555) << 1  # The code for -2 becomes that for 0.
        return Affine(**fields, multiplier=spread * 2**0.5, rounds_per_token=True)
    bits = int(layout[-1])
    if layout.startswith("lut"):
        even = np.linspace(-1, 1, 1 << bits, dtype=np.float32)
        centroids = (even * (0.5 + np.abs(even))).astype(np.float32)
        return Table(**_packed_fields(rows, columns, bits, 64, [spread], seed), centroids=centroids)
    scale = spread * 12**0.5 / (1 << bits)
    rotation = 64 if bits == 4 and columns % 64 == 0 else 0
    return Affine(**_packed_fields(rows, columns, bits, BLOCK, [scale], seed), rotation=rotation)


def _packed_fields(rows: int, columns: int, bits: int, group: int, means: list[float], seed: int) -> dict[str, Any]:
    panels, width = round_up(rows, ROW_MULTIPLE) // PANEL, round_up(columns, group)
    spreads = np.random.default_rng(seed).uniform(0.75, 1.25, (251, len(means), PANEL))
    factors = (spreads * np.array(means)[:, None]).astype(np.float16)
    return {
        "rows": rows,
        "columns": columns,
        "bits": bits,
        "group": group,
        "planes": _draw(_bit_pool(), (panels, width // BLOCK, bits, PANEL), seed),
        "factors": np.resize(factors, (panels, width // group, len(means), PANEL)),
    }


def _draw(pool: Array, shape: tuple[int, ...], seed: int) -> Array:
    """A copy, never a view: matrices that shared memory would be read from the cache."""
    return np.resize(np.roll(pool, seed)[: math.prod(shape)], shape)


@cache
def _bit_pool() -> Array:
    return np.random.default_rng(0).integers(1 << 32, size=POOL_SIZE, dtype=np.uint32)


@cache
def _normal_pool(spread: float, bf16: bool) -> Array:
    values = np.random.default_rng(0).standard_normal(POOL_SIZE, np.float32) * np.float32(spread)
    return Dense(values).with_width(bf16).values
