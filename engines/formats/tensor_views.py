"""Lazy tensors made from others. Packed ones stay packed, as int8 if they are transposed."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from chatui.engines.formats.lazy_tensor import LazyTensor, Shape, packed_size
from chatui.engines.formats.rounding import round_to_int8
from chatui.kernels.layouts import BLOCK, PANEL, Array, Dense, Matrix, stack


def changed(entry: LazyTensor, change: Callable[[Matrix], Matrix]) -> LazyTensor:
    return LazyTensor(entry.shape, lambda: change(entry.read()), entry.packed_bytes, entry.fault)


def some_rows(whole: LazyTensor, count: int, rows: Callable[[], Array]) -> LazyTensor:
    """`rows` is lazy, so that a damaged header's sizes allocate nothing."""
    packed_bytes = whole.packed_bytes * count // max(whole.shape[0], 1)
    return LazyTensor((count, *whole.shape[1:]), lambda: whole.read().take_rows(rows()), packed_bytes, whole.fault)


def part_of_each_group(whole: LazyTensor, groups: int, start: int, size: int) -> LazyTensor:
    """The rows come in equal `groups`, such as heads or experts."""

    def rows() -> Array:
        return np.arange(whole.shape[0]).reshape(groups, -1)[:, start : start + size].ravel()

    return some_rows(whole, groups * size, rows)


def reshaped(entry: LazyTensor, shape: Shape) -> LazyTensor:
    return LazyTensor(shape, lambda: Dense(entry.read().expand().reshape(shape)), fault=entry.fault)


def each_transposed(matrices: LazyTensor, count: int) -> LazyTensor:
    """Of a stack of `count` matrices."""
    rows, columns = matrices.shape[0] // count, matrices.shape[-1]
    shape = count * columns, rows

    def read() -> Matrix:
        matrix = matrices.read()
        values = matrix.values if isinstance(matrix, Dense) else matrix.expand()
        flipped = Dense(np.ascontiguousarray(values.reshape(count, rows, columns).swapaxes(1, 2)).reshape(shape))
        return flipped if isinstance(matrix, Dense) else round_to_int8(flipped)

    return LazyTensor(shape, read, packed_size(shape, 8, BLOCK, 1) if matrices.packed_bytes else 0, matrices.fault)


def stacked(pieces: list[LazyTensor]) -> LazyTensor:
    first = pieces[0]
    share_a_layout = bool(first.layout) and all(piece.layout == first.layout for piece in pieces)
    is_packed = any(piece.packed_bytes for piece in pieces)
    fault = "is quantized expert by expert, in different ways" if is_packed and not share_a_layout else None
    return LazyTensor(
        (first.shape[0] * len(pieces), *first.shape[1:]),
        lambda: stack([piece.read() for piece in pieces]),
        sum(piece.packed_bytes for piece in pieces),
        fault=next((piece.fault for piece in pieces if piece.fault), fault),
    )


def with_scaled_rows(experts: LazyTensor, scales: LazyTensor) -> LazyTensor:
    """Folds each expert's output scale into its weights, where it costs nothing at run time."""

    def read() -> Matrix:
        matrix, by_expert = experts.read(), scales.read().expand()
        by_row = by_expert.repeat(matrix.rows // len(by_expert))
        if isinstance(matrix, Dense):
            return Dense(matrix.expand() * by_row[:, None])
        return replace(matrix, factors=(matrix.factors * by_row.reshape(-1, 1, 1, PANEL)).astype(np.float16))

    return LazyTensor(experts.shape, read, experts.packed_bytes, experts.fault or scales.fault)
