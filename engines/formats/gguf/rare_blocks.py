"""GGUF's rarer block types. None has a layout of its own, so each goes to the narrowest that holds its values."""

from collections.abc import Callable

import numpy as np

from chatui.engines.formats.gguf.blocks import COMMON_TYPES, BlockType, Decoded, fields, half
from chatui.kernels.layouts import Array, Codes

_FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_SCALE_BYTES = np.arange(256)
# Both are halved, because the levels are doubled.
_E8M0 = np.ldexp(1.0, _SCALE_BYTES - 128)
_E4M3 = np.ldexp((_SCALE_BYTES & 7) + 8.0 * (_SCALE_BYTES & 120 > 0), np.maximum(_SCALE_BYTES >> 3 & 15, 1) - 11)


def _q2_k(blocks: Codes) -> Decoded:
    scales = blocks[:, :16]
    return fields(blocks[:, 16:80], 2, 32), half(blocks, 80) * (scales & 15), -half(blocks, 82) * (scales >> 4)


def _q3_k(blocks: Codes) -> Decoded:
    codes = fields(blocks[:, 32:96], 2, 32) | fields(blocks[:, :32], 1, 32) << 2
    scales = fields(blocks[:, 96:104], 4, 8) | fields(blocks[:, 104:108], 2, 4) << 4
    return codes + 4, half(blocks, 108) * (scales.view(np.int8) - 32)


def _q1_0(blocks: Codes) -> Decoded:
    return np.unpackbits(blocks[:, 2:], axis=1, bitorder="little"), half(blocks, 0).repeat(2, axis=1)


def _iq1_s(blocks: Codes) -> Decoded:
    words = blocks[:, 34:].view(np.uint16)
    steps = half(blocks, 0) * (2 * (words >> 12 & 7) + 1)
    # Every weight of a group is shifted by an eighth of a step, which rounding takes out.
    codes = (_in_steps("IQ1_S", blocks, steps) + 2).astype(np.uint8)
    return codes, steps, steps * np.where(words >> 15, -2.125, -1.875)


def _iq1_m_steps(blocks: Codes) -> Array:
    words = blocks[:, 48:].view(np.uint16)
    shared = (words >> 12 << np.arange(0, 16, 4, dtype=np.uint16)).sum(axis=1, dtype=np.uint16).view(np.float16)
    scales = (words[:, :, None] >> np.arange(0, 12, 3) & 7).reshape(len(blocks), -1)
    steps: Array = shared[:, None].astype(np.float32) * (2 * scales + 1) / 8
    return steps


def _in_steps(name: str, blocks: Codes, steps: Array) -> Array:
    """The weights as whole multiples of their groups' steps. Their grids and sign tables are left to the library."""
    import gguf

    weights = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[name]).reshape(*steps.shape, -1)
    whole: Array = np.rint(np.nan_to_num(weights / np.where(steps == 0, 1, steps)[..., None])).astype(np.int8)
    return whole


def _stepped(
    name: str, weights: int, size: int, steps_of: Callable[[Codes], Array], bits: int, group: int, *sizes: int
) -> BlockType:
    """With `sizes`, the layout is a table of those multiples of the step and their negatives."""
    levels = tuple(np.resize([*sizes, *(-size for size in sizes)], 1 << bits).tolist()) if sizes else ()
    code_of = np.zeros(256, np.uint8)
    code_of[list(levels or range(-1 << bits - 1, 1 << bits - 1))] = np.arange(1 << bits)

    def decode(blocks: Codes) -> Decoded:
        steps = np.broadcast_to(steps_of(blocks), (len(blocks), weights // group)).astype(np.float32)
        return code_of[_in_steps(name, blocks, steps)], steps

    return BlockType(name, weights, size, decode, bits, group, levels=levels)


def _odd(blocks: Codes, scales: Array, divisor: int) -> Array:
    steps: Array = half(blocks, 0) * (2 * scales + 1) / divisor
    return steps


RARE_TYPES = {
    10: BlockType("Q2_K", 256, 84, _q2_k, 2, group=16, has_offsets=True),
    11: BlockType("Q3_K", 256, 110, _q3_k, 4, group=16),
    16: _stepped("IQ2_XXS", 256, 66, lambda b: _odd(b, b[:, 9::8] >> 4, 8), 4, 32, 8, 25, 43),
    17: _stepped("IQ2_XS", 256, 74, lambda b: _odd(b, fields(b[:, 66:], 4, 1), 8), 8, 16),
    18: _stepped("IQ3_XXS", 256, 98, lambda b: _odd(b, b[:, 69::4] >> 4, 4), 4, 32, 4, 12, 20, 28, 36, 44, 52, 62),
    19: BlockType("IQ1_S", 256, 50, _iq1_s, 2, has_offsets=True),
    21: _stepped("IQ3_S", 256, 110, lambda b: _odd(b, fields(b[:, 106:], 4, 1), 1), 4, 32, *range(1, 16, 2)),
    22: _stepped("IQ2_S", 256, 82, lambda b: _odd(b, fields(b[:, 74:], 4, 1), 8), 8, 16),
    29: _stepped("IQ1_M", 256, 56, _iq1_m_steps, 5, 16),
    34: _stepped("TQ1_0", 256, 54, lambda b: half(b, 52), 2, 64),
    35: _stepped("TQ2_0", 256, 66, lambda b: -half(b, 64), 2, 64),  # Negated, its -1 to 2 fit two bits.
    39: BlockType("MXFP4", 32, 17, lambda b: (fields(b[:, 1:], 4, 16), _E8M0[b[:, 0]]), 4, levels=_FP4_LEVELS),
    40: _stepped("NVFP4", 64, 36, lambda b: _E4M3[b[:, :4]], 5, 16),
    41: BlockType("Q1_0", 128, 18, _q1_0, 1, group=64, levels=(-1, 1)),
}
ALL_TYPES = COMMON_TYPES | RARE_TYPES
