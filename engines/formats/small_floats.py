"""The values of the floating-point types of four and eight bits, by code."""

import numpy as np

from chatui.kernels.layouts import Floats

FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""E2M1 times two, which makes every level a whole number. Its scales must be halved to match."""


def _e8m0() -> Floats:
    """An exponent with a bias of 127."""
    return np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan).astype(np.float32)


def _e4m3() -> Floats:
    """A sign, four bits of exponent with a bias of 7, and three of mantissa."""
    byte = np.arange(256)
    exponent, mantissa = (byte >> 3) & 0b1111, byte & 0b111
    significand = np.where(exponent > 0, 1 + mantissa / 8, mantissa / 8)  # Subnormals have no leading 1.
    sizes = np.ldexp(significand, np.maximum(exponent, 1) - 7)
    values: Floats = np.where(byte & 0x80, -sizes, sizes).astype(np.float32)
    return values


E8M0, E4M3 = _e8m0(), _e4m3()
