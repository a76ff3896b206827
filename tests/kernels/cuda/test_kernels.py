"""Each Triton kernel against its reference: on a GPU, real or emulated, otherwise under the interpreter."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton", reason="Triton installs on Linux only")

from chatui.kernels.cuda import LONG_STEP, products
from chatui.kernels.cuda.ops import TritonOps
from chatui.kernels.reference.ops import TorchOps
from chatui.kernels.selftest import layers, matrices
from chatui.kernels.selftest.fixtures import FORMATS, CaseBuilder
from chatui.kernels.selftest.trials import COMMON_FORMATS, TOLERANCES, Trial
from support.gpus import INTERPRETING, TRITON_DEVICE, quiet_interpreter

pytestmark = quiet_interpreter
PRECISIONS = ("float32", "float16") if INTERPRETING else ("float32", "float16", "bfloat16")
TRIALS = [
    *(Trial(matrices.linear, 1, seed, form) for seed, form in enumerate((*COMMON_FORMATS, *FORMATS[4::6]), 1)),
    *(Trial(matrices.aligned_linear, 1, 2 * seed + 1, form) for seed, form in enumerate(COMMON_FORMATS[::2])),
    *(Trial(matrices.embed, 2, seed, form) for seed, form in enumerate(FORMATS, 1)),
    *(Trial(matrices.linear, (2, 16, 19)[seed % 3], seed, form) for seed, form in enumerate(COMMON_FORMATS, 1)),
    Trial(matrices.linear, 131, 1, "affine8-32"),
    Trial(matrices.linear, 19, 1, "float32"),
    Trial(matrices.linear, 19, 1, "affine6-16"),
    *(Trial(matrices.mixed_linear, count, count, "affine4-32") for count in (1, 2)),
    *(
        Trial(matrices.expert_linear, count, seed, form)
        for seed, form in enumerate(("bfloat16", "ternary", "table4-64"), 1)
        for count in (2, 70 if seed % 2 else 17)
    ),
    *(Trial(case, count, seed) for case in layers.LAYER_CASES for count, seed in ((1, 2), (3, 1), (17, 6))),
    *(Trial(case, 2, seed) for case in (layers.add_and_norm, layers.rotate_and_attend) for seed in range(7, 13)),
]


def triton_ops(capacity, precision="float32"):
    return TritonOps(capacity, TRITON_DEVICE, getattr(torch, precision))


@pytest.mark.parametrize("trial", TRIALS, ids=str)
def test_kernel_matches_its_reference(trial):
    for precision in [PRECISIONS[trial.seed % 2]] if INTERPRETING else PRECISIONS:
        assert trial.error(triton_ops(trial.capacity, precision), TorchOps(trial.capacity)) <= TOLERANCES[precision]


def test_attention_merges_as_many_splits_as_a_large_gpu_gets():
    def deep(builder):
        ops, size, length = builder.ops, 80, 2200
        cache, keys, queries, out = ops.kv_cache(1, size, length), *(builder.buffer(size) for _ in range(3))
        entries = torch.randn(cache.entries.shape, generator=torch.Generator().manual_seed(0))
        cache.entries.copy_(entries)
        builder.run(lambda: (ops.store(cache, keys, keys), ops.attend(out, queries, cache, 1.0)), length - 1)

    ops = triton_ops(1)
    ops.sm_count = 132
    assert Trial(deep, 1, 1).error(ops, TorchOps(1)) <= TOLERANCES["float32"]


def test_a_long_step_multiplies_slab_by_slab(monkeypatch):
    def tall(builder):
        x, out, matrix = builder.buffer(100), builder.buffer(300), builder.matrix("affine5-32-offset", 300, 100)
        builder.run(lambda: builder.ops.linear(x, [(out, matrix)]))

    monkeypatch.setattr(products, "SLAB_WEIGHTS", 128 * 100)
    trial = Trial(tall, LONG_STEP, 1)
    assert trial.error(triton_ops(trial.capacity), TorchOps(trial.capacity)) <= TOLERANCES["float32"]


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_the_subnormal_trick_holds_for_tiny_and_huge_activations(scale):
    def product(ops):
        builder = CaseBuilder(ops, 0, count=1)
        x, out, matrix = builder.buffer(64, scale), builder.buffer(16), builder.matrix("affine4-32-offset", 16, 64)
        builder.run(lambda: ops.linear(x, [(out, matrix)]))
        return ops.read(out, 1)

    np.testing.assert_allclose(product(triton_ops(1)), product(TorchOps(1)), atol=1e-4 * scale, rtol=0)


def test_routing_names_real_experts_even_from_nan():
    ops = triton_ops(1)
    logits, choice = ops.buffer(5), ops.float_buffer(1, 6)
    ops.write(logits, np.full((1, 5), np.nan, np.float32))
    ops.record(lambda: ops.route(choice, logits, True)).run(1, 0)
    numbers, weights = np.split(ops.read(choice, 1)[0], 2)
    assert numbers.tolist() == [0, 1, 2]
    assert np.isnan(weights).all()


@pytest.mark.parametrize(("token", "count", "position"), [(10, 1, 0), (-1, 1, 0), (0, 5, 0), (0, 2, 7), (0, 1, -1)])
def test_a_step_that_would_leave_its_memory_is_refused(token, count, position):
    builder = CaseBuilder(ops := triton_ops(4), 0, count)
    out, table = builder.buffer(8), builder.matrix("float32", 10, 8)
    ops.kv_cache(1, 8, context=8)
    ops.set_tokens([token])
    with pytest.raises(ValueError, match=r"vocabulary|do not fit"):
        builder.run(lambda: ops.embed(out, table), position)
