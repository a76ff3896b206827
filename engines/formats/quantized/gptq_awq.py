"""GPTQ and AWQ: weight = (code - zero) * scale, stored transposed as `qweight`, `qzeros` and `scales`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from chatui.engines.formats.lazy_tensor import Shape
from chatui.engines.formats.prequantized import quantization_method, quantization_settings
from chatui.engines.formats.quantized import entries
from chatui.engines.formats.quantized.stored_matrix import FLOATS, Quantized, StoredMatrix
from chatui.engines.formats.safetensors import StoredTensor
from chatui.kernels.layouts import AFFINE_BITS, Codes, widen

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # Where each of a word's eight codes is.


def read_gptq_or_awq(matrix: StoredMatrix, config: Mapping[str, Any]) -> Quantized:
    module, words, is_awq = matrix.module, matrix.codes, quantization_method(config) == "awq"
    settings = quantization_settings(config) or {}
    scales, zeros = matrix.take(f"{module}.scales", FLOATS), matrix.take(f"{module}.qzeros", ("I32",))
    groups, rows = scales.shape
    bits = 32 * zeros.shape[1] // rows
    matrix.require(bits in ((4,) if is_awq else AFFINE_BITS), "does not fit the shape of its zeros")
    columns = words.shape[0] if is_awq else 32 * words.shape[0] // bits
    fits = zeros.shape[0] == groups and 32 * zeros.shape[1] == rows * bits and 8 * words.nbytes == rows * columns * bits
    matrix.require(fits and groups <= columns, "does not fit the shape of its scales")
    # GPTQ's first format stores each zero minus one.
    zero_shift = 0 if is_awq or settings.get("checkpoint_format", settings.get("format")) == "gptq_v2" else 1

    def along_rows(tensor: StoredTensor) -> Codes:
        codes = entries.unpack_integers(tensor.read(), bits)
        return (codes.reshape(-1, 8)[:, _AWQ_ORDER].reshape(codes.shape) if is_awq else codes).T

    def read() -> entries.IntegerGroups:
        codes = along_rows(words) if is_awq else entries.unpack_integers(words.read().T, bits)
        steps, zero_codes = widen(scales.read()).T, (along_rows(zeros).astype(np.int32) + zero_shift) % 2**bits
        return entries.IntegerGroups(codes.__getitem__, steps, -steps * zero_codes.astype(np.float32))

    name, shape = f"{'AWQ' if is_awq else 'GPTQ'}-{bits}bit", (rows, columns)
    order = matrix.take(f"{module}.g_idx", ("I32",), (columns, 1)) if matrix.has(f"{module}.g_idx") else None
    return grouped(matrix, name, shape, bits, groups, True, read, order)


def grouped(
    matrix: StoredMatrix,
    name: str,
    shape: Shape,
    bits: int,
    groups: int,
    has_offsets: bool,
    read: entries.ReadGroups,
    order: StoredTensor | None,
) -> Quantized:
    """`order` has each column's group, if the checkpoint lists that."""
    group = shape[1] // groups
    matrix.require(groups * group == shape[1] and entries.fits_a_layout(group), f"has groups of {shape[1] / groups:g}")
    in_order, by_group = np.arange(shape[1]) // group, None
    if order is not None and not np.array_equal(group_of := order.read().ravel(), in_order):
        by_group = np.argsort(group_of, kind="stable")
        matrix.require(np.array_equal(group_of[by_group], in_order), f"does not put {group} columns in each group")
        matrix.require("embed" not in matrix.module, "is an embedding with act-order")
    return Quantized(name, entries.affine_entry(shape, bits, group, has_offsets, read, by_group))
