"""GGUF's rarer block types. None has a layout of its own, so each goes to the narrowest that holds its values.

The byte offsets follow the `block_*` structs in ggml-common.h. A "step" is a group's scale: the i-quants' weights are
whole multiples of it, so their codebooks can be left to the `gguf` package and the multiples recovered by dividing.
"""

from collections.abc import Callable, Sequence

import numpy as np

from chatui.engines.formats.gguf.blocks import COMMON_TYPES, BlockType, Decoded, float16_at, unpack_bits
from chatui.engines.formats.small_floats import E4M3, E8M0, FP4_LEVELS
from chatui.kernels.layouts import Array, Codes


def _q2_k(blocks: Codes) -> Decoded:
    scales, minimums = blocks[:, :16] & 0b1111, blocks[:, :16] >> 4
    codes = unpack_bits(blocks[:, 16:80], 2, 32)
    return codes, float16_at(blocks, 80) * scales, -float16_at(blocks, 82) * minimums


def _q3_k(blocks: Codes) -> Decoded:
    codes = unpack_bits(blocks[:, 32:96], 2, 32) | (unpack_bits(blocks[:, :32], 1, 32) << 2)
    scales = unpack_bits(blocks[:, 96:104], 4, 8) | (unpack_bits(blocks[:, 104:108], 2, 4) << 4)
    return codes, float16_at(blocks, 108) * (scales.view(np.int8) - 32)


def _q1_0(blocks: Codes) -> Decoded:
    """The block's one scale serves two groups of 64."""
    return np.unpackbits(blocks[:, 2:], axis=1, bitorder="little"), float16_at(blocks, 0).repeat(2, axis=1)


def _mxfp4(blocks: Codes) -> Decoded:
    return unpack_bits(blocks[:, 1:], 4, 16), E8M0[blocks[:, 0]] / 2


def _nvfp4(blocks: Codes) -> Decoded:
    scales = blocks[:, :4]  # ggml ignores their sign, and reads E4M3's NaN as zero.
    return unpack_bits(blocks[:, 4:], 4, 8), np.where(scales == 0x7F, 0, np.abs(E4M3[scales]) / 2)


def _iq1_s(blocks: Codes) -> Decoded:
    """A weight is -1, 0 or 1 steps, plus an eighth of a step whose sign is the same for the whole group."""
    words = blocks[:, 34:].view(np.uint16)  # One for each group: bits 12 to 14 are its scale, bit 15 that sign.
    scales, is_negative = (words >> 12) & 0b111, words >> 15
    steps = float16_at(blocks, 0) * (2 * scales + 1)
    # Rounding drops the eighth, which goes into the offset. Code 0 stands for -2 steps.
    codes = (_in_steps("IQ1_S", blocks, steps) + 2).astype(np.uint8)
    return codes, steps, steps * np.where(is_negative, -2.125, -1.875)


def _iq1_m_steps(blocks: Codes) -> Array:
    """Each of four words holds four 3-bit group scales, and in its top four bits a quarter of the block's float16."""
    words = blocks[:, 48:].view(np.uint16)
    quarters = (words >> 12) << np.array([0, 4, 8, 12], np.uint16)
    block_scale = quarters.sum(axis=1, dtype=np.uint16).view(np.float16)
    scales = ((words[:, :, None] >> np.array([0, 3, 6, 9])) & 0b111).reshape(len(blocks), -1)
    steps: Array = block_scale[:, None].astype(np.float32) * (2 * scales + 1) / 8
    return steps


def _odd_steps(scales_of: Callable[[Codes], Array], divisor: int) -> Callable[[Codes], Array]:
    """In IQ2 and IQ3, a group's 4-bit scale s stands for the block's scale times (2s + 1) / `divisor`."""
    return lambda blocks: float16_at(blocks, 0) * (2 * scales_of(blocks) + 1) / divisor


