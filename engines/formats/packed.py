"""Folders whose matrices are stored as `N.weight_packed` and `N.scales`: LUT checkpoints, and chatui's own.

Codes are packed along each row, the first column in the high bits of the first byte. A LUT matrix adds `N.centroids`.
One of chatui's is affine, may add `N.offsets`, and has its layout listed in the settings file.
"""

import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import damaged, read_json_object
from chatui.engines.formats.lazy_tensor import LazyTensor, Shape, pack_in_pieces, packed_size
from chatui.engines.formats.safetensors import FLOAT_TYPES, StoredTensor
from chatui.kernels.layouts import GROUPS, ROTATIONS, TABLE_BITS, Affine, Array, Codes, Matrix, Table, round_up, widen

SETTINGS_FILE = "quantization_config.json"
OWN_METHOD, OWN_BITS = "chatui", (4, 5, 6, 8)
OWN_VERSIONS = {"int8": 1, "int4": 2}
"""What each is written as. Version 2 adds 5 and 6 bits, and the rotation."""
LUT_BLOCK = 64
PACKED = ".weight_packed"


def join_codes(codes: Codes, bits: int) -> Codes:
    if 8 % bits:
        single_bits = np.unpackbits(codes[:, :, None], axis=2)[:, :, 8 - bits :]
        return np.packbits(single_bits.reshape(len(codes), -1), axis=1)
    per_byte = 8 // bits
    padded = np.pad(codes, ((0, 0), (0, -codes.shape[1] % per_byte)))
    packed = np.zeros((len(codes), padded.shape[1] // per_byte), np.uint8)
    for place in range(per_byte):
        shift = 8 - bits * (place + 1)
        packed |= padded[:, place::per_byte] << shift
    return packed


def split_codes(packed: Codes, bits: int) -> Codes:
    """By a table of each byte's codes. A row of it is viewed as one integer, so that a byte takes one lookup."""
    if 8 % bits:
        return _split_across_bytes(packed, bits)
    shifts = np.arange(8 - bits, -1, -bits, dtype=np.uint8)
    by_byte = (np.arange(256, dtype=np.uint8)[:, None] >> shifts) & (2**bits - 1)
    codes: Codes = by_byte.view(f"u{8 // bits}").ravel().take(packed).view(np.uint8)
    return codes


def _split_across_bytes(packed: Codes, bits: int) -> Codes:
    """Every `bits` bytes hold eight codes."""
    runs = np.pad(packed, ((0, 0), (0, -packed.shape[1] % bits))).reshape(len(packed), -1, bits)
    words = np.pad(runs, ((0, 0), (0, 0), (8 - bits, 0))).view(">u8").astype(np.uint64)
    codes = words >> np.arange(7 * bits, -1, -bits, dtype=np.uint64) & np.uint64(2**bits - 1)
    return codes.astype(np.uint8).reshape(len(packed), -1)


def take_packed_entries(folder: Path, tensors: dict[str, StoredTensor]) -> tuple[str | None, dict[str, LazyTensor]]:
    """The name of the quantization and entries for its matrices, whose tensors are taken out of `tensors`."""
    modules = [name.removesuffix(PACKED) for name in tensors if name.endswith(PACKED)]
    path = folder / SETTINGS_FILE
    settings = read_json_object(path) if modules else {}
    if settings.get("quant_method") == OWN_METHOD:
        if settings.get("version") not in OWN_VERSIONS.values():
            raise ChatuiError(f"{folder} is in version {settings.get('version')!r} of chatui's format. Upgrade chatui.")
        layouts = settings.get("matrices")
        if not isinstance(layouts, dict):
            raise damaged(path, "it lists no matrices")
        entries = {f"{module}.weight": _own_entry(tensors, module, layouts.get(module), path) for module in modules}
        return "int8" if all(layouts[module]["bits"] == 8 for module in modules) else "int4", entries
    # Only the centroids identify a LUT checkpoint: other formats use the same names, and `quant_method` varies.
    if not any(f"{module}.centroids" in tensors for module in modules):
        return None, {}
    if not path.exists():
        raise ChatuiError(f"{folder} is a LUT checkpoint without its {SETTINGS_FILE}. Copy or download that file too.")
    bits, block = settings.get("bits"), settings.get("block_size", LUT_BLOCK)
    if type(bits) is not int or bits not in TABLE_BITS:
        raise damaged(path, f"bits must be 1, 2, 4 or 8, not {bits!r:.60}")
    if type(block) is not int or block < 1 or block % 32 != 0:
        raise damaged(path, f"block_size must be a multiple of 32, not {block!r:.60}")
    return f"lut{bits}", {f"{module}.weight": _lut_entry(tensors, module, bits, block) for module in modules}


def _lut_entry(tensors: dict[str, StoredTensor], module: str, bits: int, block: int) -> LazyTensor:
    packed = _take_codes(tensors, module)
    shape, group = (packed.shape[0], packed.shape[1] * 8 // bits), math.gcd(block, LUT_BLOCK)
    if shape[1] % block != 0:
        raise damaged(packed.path, f"{packed.name} does not hold whole blocks of {block} weights of {bits} bits")
    scales = _take_floats(tensors, packed, f"{module}.scales", (shape[0], shape[1] // block))
    centroids = _take_floats(tensors, packed, f"{module}.centroids", (1 << bits,))

    def read() -> Matrix:
        codes, factors, levels = packed.read(), _finite(scales).repeat(block // group, axis=1), _finite(centroids)
        # Divided by a power of two, bfloat16 scales fit float16 without rounding.
        multiplier = 2.0 ** math.frexp(float(np.abs(factors).max()))[1]
        pack = partial(Table.pack, bits=bits, group=group, centroids=levels, multiplier=multiplier)
        return pack_in_pieces(shape, lambda rows: pack(split_codes(codes[rows], bits), factors[rows] / multiplier))

    return LazyTensor(shape, read, packed_size(shape, bits, group, 1))


def _own_entry(tensors: dict[str, StoredTensor], module: str, layout: Any, origin: Path) -> LazyTensor:
    packed = _take_codes(tensors, module)
    sizes = {key: size for key, size in layout.items() if type(size) is int} if isinstance(layout, dict) else {}
    columns, bits, group = (sizes.get(key, 0) for key in ("columns", "bits", "group"))
    rotation = layout.get("rotation", 0) if sizes else 0
    is_known_rotation = type(rotation) is int and rotation in ROTATIONS and columns % (rotation or 1) == 0
    is_known_layout = bits in OWN_BITS and group in GROUPS and is_known_rotation
    row_bytes = round_up(columns * bits, 8) // 8
    if not is_known_layout or row_bytes != packed.shape[1]:
        raise damaged(origin, f"it has no layout that fits {packed.name}")
    shape = packed.shape[0], columns
    names = [f"{module}.scales"]
    if f"{module}.offsets" in tensors:
        names.append(f"{module}.offsets")
    stored = [_take_floats(tensors, packed, name, (shape[0], round_up(columns, group) // group)) for name in names]

    def read() -> Matrix:
        codes, factors = packed.read(), [_finite(tensor) for tensor in stored]

        def pack(rows: slice) -> Affine:
            unpacked = split_codes(codes[rows], bits)[:, :columns]
            return Affine.pack(
                unpacked, *(values[rows] for values in factors), bits=bits, group=group, rotation=rotation
            )

        return pack_in_pieces(shape, pack)

    return LazyTensor(shape, read, packed_size(shape, bits, group, len(stored)))


def _take_codes(tensors: dict[str, StoredTensor], module: str) -> StoredTensor:
    packed = tensors.pop(module + PACKED)
    if packed.dtype != "U8" or len(packed.shape) != 2:
        raise damaged(packed.path, f"{packed.name} is not a matrix of bytes")
    return packed


def _take_floats(tensors: dict[str, StoredTensor], packed: StoredTensor, name: str, shape: Shape) -> StoredTensor:
    tensor = tensors.pop(name, None)
    if tensor is None or tensor.shape != shape or tensor.dtype not in FLOAT_TYPES:
        raise damaged(packed.path, f"{packed.name} needs {name} with {list(shape)} floats")
    return tensor


def _finite(tensor: StoredTensor) -> Array:
    values = widen(tensor.read())
    if not np.isfinite(values).all():
        raise damaged(tensor.path, f"{tensor.name} holds values that are not finite")
    return values
