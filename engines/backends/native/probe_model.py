"""A random Llama that is quick to make, for timing and checking a device."""

from pathlib import Path

import numpy as np

from chatui.engines.backends.native.builder import EngineConfig, build_engine
from chatui.engines.backends.native.engine import NativeEngine
from chatui.engines.core.progress import Monitor
from chatui.engines.hardware import Device
from chatui.engines.models.architecture import read_architecture
from chatui.kernels.layouts import Affine, Dense, Floats, Matrix, round_up, stack

_TILE_ROWS = 256
_HEAD_SIZE = 64
_BITS = {"int8": 8, "int4": 4}


class _TiledWeights:
    """Some random rows, copied to fill each matrix. They are as slow to multiply as real weights."""

    def __init__(self, quant: str) -> None:
        self._quant, self._random = quant, np.random.default_rng(0)

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        height = np.gcd(rows, _TILE_ROWS)
        tile: Matrix
        if bits := _BITS.get(self._quant):
            codes = self._random.integers(1, 1 << bits, (height, columns), np.uint8)
            scales = np.full((height, columns // 32), (12 / columns) ** 0.5 / (1 << bits), np.float32)
            tile = Affine.pack(codes, scales, bits=bits, group=32)
        else:
            values = self._random.standard_normal((height, columns), np.float32) / np.float32(columns**0.5)
            tile = Dense(values).with_width(True)
        return stack([tile] * (rows // height))

    def values(self, name: str, shape: tuple[int, ...]) -> Floats:
        return np.ones(shape, np.float32)


def probe_engine(device: Device, quant: str, hidden: int, layers: int, context: int) -> NativeEngine:
    """`quant` is none, int8 or int4. The vocabulary has `hidden` tokens or more."""
    hidden = round_up(hidden, 4 * _HEAD_SIZE)
    sizes = {"hidden_size": hidden, "intermediate_size": 3 * hidden, "vocab_size": hidden, "num_hidden_layers": layers}
    heads = {"num_attention_heads": hidden // _HEAD_SIZE, "num_key_value_heads": hidden // _HEAD_SIZE // 4}
    arch = read_architecture({"model_type": "llama", **sizes, **heads}, Path("config.json"))
    config = EngineConfig(device=device, quant=quant, context=context, chunk_tokens=context, warms_up=False)
    return build_engine(arch, _TiledWeights(quant), "probe", config, Monitor())
