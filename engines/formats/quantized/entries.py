"""From each kind of quantized numbers to a kernel layout, with the codes unchanged wherever one holds them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from chatui.engines.formats.lazy_tensor import LazyTensor, Shape, pack_in_pieces, packed_size
from chatui.engines.formats.rounding import round_to_int8
from chatui.engines.formats.safetensors import StoredTensor
from chatui.engines.formats.small_floats import FP4_LEVELS
from chatui.kernels.layouts import AFFINE_BITS, BLOCK, GROUPS, Affine, Array, Codes, Dense, Floats, Matrix, Table

INTEGER_BITS = (2, 3, 4, 5, 6, 8)
NVFP4_GROUP = 16
ReadRows = Callable[[slice], Array]


class IntegerGroups(NamedTuple):
    """weight = code * scale + lowest. Without `lowest`, the middle code stands for zero."""

    read_codes: ReadRows
    scales: Floats
    lowest: Floats | None = None


ReadGroups = Callable[[], IntegerGroups]


def unpack_integers(words: Array, bits: int) -> Codes:
    """Each row is one stream of bits, the lowest first."""
    stream = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        parts = [(stream >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
        return np.stack(parts, axis=-1).reshape(len(words), -1)
    single_bits = np.unpackbits(stream, axis=1, bitorder="little").reshape(len(words), -1, bits)
    return np.packbits(single_bits, axis=2, bitorder="little")[:, :, 0]


def packed_rows(words: StoredTensor, bits: int) -> ReadRows:
    return lambda rows: unpack_integers(words.rows(rows).read(), bits)


def fits_a_layout(group: int) -> bool:
    return group > 0 and group % min(GROUPS) == 0


def affine_entry(shape: Shape, bits: int, group: int, has_offsets: bool, read: ReadGroups) -> LazyTensor:
    """A group that is wider than any layout's is cut into several, with the same scale."""
    layout_bits = min(each for each in AFFINE_BITS if each >= bits)
    layout_group = max(each for each in GROUPS if group % each == 0)

    def read_matrix() -> Matrix:
        read_codes, scales, lowest = read()

        def pack(rows: slice) -> Affine:
            codes, steps = read_codes(rows), scales[rows].repeat(group // layout_group, axis=1)
            if lowest is None:
                centred = codes + np.uint8(2 ** (layout_bits - 1) - 2 ** (bits - 1))
                return Affine.pack(centred, steps, bits=layout_bits, group=layout_group)
            middle = lowest[rows].repeat(group // layout_group, axis=1) + steps * 2 ** (layout_bits - 1)
            return Affine.pack(codes, steps, middle, bits=layout_bits, group=layout_group)

        return pack_in_pieces(shape, pack)

    size = packed_size(shape, layout_bits, layout_group, 2 if has_offsets else 1)
    return LazyTensor(shape, read_matrix, size, layout=f"affine{layout_bits}-{layout_group}-{has_offsets}")


def int8_entry(shape: Shape, open_rows: Callable[[], ReadRows]) -> LazyTensor:
    """For weights that no layout holds exactly. The reader that `open_rows` gives expands them to floats."""

    def read() -> Matrix:
        read_rows = open_rows()
        return pack_in_pieces(shape, lambda rows: round_to_int8(Dense(read_rows(rows))))

    return LazyTensor(shape, read, packed_size(shape, 8, BLOCK, 1), layout=f"affine8-{BLOCK}-False")


def mxfp4_entry(shape: Shape, codes: StoredTensor, read_scales: Callable[[], Floats]) -> LazyTensor:
    def read() -> Matrix:
        halves, read_codes, levels = read_scales() / 2, packed_rows(codes, 4), np.array(FP4_LEVELS, np.float32)
        return pack_in_pieces(
            shape, lambda rows: Table.pack(read_codes(rows), halves[rows], bits=4, group=BLOCK, centroids=levels)
        )

    return LazyTensor(shape, read, packed_size(shape, 4, BLOCK, 1), layout="mxfp4")


def nvfp4_entry(shape: Shape, codes: StoredTensor, read_scales: Callable[[], Floats]) -> LazyTensor:
    """A table layout has no groups of 16, but five bits hold every level."""
    five_bits, read_codes = (np.array(FP4_LEVELS) + 16).astype(np.uint8), packed_rows(codes, 4)

    def read() -> IntegerGroups:
        return IntegerGroups(lambda rows: five_bits[read_codes(rows)], read_scales() / np.float32(2))

    return affine_entry(shape, 5, NVFP4_GROUP, False, read)
