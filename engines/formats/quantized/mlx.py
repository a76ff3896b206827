"""MLX's quantized layers: `weight` holds the codes in 32-bit words, beside `scales` and, if affine, `biases`."""

from collections.abc import Mapping
from typing import Any

from chatui.engines.formats.quantized import entries
from chatui.engines.formats.quantized.scaled import FP8_NOTICE, scaled_fp8
from chatui.engines.formats.quantized.stored_matrix import FLOATS, Quantized, StoredMatrix, as_bytes
from chatui.engines.formats.small_floats import E4M3, E8M0
from chatui.kernels.layouts import AFFINE_BITS, widen


def read_mlx(matrix: StoredMatrix, config: Mapping[str, Any]) -> Quantized:
    module, (rows, words) = matrix.module, matrix.codes.shape
    scales = matrix.take(f"{module}.scales", (*FLOATS, "U8"))
    bits, groups = _bits_of(module, config), scales.shape[1]
    matrix.require(bits in AFFINE_BITS, f"has {bits!r:.20} bits")
    shape = rows, 32 * words // bits
    group = shape[1] // groups
    fits = scales.shape[0] == rows and entries.fits_a_layout(group) and groups * group * bits == 32 * words
    matrix.require(fits, f"does not hold {bits}-bit groups for its scales")
    if scales.dtype != "U8":
        biases = matrix.take(f"{module}.biases", FLOATS, scales.shape)

        def read() -> entries.IntegerGroups:
            read_codes = entries.packed_rows(matrix.codes, bits)
            return entries.IntegerGroups(read_codes, widen(scales.read()), widen(biases.read()))

        return Quantized(f"MLX-{bits}bit", entries.affine_entry(shape, bits, group, True, read))
    matrix.require((bits, group) in ((4, 16), (4, 32), (8, 32)), f"is of no known kind, with {bits} bits in {group}s")
    if bits == 8:
        return Quantized("MXFP8", scaled_fp8(as_bytes(matrix.codes), 1, group, lambda: E8M0[scales.read()]), FP8_NOTICE)
    name, values = ("NVFP4", E4M3) if group == entries.NVFP4_GROUP else ("MXFP4", E8M0)
    return Quantized(name, entries.fp4_entry(shape, matrix.codes, group, lambda: values[scales.read()]))


def _bits_of(module: str, config: Mapping[str, Any]) -> Any:
    """The settings may list single modules that differ from the rest."""
    settings = config.get("quantization") or config.get("quantization_config")
    if not isinstance(settings, dict):
        return None
    own = settings.get(module)
    return own["bits"] if isinstance(own, dict) and "bits" in own else settings.get("bits")
