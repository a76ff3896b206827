"""BitNet checkpoints: weights of -1, 0 and 1 with one scale for a whole matrix, and activations rounded per token."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from chatui.engines.core.files import damaged
from chatui.engines.formats.lazy_tensor import LazyTensor, pack_in_pieces, packed_size
from chatui.engines.formats.safetensors import FLOAT_TYPES, StoredTensor
from chatui.kernels.layouts import BLOCK, Affine, Array, Dense, Matrix, widen

_ZERO_CODE = 2
_NOT_LINEAR = re.compile(r"embed_tokens|\.experts\.|\.mlp\.gate$")


class BitNet(Struct, frozen=True, kw_only=True):
    divides: bool
    """Whether the stored scale divides the product, or multiplies it together with its bias."""
    online: bool
    """Whether the file may hold float weights, which are then made ternary at load."""
    input_epsilon: float
    """The epsilon of the RMS norm before each ternary layer; 0 without such norms."""
    excluded: tuple[str, ...]

    def converts(self, module: str) -> bool:
        """Whether the module is ternary. An excluded key matches a name's end or, as a regex, its first parts."""
        if _NOT_LINEAR.search(module):
            return False
        return not any(
            re.match(rf"(?:{key})(?:(?<=\.)|(?=\.|$))", module) or module.endswith(key) for key in self.excluded
        )


def read_bitnet(settings: dict[str, Any], origin: Path) -> BitNet:
    def choice(key: str, *allowed: str) -> str:
        if (value := str(settings.get(key) or allowed[0]).strip().lower()) not in allowed:
            raise damaged(origin, f"{key} must be {' or '.join(allowed)}, not {value!r:.60}")
        return value

    excluded, epsilon = settings.get("modules_to_not_convert"), settings.get("rms_norm_eps") or 1e-6
    try:
        bitnet = BitNet(
            divides=choice("linear_class", "bitlinear", "autobitlinear") == "bitlinear",
            online=choice("quantization_mode", "offline", "online") == "online",
            input_epsilon=float(epsilon) if settings.get("use_rms_norm") else 0.0,
            excluded=("lm_head",) if excluded is None else tuple(excluded),
        )
        bitnet.converts("")  # Raises if a key is not a valid regex.
    except (TypeError, ValueError, OverflowError, re.error) as error:
        raise damaged(origin, f"its quantization_config is not valid: {error}") from error
    return bitnet


def take_ternary_entries(tensors: dict[str, StoredTensor], bitnet: BitNet) -> dict[str, LazyTensor]:
    """Entries for the ternary matrices, whose tensors are taken out of `tensors`."""
    entries = {}
    for name, weight in list(tensors.items()):
        module = name.removesuffix(".weight")
        is_matrix = name.endswith(".weight") and len(weight.shape) == 2
        if not is_matrix or not bitnet.converts(module):
            continue
        del tensors[name]
        shape = (weight.shape[0] * (4 if weight.dtype == "U8" else 1), weight.shape[1])
        size = packed_size(shape, 2, BLOCK, 0)
        if scale := tensors.pop(f"{module}.weight_scale", None):
            entries[name] = LazyTensor(shape, partial(_read_offline, weight, scale, bitnet.divides), size)
            if not bitnet.divides and (bias := tensors.pop(f"{module}.bias", None)):
                entries[f"{module}.bias"] = LazyTensor(bias.shape, partial(_read_scaled, bias, scale))
        else:
            fault = None if bitnet.online and weight.dtype in FLOAT_TYPES else "has no weight_scale"
            entries[name] = LazyTensor(shape, partial(_read_online, weight), size, fault)
    return entries


def _read_offline(weight: StoredTensor, scale: StoredTensor, divides: bool) -> Matrix:
    stored, factor = weight.read(), _read_scale(scale)
    levels: Array
    if stored.dtype == np.uint8:  # A byte holds four rows that lie a quarter of the matrix apart.
        levels = np.concatenate([(stored >> shift) & 0b11 for shift in range(0, 8, 2)]).view(np.int8) - 1
    else:
        levels = widen(stored)
    if not ((levels == 0) | (np.abs(levels) == 1)).all():
        raise damaged(weight.path, f"{weight.name} holds values other than -1, 0 and 1")
    return _ternary(levels, 1 / factor if divides else factor)


def _read_online(weight: StoredTensor) -> Matrix:
    values = widen(weight.read())
    mean = max(float(np.abs(values).mean(dtype=np.float64)), 1e-5)
    if not np.isfinite(mean):
        raise damaged(weight.path, f"{weight.name} holds values that are not finite")
    values *= 1 / np.float32(mean)
    return _ternary(np.rint(values, out=values).clip(-1, 1, out=values), mean)


def _read_scaled(bias: StoredTensor, scale: StoredTensor) -> Matrix:
    return Dense(widen(bias.read()) * np.float32(_read_scale(scale)))


def _read_scale(scale: StoredTensor) -> float:
    values = widen(scale.read())
    if values.size != 1 or not 0 < abs(values.item()) < np.inf:
        raise damaged(scale.path, f"{scale.name} is not one finite number other than 0")
    return float(values.item())


def _ternary(levels: Array, multiplier: float) -> Matrix:
    def pack(rows: slice) -> Affine:
        codes = (levels[rows] + _ZERO_CODE).astype(np.uint8)
        return Affine.pack(codes, None, bits=2, group=BLOCK, multiplier=multiplier, rounds_per_token=True)

    return pack_in_pieces(levels.shape, pack)
