"""From each kind of quantized numbers to a kernel layout, with the codes unchanged wherever one holds them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from chatui.engines.formats.lazy_tensor import LazyTensor, Shape, pack_in_pieces, packed_size
from chatui.engines.formats.rounding import round_to_int8
from chatui.engines.formats.safetensors import StoredTensor
from chatui.engines.formats.small_floats import FP4_LEVELS
from chatui.kernels.layouts import BLOCK, GROUPS, Affine, Array, Codes, Dense, Floats, Matrix, Table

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


def affine_entry(
    shape: Shape, bits: int, group: int, has_offsets: bool, read: ReadGroups, order: Array | None = None
) -> LazyTensor:
    """A group that is wider than any layout's is cut into several, with the same scale.

    `order` lists the columns group by group, if a group's columns are not neighbours.
    """
    layout_group = max(each for each in GROUPS if group % each == 0)
    column_order = None if order is None else order.astype(np.int32)[None]

    def read_matrix() -> Matrix:
        read_codes, scales, lowest = read()

        def pack(rows: slice) -> Affine:
            codes = read_codes(rows) if order is None else read_codes(rows)[:, order]
            steps, middle = scales[rows].repeat(group // layout_group, axis=1), None
            if lowest is not None:
                middle = lowest[rows].repeat(group // layout_group, axis=1) + steps * 2 ** (bits - 1)
            return Affine.pack(codes, steps, middle, bits=bits, group=layout_group, column_order=column_order)

        return pack_in_pieces(shape, pack)

    size = packed_size(shape, bits, layout_group, 2 if has_offsets else 1)
    size += 0 if column_order is None else column_order.nbytes
    return LazyTensor(shape, read_matrix, size, layout=f"affine{bits}-{layout_group}-{has_offsets}")


def int8_entry(shape: Shape, open_rows: Callable[[], ReadRows]) -> LazyTensor:
    """For weights that no layout holds exactly. The reader that `open_rows` gives expands them to floats."""

    def read() -> Matrix:
        read_rows = open_rows()
        return pack_in_pieces(shape, lambda rows: round_to_int8(Dense(read_rows(rows))))

    return LazyTensor(shape, read, packed_size(shape, 8, BLOCK, 1), layout=f"affine8-{BLOCK}-False")


def fp4_entry(shape: Shape, codes: StoredTensor, group: int, read_scales: Callable[[], Floats]) -> LazyTensor:
    """MXFP4 has groups of 32, and NVFP4 of 16."""

    def read() -> Matrix:
        halves, read_codes, levels = read_scales() / 2, packed_rows(codes, 4), np.array(FP4_LEVELS, np.float32)
        return pack_in_pieces(
            shape, lambda rows: Table.pack(read_codes(rows), halves[rows], bits=4, group=group, centroids=levels)
        )

    return LazyTensor(shape, read, packed_size(shape, 4, group, 1), layout=f"fp4-{group}")