# The XXS types keep a group's scale in the top four bits of its last byte; the others in an array of nibbles.
_iq2_xxs_steps = _odd_steps(lambda blocks: blocks[:, 9::8] >> 4, 8)
_iq3_xxs_steps = _odd_steps(lambda blocks: blocks[:, 69::4] >> 4, 4)
_iq2_xs_steps = _odd_steps(lambda blocks: unpack_bits(blocks[:, 66:], 4, 1), 8)
_iq2_s_steps = _odd_steps(lambda blocks: unpack_bits(blocks[:, 74:], 4, 1), 8)
_iq3_s_steps = _odd_steps(lambda blocks: unpack_bits(blocks[:, 106:], 4, 1), 1)


def _in_steps(name: str, blocks: Codes, steps: Array) -> Array:
    """The weights as whole multiples of their groups' steps."""
    import gguf

    weights = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[name]).reshape(*steps.shape, -1)
    whole: Array = np.rint(np.nan_to_num(weights / np.where(steps == 0, 1, steps)[..., None])).astype(np.int8)
    return whole


def _stepped(
    name: str,
    weights: int,
    size: int,
    steps_of: Callable[[Codes], Array],
    *,
    bits: int,
    group: int,
    magnitudes: Sequence[int] = (),
) -> BlockType:
    """Affine, or with `magnitudes` a table of those multiples of the step and their negatives."""
    code_count = 2**bits
    levels: tuple[int, ...] = ()
    if magnitudes:
        signed = [*magnitudes, *(-magnitude for magnitude in magnitudes)]
        levels = tuple(np.resize(signed, code_count).tolist())  # Repeated to fill the table.
    multiples = levels or range(-code_count // 2, code_count // 2)
    code_of = np.zeros(256, np.uint8)  # By multiple; a negative one indexes from the end.
    code_of[list(multiples)] = np.arange(code_count)

    def decode(blocks: Codes) -> Decoded:
        steps = np.broadcast_to(steps_of(blocks), (len(blocks), weights // group)).astype(np.float32)
        return code_of[_in_steps(name, blocks, steps)], steps

    return BlockType(name, weights, size, decode, bits, group, levels=levels)


# By `ggml_type`.
RARE_TYPES = {
    10: BlockType("Q2_K", 256, 84, _q2_k, bits=2, group=16, has_offsets=True),
    11: BlockType("Q3_K", 256, 110, _q3_k, bits=3, group=16),
    16: _stepped("IQ2_XXS", 256, 66, _iq2_xxs_steps, bits=4, group=32, magnitudes=(8, 25, 43)),
    17: _stepped("IQ2_XS", 256, 74, _iq2_xs_steps, bits=8, group=16),
    18: _stepped("IQ3_XXS", 256, 98, _iq3_xxs_steps, bits=4, group=32, magnitudes=(4, 12, 20, 28, 36, 44, 52, 62)),
    19: BlockType("IQ1_S", 256, 50, _iq1_s, bits=2, has_offsets=True),
    21: _stepped("IQ3_S", 256, 110, _iq3_s_steps, bits=4, group=32, magnitudes=range(1, 16, 2)),
    22: _stepped("IQ2_S", 256, 82, _iq2_s_steps, bits=8, group=16),
    29: _stepped("IQ1_M", 256, 56, _iq1_m_steps, bits=5, group=16),
    34: _stepped("TQ1_0", 256, 54, lambda blocks: float16_at(blocks, 52), bits=2, group=64),
    # Its codes reach from -1 to 2. With the step negated they are -2 to 1, which fit two bits.
    35: _stepped("TQ2_0", 256, 66, lambda blocks: -float16_at(blocks, 64), bits=2, group=64),
    39: BlockType("MXFP4", 32, 17, _mxfp4, bits=4, levels=FP4_LEVELS),
    40: BlockType("NVFP4", 64, 36, _nvfp4, bits=4, group=16, levels=FP4_LEVELS),
    41: BlockType("Q1_0", 128, 18, _q1_0, bits=1, group=64, levels=(-1, 1)),
}
ALL_TYPES = COMMON_TYPES | RARE_TYPES
