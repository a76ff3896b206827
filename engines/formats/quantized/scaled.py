"""Weights beside a `weight_scale`: FP8, and all that compressed-tensors and NVIDIA's ModelOpt write."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from chatui.engines.formats.lazy_tensor import LazyTensor
from chatui.engines.formats.prequantized import integer_widths, quantization_settings
from chatui.engines.formats.quantized import entries
from chatui.engines.formats.quantized.gptq_awq import grouped
from chatui.engines.formats.quantized.stored_matrix import FLOATS, Quantized, StoredMatrix, as_bytes
from chatui.engines.formats.safetensors import StoredTensor
from chatui.engines.formats.small_floats import E4M3, E8M0
from chatui.kernels.layouts import AFFINE_BITS, BLOCK, Floats, widen

FP8_NOTICE = "FP8 weights run as int8 in groups of 32, which is about as large and as exact."
_FP8_BLOCK = 128
_SCALE_TYPES = (*FLOATS, "F8_E4M3", "F8_E8M0", "U8")


def read_scaled(matrix: StoredMatrix, config: Mapping[str, Any]) -> Quantized:
    stem, dtype = matrix.name.removesuffix("_packed"), matrix.codes.dtype
    # Despite its name, the `_inv` scale multiplies too.
    scales = matrix.take(f"{stem}_scale_inv" if matrix.has(f"{stem}_scale_inv") else f"{stem}_scale", _SCALE_TYPES)
    matrix.discard(f"{stem}_shape")
    if dtype == "F8_E4M3":
        return Quantized("FP8", _fp8(matrix, scales, quantization_settings(config) or {}), FP8_NOTICE)
    matrix.require(scales.shape[0] in (matrix.codes.shape[0], 1), "does not fit the shape of its scales")
    if dtype == "U8":
        return _fp4(matrix, stem, scales)
    widths = {8} if dtype == "I8" else integer_widths(config)
    matrix.require(len(widths) == 1 and widths <= set(AFFINE_BITS), "has no one width in config.json")
    return _integers(matrix, stem, scales, *widths)


def read_gpt_oss(matrix: StoredMatrix, config: Mapping[str, Any]) -> Quantized:
    """MXFP4, with an axis for a row's blocks and one for a block's 16 bytes."""
    stored = matrix.stored
    matrix.require(len(stored.shape) > 2 and stored.shape[-1] == BLOCK // 2, "does not hold blocks of MXFP4")
    rows, blocks = math.prod(stored.shape[:-2]), stored.shape[-2]
    scales = matrix.take(f"{matrix.module}_scales", ("U8",), (rows, blocks))
    codes = StoredTensor(stored.path, stored.name, "U8", (rows, blocks * BLOCK // 2), stored.offset)
    return Quantized("MXFP4", entries.fp4_entry((rows, blocks * BLOCK), codes, BLOCK, lambda: _values(scales)))


def scaled_fp8(codes: StoredTensor, height: int, width: int, read_scales: Callable[[], Floats]) -> LazyTensor:
    """There is a scale for each block of `height` by `width`."""

    def open_rows() -> entries.ReadRows:
        scales = read_scales()

        def read_rows(rows: slice) -> Floats:
            by_row = scales[np.arange(rows.start, rows.stop) // height]
            weights: Floats = E4M3[codes.rows(rows).read()] * by_row.repeat(width, axis=1)[:, : codes.shape[1]]
            return weights

        return read_rows

    return entries.int8_entry(codes.shape, open_rows)


def _fp8(matrix: StoredMatrix, scales: StoredTensor, settings: Any) -> LazyTensor:
    """A matrix's last block may be short, so the shapes alone do not give the block's size."""
    stated = settings.get("weight_block_size")
    usual = stated if isinstance(stated, list) and len(stated) == 2 else [_FP8_BLOCK] * 2
    sizes = []
    for length, count, block in zip(matrix.codes.shape, scales.shape, usual, strict=True):
        is_usual = type(block) is int and block > 0 and math.ceil(length / block) == count
        matrix.require(is_usual or length % count == 0, "does not fit the shape of its scales")
        sizes.append(block if is_usual else length // count)
    is_stack = len(matrix.stored.shape) > 2
    matrix.require(not is_stack or matrix.stored.shape[-2] % sizes[0] == 0, "has blocks that span two experts")
    return scaled_fp8(as_bytes(matrix.codes), sizes[0], sizes[1], lambda: _values(scales))


def _fp4(matrix: StoredMatrix, stem: str, scales: StoredTensor) -> Quantized:
    rows, columns = shape = matrix.codes.shape[0], 2 * matrix.codes.shape[1]
    if scales.shape == (rows, columns / BLOCK):
        return Quantized("MXFP4", entries.fp4_entry(shape, matrix.codes, BLOCK, lambda: _values(scales)))
    matrix.require(scales.shape == (rows, columns / entries.NVFP4_GROUP), "does not fit the shape of its scales")
    divides = matrix.has(f"{stem}_global_scale")  # compressed-tensors divides by it, and ModelOpt multiplies.
    overall = matrix.take(f"{stem}_global_scale" if divides else f"{stem}_scale_2", FLOATS, (1, 1))

    def read_scales() -> Floats:
        return _values(scales) / _values(overall) if divides else _values(scales) * _values(overall)

    return Quantized("NVFP4", entries.fp4_entry(shape, matrix.codes, entries.NVFP4_GROUP, read_scales))


def _integers(matrix: StoredMatrix, stem: str, scales: StoredTensor, bits: int) -> Quantized:
    """Signed bytes as they are, or packed in words after adding half their range."""
    codes, groups, is_packed = matrix.codes, scales.shape[1], matrix.codes.dtype == "I32"
    rows, columns = codes.shape[0], 8 * codes.nbytes // (codes.shape[0] * bits)
    matrix.require(groups <= columns, "does not fit the shape of its scales")
    zeros = order = None
    if matrix.has(f"{stem}_zero_point"):
        stored_rows = math.ceil(scales.shape[0] * bits / 32) if is_packed else scales.shape[0]
        zeros = matrix.take(f"{stem}_zero_point", (codes.dtype,), (stored_rows, groups))
    if matrix.has(f"{stem}_g_idx"):
        order = matrix.take(f"{stem}_g_idx", ("I32",), (columns, 1))

    def unsigned(values: np.ndarray) -> np.ndarray:
        return entries.unpack_integers(values, bits) if is_packed else values.view(np.uint8) ^ 128

    def read() -> entries.IntegerGroups:
        steps = np.broadcast_to(_values(scales), (rows, groups))
        lowest = None if zeros is None else -steps * unsigned(zeros.read().T).T[: scales.shape[0]]
        return entries.IntegerGroups(lambda part: unsigned(codes.rows(part).read()), steps, lowest)

    return grouped(matrix, f"W{bits}", (rows, columns), bits, groups, zeros is not None, read, order)


def _values(scales: StoredTensor) -> Floats:
    if scales.dtype in FLOATS:
        return widen(scales.read())
    values: Floats = (E4M3 if scales.dtype == "F8_E4M3" else E8M0)[as_bytes(scales).read()]
    return values
