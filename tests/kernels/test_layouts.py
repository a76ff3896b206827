import numpy as np
import pytest
import torch

from chatui.engines.formats.rounding import round_to_int8
from chatui.kernels.layouts import AFFINE_BITS, Affine, Dense, Table, stack, to_bfloat16, widen
from chatui.kernels.reference.ops import TorchOps
from chatui.kernels.selftest.fixtures import FORMATS, normal, random_matrix


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("bits", AFFINE_BITS)
def test_packing_keeps_the_formula(rng, bits):
    codes = rng.integers(0, 1 << bits, (37, 70), np.uint8)
    scales, offsets = normal(rng, 2, 37, 5).astype(np.float16).astype(np.float32)
    matrix = Affine.pack(codes, scales, offsets, bits=bits, group=16)
    groups = np.arange(70) // 16
    assert (matrix.codes() == codes).all()
    assert (matrix.expand() == (codes - np.float32(2 ** (bits - 1))) * scales[:, groups] + offsets[:, groups]).all()


@pytest.mark.parametrize("form", FORMATS)
def test_the_reference_expands_as_the_layout_does(rng, form):
    matrix = random_matrix(rng, form, 45, 100)
    rows = TorchOps(1).matrix(matrix).look_up(torch.arange(45))
    np.testing.assert_allclose(rows, matrix.expand(), rtol=1e-6)


@pytest.mark.parametrize("form", ["bfloat16", "ternary", "affine5-32-offset", "table2-64"])
def test_rows_can_be_taken_and_stacked(rng, form):
    matrix, order = random_matrix(rng, form, 70, 100), rng.permutation(70)
    joined = stack([matrix.take_rows(order[:32]), matrix.take_rows(order[32:])])
    assert (joined.expand() == matrix.expand()[order]).all()


def test_integer_centroids_are_within_half_a_step(rng):
    centroids = np.sort(normal(rng, 16))
    table = Table.pack(rng.integers(0, 16, (8, 64), np.uint8), np.ones((8, 1)), bits=4, group=64, centroids=centroids)
    error = np.abs(table.with_integer_centroids().expand() - table.expand()).max()
    assert 0 < error <= np.abs(centroids).max() / 254


def test_the_usual_four_centroids_lose_no_more_in_7_bits_than_plain_rounding_to_8_may(rng):
    centroids = np.array([-1.510, -0.4528, 0.4528, 1.510], np.float32)  # The best four for a normal distribution.
    table = Table.pack(rng.integers(0, 4, (8, 64), np.uint8), np.ones((8, 1)), bits=2, group=64, centroids=centroids)
    rounded = table.with_integer_centroids()
    assert np.abs(rounded.centroids).max() <= 63
    assert np.abs(rounded.expand() - table.expand()).max() <= 1.510 / 254


def test_bfloat16_rounds_as_torch_does(rng):
    values = np.array([*normal(rng, 1000), 1 + 2**-8, 1 + 3 * 2**-8, np.inf, np.nan], np.float32)
    np.testing.assert_array_equal(widen(to_bfloat16(values)), torch.from_numpy(values).bfloat16().float())


def test_int8_is_within_half_a_step_of_each_block(rng):
    weights = normal(rng, 1500, 100) * np.logspace(-1, 2, 100, dtype=np.float32)
    weights[7] = 0
    matrix = round_to_int8(Dense(weights))
    steps = np.repeat(matrix.scales().astype(np.float32), 32, axis=1)[:, :100]
    assert (np.abs(matrix.expand() - weights) <= 0.5001 * steps).all()
    np.testing.assert_allclose(steps[:, 0], np.abs(weights[:, :32]).max(axis=1) / 127, rtol=1e-3, atol=1e-7)
