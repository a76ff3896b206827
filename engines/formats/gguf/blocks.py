"""GGUF's common block types. Each moves into a packed layout with its codes unchanged."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from chatui.engines.formats.entries import Shape, packed_size
from chatui.kernels.layouts import Affine, Array, Codes, Floats, Table

FLOAT_TYPES = {0: "F32", 1: "F16", 30: "BF16"}
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

# From `[blocks, bytes]`: the codes, the scales, and what code 0 stands for if the type stores that.
Decoded = tuple[Array, ...]


@dataclass(frozen=True)
class BlockType:
    """A block of `weights` takes `size` bytes; the other fields describe the layout that it becomes."""

    name: str
    weights: int
    size: int
    decode: Callable[[Codes], Decoded]
    bits: int
    group: int = 32
    has_offsets: bool = False
    levels: tuple[int, ...] = ()

    def packed_bytes(self, shape: Shape) -> int:
        return packed_size(shape, self.bits, self.group, 1 + self.has_offsets)

    def repack(self, rows: Codes) -> Affine | Table:
        """From the bytes of whole rows."""
        # A scale that is not finite shows in the logits.
        with np.errstate(invalid="ignore", over="ignore"):
            codes, scales, *lowest = (part.reshape(len(rows), -1) for part in self.decode(rows.reshape(-1, self.size)))
            if self.levels:
                centroids = np.array(self.levels, np.float32)
                return Table.pack(codes, scales, bits=self.bits, group=self.group, centroids=centroids)
            middles = lowest[0] + scales * (1 << self.bits - 1) if lowest else None
            return Affine.pack(codes, scales, middles, bits=self.bits, group=self.group)


def half(blocks: Codes, at: int) -> Floats:
    return blocks[:, at : at + 2].view(np.float16).astype(np.float32)


def fields(packed: Codes, bits: int, run: int) -> Codes:
    """Each `run` bytes hold 8 / `bits` runs of values, the first in the low bits."""
    # Whole words are shifted where the run allows, which is several times faster than bytes.
    word = np.dtype(np.uint64 if run % 8 == 0 else np.uint8)
    runs = np.ascontiguousarray(packed).view(word).reshape(-1, run // word.itemsize)
    mask = np.full(word.itemsize, (1 << bits) - 1, np.uint8).view(word)[0]
    parts = np.stack([runs >> shift & mask for shift in range(0, 8, bits)], axis=1)
    return parts.view(np.uint8).reshape(len(packed), -1)


def _five_bits(packed: Codes) -> Array:
    return fields(packed[:, 4:], 4, 16) | np.unpackbits(packed[:, :4], axis=1, bitorder="little") << 4


def _k_factors(blocks: Codes) -> tuple[Array, Array]:
    scales, minimums, shared = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    return (
        half(blocks, 0) * np.hstack([scales & 63, shared & 15 | scales >> 6 << 4]),
        -half(blocks, 2) * np.hstack([minimums & 63, shared >> 4 | minimums >> 6 << 4]),
    )


def _q5_k(blocks: Codes) -> Decoded:
    return fields(blocks[:, 48:], 4, 32) | fields(blocks[:, 16:48], 1, 32) << 4, *_k_factors(blocks)


def _q6_k(blocks: Codes) -> Decoded:
    codes = fields(blocks[:, :128], 4, 64) | fields(blocks[:, 128:192], 2, 32) << 4
    return codes, half(blocks, 208) * blocks[:, 192:208].view(np.int8)


def _iq4_xs(blocks: Codes) -> Decoded:
    scales = fields(blocks[:, 4:8], 4, 1) | fields(blocks[:, 2:4], 2, 1) << 4
    return fields(blocks[:, 8:], 4, 16), half(blocks, 0) * (scales.view(np.int8) - 32)


COMMON_TYPES = {
    2: BlockType("Q4_0", 32, 18, lambda b: (fields(b[:, 2:], 4, 16), half(b, 0)), 4),
    3: BlockType("Q4_1", 32, 20, lambda b: (fields(b[:, 4:], 4, 16), half(b, 0), half(b, 2)), 4, has_offsets=True),
    6: BlockType("Q5_0", 32, 22, lambda b: (_five_bits(b[:, 2:]), half(b, 0)), 5),
    7: BlockType("Q5_1", 32, 24, lambda b: (_five_bits(b[:, 4:]), half(b, 0), half(b, 2)), 5, has_offsets=True),
    8: BlockType("Q8_0", 32, 34, lambda b: (b[:, 2:] ^ 128, half(b, 0)), 8),
    12: BlockType("Q4_K", 256, 144, lambda b: (fields(b[:, 16:], 4, 32), *_k_factors(b)), 4, has_offsets=True),
    13: BlockType("Q5_K", 256, 176, _q5_k, 5, has_offsets=True),
    14: BlockType("Q6_K", 256, 210, _q6_k, 6, group=16),
    20: BlockType("IQ4_NL", 32, 18, lambda b: (fields(b[:, 2:], 4, 16), half(b, 0)), 4, levels=_IQ4_LEVELS),
    23: BlockType("IQ4_XS", 256, 136, _iq4_xs, 4, levels=_IQ4_LEVELS),
}
