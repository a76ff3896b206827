import gguf
import numpy as np
import pytest

from chatui.engines.formats.gguf.blocks import COMMON_TYPES
from chatui.engines.formats.gguf.rare_blocks import ALL_TYPES
from chatui.kernels.layouts import Packed
from support.products import c_product

ROWS, COLUMNS = 45, 512
Q1_0 = 41


def random_rows(number):
    """Random bytes, keeping the blocks whose scales have the size of a real model's."""
    kind, blocks = gguf.GGMLQuantizationType(number), ALL_TYPES[number]
    count = ROWS * COLUMNS // blocks.weights
    drawn = np.random.default_rng(number).integers(256, size=(count * 100, blocks.size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.quants.dequantize(drawn, kind)).max(axis=1)
    return drawn[(largest > 0.05) & (largest < 50)][:count].reshape(ROWS, -1)


@pytest.mark.parametrize("number", ALL_TYPES.keys() - {Q1_0}, ids=lambda number: ALL_TYPES[number].name)
def test_blocks_keep_their_values_and_run_packed(number):
    kind, blocks, rows = gguf.GGMLQuantizationType(number), ALL_TYPES[number], random_rows(number)
    expected, matrix = gguf.quants.dequantize(rows, kind), blocks.repack(rows)

    assert (blocks.name, (blocks.weights, blocks.size)) == (kind.name, gguf.GGML_QUANT_SIZES[kind])
    assert isinstance(matrix, Packed)
    assert matrix.nbytes == blocks.packed_bytes((ROWS, COLUMNS))
    # Only a scale and an offset are rounded, each to float16.
    largest = np.abs(expected).reshape(ROWS, -1, blocks.weights).max(axis=2).repeat(blocks.weights, axis=1)
    assert (np.abs(matrix.expand() - expected) <= 2**-9 * largest).all()

    # Whole numbers that reach 127 in every block pass the kernels' rounding unchanged.
    x = np.random.default_rng(0).integers(-127, 128, (5, COLUMNS)).astype(np.float32)
    x[:, ::32] = 127
    exact = x @ matrix.expand().T
    assert np.abs(c_product(matrix, x) - exact).max() < (1e-2 if blocks.levels else 1e-5) * np.abs(exact).max()


@pytest.mark.parametrize("blocks", COMMON_TYPES.values(), ids=lambda blocks: blocks.name)
def test_common_blocks_take_little_more_memory_than_in_the_file(blocks):
    assert blocks.packed_bytes((256, 256)) <= 1.12 * 256 * 256 / blocks.weights * blocks.size


def test_one_bit_blocks():
    block = np.frombuffer(np.float16(0.5).tobytes() + bytes([0b101, *[0] * 14, 0x80]), np.uint8)
    assert ALL_TYPES[Q1_0].repack(block[None]).expand().tolist() == [[0.5, -0.5, 0.5, *[-0.5] * 124, 0.5]]
