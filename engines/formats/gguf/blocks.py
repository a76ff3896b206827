"""GGUF's common block types. Each is repacked into a kernel layout with its codes unchanged.

The byte offsets follow the `block_*` structs in ggml-common.h.
"""

from collections.abc import Callable

import numpy as np
from msgspec import Struct

from chatui.engines.formats.lazy_tensor import Shape, packed_size
from chatui.kernels.layouts import Affine, Array, Codes, Floats, Table

FLOAT_TYPES = {0: "F32", 1: "F16", 30: "BF16"}
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

# What `[blocks, bytes]` decode to: the codes, the scales and, for types with offsets, the value of code 0.
Decoded = tuple[Array, ...]


class BlockType(Struct, frozen=True):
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
        return packed_size(shape, self.bits, self.group, 2 if self.has_offsets else 1)

    def repack(self, rows: Codes) -> Affine | Table:
        """From the bytes of whole rows."""
        # A scale that is not finite shows in the logits.
        with np.errstate(invalid="ignore", over="ignore"):
            codes, scales, *lowest = (part.reshape(len(rows), -1) for part in self.decode(rows.reshape(-1, self.size)))
            if self.levels:
                centroids = np.array(self.levels, np.float32)
                return Table.pack(codes, scales, bits=self.bits, group=self.group, centroids=centroids)
            # The layout's offset is the value of the middle code.
            offsets = lowest[0] + scales * 2 ** (self.bits - 1) if lowest else None
            return Affine.pack(codes, scales, offsets, bits=self.bits, group=self.group)


def float16_at(blocks: Codes, offset: int) -> Floats:
    return blocks[:, offset : offset + 2].view(np.float16).astype(np.float32)


def unpack_bits(packed: Codes, bits: int, run: int) -> Codes:
    """Values of `bits` bits. Each `run` bytes hold 8 / `bits` runs of them, the first run in the low bits."""
    # Whole words are shifted where the run allows, which is several times faster than bytes.
    word = np.dtype(np.uint64 if run % 8 == 0 else np.uint8)
    runs = np.ascontiguousarray(packed).view(word).reshape(-1, run // word.itemsize)
    mask = np.full(word.itemsize, 2**bits - 1, np.uint8).view(word)[0]
    parts = np.stack([(runs >> shift) & mask for shift in range(0, 8, bits)], axis=1)
    return parts.view(np.uint8).reshape(len(packed), -1)


def _q4_0(blocks: Codes) -> Decoded:
    return unpack_bits(blocks[:, 2:], 4, 16), float16_at(blocks, 0)


def _q4_1(blocks: Codes) -> Decoded:
    return unpack_bits(blocks[:, 4:], 4, 16), float16_at(blocks, 0), float16_at(blocks, 2)


def _five_bits(packed: Codes) -> Array:
    """Four bytes of fifth bits, then the low nibbles."""
    high = np.unpackbits(packed[:, :4], axis=1, bitorder="little")
    return unpack_bits(packed[:, 4:], 4, 16) | (high << 4)


def _q5_0(blocks: Codes) -> Decoded:
    return _five_bits(blocks[:, 2:]), float16_at(blocks, 0)


def _q5_1(blocks: Codes) -> Decoded:
    return _five_bits(blocks[:, 4:]), float16_at(blocks, 0), float16_at(blocks, 2)


def _q8_0(blocks: Codes) -> Decoded:
    return blocks[:, 2:] ^ 128, float16_at(blocks, 0)  # From signed bytes to codes whose zero is 128.


def _k_scales(blocks: Codes) -> tuple[Array, Array]:
    """The eight 6-bit scales and minimums of Q4_K and Q5_K.

    The first four of each fill the low bits of a byte. The last four take that byte's top two bits and a shared nibble.
    """
    scales, minimums, nibbles = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    return (
        float16_at(blocks, 0) * np.hstack([scales & 0b111111, (nibbles & 0b1111) | ((scales >> 6) << 4)]),
        -float16_at(blocks, 2) * np.hstack([minimums & 0b111111, (nibbles >> 4) | ((minimums >> 6) << 4)]),
    )


def _q4_k(blocks: Codes) -> Decoded:
    return unpack_bits(blocks[:, 16:], 4, 32), *_k_scales(blocks)


def _q5_k(blocks: Codes) -> Decoded:
    codes = unpack_bits(blocks[:, 48:], 4, 32) | (unpack_bits(blocks[:, 16:48], 1, 32) << 4)
    return codes, *_k_scales(blocks)


def _q6_k(blocks: Codes) -> Decoded:
    codes = unpack_bits(blocks[:, :128], 4, 64) | (unpack_bits(blocks[:, 128:192], 2, 32) << 4)
    return codes, float16_at(blocks, 208) * blocks[:, 192:208].view(np.int8)


def _iq4_xs(blocks: Codes) -> Decoded:
    scales = unpack_bits(blocks[:, 4:8], 4, 1) | (unpack_bits(blocks[:, 2:4], 2, 1) << 4)
    return unpack_bits(blocks[:, 8:], 4, 16), float16_at(blocks, 0) * (scales.view(np.int8) - 32)


# By `ggml_type`.
COMMON_TYPES = {
    2: BlockType("Q4_0", 32, 18, _q4_0, bits=4),
    3: BlockType("Q4_1", 32, 20, _q4_1, bits=4, has_offsets=True),
    6: BlockType("Q5_0", 32, 22, _q5_0, bits=5),
    7: BlockType("Q5_1", 32, 24, _q5_1, bits=5, has_offsets=True),
    8: BlockType("Q8_0", 32, 34, _q8_0, bits=8),
    12: BlockType("Q4_K", 256, 144, _q4_k, bits=4, has_offsets=True),
    13: BlockType("Q5_K", 256, 176, _q5_k, bits=5, has_offsets=True),
    14: BlockType("Q6_K", 256, 210, _q6_k, bits=6, group=16),
    20: BlockType("IQ4_NL", 32, 18, _q4_0, bits=4, levels=_IQ4_LEVELS),  # Stored like Q4_0.
    23: BlockType("IQ4_XS", 256, 136, _iq4_xs, bits=4, levels=_IQ4_LEVELS),
}
