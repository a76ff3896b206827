"""The Apple GPU's operations: on one if it is here, and always with torch's CPU and shape-only kernels in its place."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from chatui.kernels.layouts import Packed
from chatui.kernels.mps.ops import MpsOps
from chatui.kernels.ops import Chunk
from chatui.kernels.reference import ops as reference
from chatui.kernels.reference.ops import TorchOps
from chatui.kernels.reference.pools import TorchPool
from chatui.kernels.selftest import layers, matrices
from chatui.kernels.selftest.fixtures import CAPACITY, FORMATS, CaseBuilder, random_matrix
from chatui.kernels.selftest.trials import TOLERANCES, Trial, every_kernel
from support.families import open_native, save_case


@pytest.fixture
def packed_product_on_the_cpu(monkeypatch):
    """Checks what MPS would silently assume, and leaves the arithmetic to torch's own int4 product for CPUs."""

    def convert(pairs, inner_tiles):
        rows, columns = pairs.shape[0], 2 * pairs.shape[1]
        assert pairs.dtype == torch.uint8 and rows % 8 == 0 and columns % (16 * inner_tiles) == 0
        return pairs.view(rows // 8, 8, -1)

    def multiply(x, packed, group, factors):
        assert x.is_contiguous() and factors.is_contiguous() and factors.dtype == x.dtype and group in (32, 64)
        pairs = packed.flatten(0, 1).int()
        nibbles = torch.stack([pairs >> 4, pairs & 15], dim=-1).flatten(1)
        assert factors.shape == (x.shape[1] // group, len(nibbles), 2)
        return torch._weight_int4pack_mm_for_cpu(
            x, torch._convert_weight_to_int4pack_for_cpu(nibbles, 2), group, factors
        )

    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", convert)
    monkeypatch.setattr(torch, "_weight_int4pack_mm", multiply)


@pytest.mark.parametrize("case", [matrices.linear, matrices.embed, matrices.expert_linear])
def test_every_format_gives_the_reference(case, packed_product_on_the_cpu):
    for seed, form in enumerate(FORMATS):
        trial = Trial(case, (2, 20)[seed // 2 % 2], seed, form)
        error = trial.error(MpsOps(CAPACITY, "cpu", torch.float32), TorchOps(CAPACITY))
        assert error <= TOLERANCES["float32"], trial


def test_the_checks_of_doctor_hold_in_bfloat16(packed_product_on_the_cpu):
    for trial in every_kernel():
        error = trial.error(MpsOps(trial.capacity, "cpu", torch.bfloat16), TorchOps(trial.capacity))
        assert error <= trial.tolerance("bfloat16"), trial


def test_only_formats_without_a_kernel_are_expanded_and_only_once(packed_product_on_the_cpu, monkeypatch):
    notices, expansions, rng = [], [], np.random.default_rng(0)
    real_expand = Packed.expand
    monkeypatch.setattr(Packed, "expand", lambda matrix: expansions.append(matrix.bits) or real_expand(matrix))
    ops = MpsOps(1, "cpu", torch.float32, notices.append)
    placed = [ops.matrix(random_matrix(rng, form, 32, 64)) for form in ("affine8-32", "affine4-64-offset")]
    assert (expansions, notices) == ([], [])
    placed += [ops.matrix(random_matrix(rng, form, 32, 64)) for form in ("table2-64", "affine6-16")]
    x, out = ops.float_buffer(1, 64), ops.buffer(32)
    ops.record(lambda: ops.linear(x, [(out, matrix) for matrix in placed])).run([Chunk(1)])
    assert expansions == [2, 6]
    assert len(notices) == 1 and "expanded" in notices[0]


class NoFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        assert getattr(result, "dtype", None) != torch.float64, operation
        return result


def test_a_step_without_experts_never_waits_for_the_device_and_needs_no_float64(monkeypatch):
    """A tensor on the device `meta` has no values, so reading one raises."""
    monkeypatch.setattr(torch, "_weight_int4pack_mm", lambda x, _, __, factors: x.new_empty(len(x), factors.shape[1]))
    # Between steps, the cases do read.
    monkeypatch.setattr(CaseBuilder, "keep_results", lambda builder: None)
    monkeypatch.setattr(TorchPool, "save", lambda pool, block: np.zeros(sum(p.nbytes for p in pool.parts(block)), "u1"))
    with NoFloat64():
        for case in layers.LAYER_CASES:
            case(CaseBuilder(MpsOps(CAPACITY, "meta", torch.bfloat16), 0, count=3))
        for case in set(matrices.MATRIX_CASES) - {matrices.expert_linear}:
            for form in ("bfloat16", "affine8-32", "ternary", "table4-64"):
                case(CaseBuilder(MpsOps(CAPACITY, "meta", torch.bfloat16), 0, count=3), form)
    with pytest.raises((RuntimeError, NotImplementedError)):
        matrices.expert_linear(CaseBuilder(TorchOps(CAPACITY, "meta"), 0, count=3), "float32")


def test_a_layer_of_experts_waits_once_for_its_three_products(tmp_path, monkeypatch):
    layers, waits, real_routing = save_case(tmp_path, "qwen3_moe").config.num_hidden_layers, [], reference._routing
    monkeypatch.setenv("CHATUI_KERNELS", "torch")
    engine = open_native(tmp_path)
    monkeypatch.setattr(reference, "_routing", lambda *arguments: waits.append(1) or real_routing(*arguments))
    engine.feed([1, 2, 3], "last")
    assert len(waits) == layers


@pytest.mark.parametrize("form", ["affine4-64-offset", "affine8-32"])
def test_a_prompt_unpacks_slabs_and_gives_the_same_product(form, packed_product_on_the_cpu, monkeypatch):
    rng, ops = np.random.default_rng(0), MpsOps(300, "cpu", torch.float32)
    matrix, values = random_matrix(rng, form, 64, 256), rng.standard_normal((300, 256), np.float32)
    x, out, placed = ops.buffer(256), ops.buffer(64), ops.matrix(matrix)
    ops.write(x, values)
    step = ops.record(lambda: ops.linear(x, [(out, placed)]))
    step.run([Chunk(300)])
    monkeypatch.setattr(torch, "_weight_int4pack_mm", lambda *_: pytest.fail("it reads the weights for each token"))
    step.run([Chunk(300)])
    expected = values @ matrix.expand().T
    assert np.abs(ops.read(out, 300) - expected).max() <= TOLERANCES["float32"] * np.abs(expected).max()


@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an Apple GPU")
@pytest.mark.parametrize("trial", list(every_kernel()), ids=str)
def test_on_an_apple_gpu(trial):
    error = trial.error(MpsOps(trial.capacity, "mps", torch.bfloat16), TorchOps(trial.capacity))
    assert error <= trial.tolerance("bfloat16")
