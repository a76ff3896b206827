"""Each Triton kernel against its reference: on a GPU, real or emulated, otherwise under the interpreter."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton", reason="Triton installs on Linux only")

from chatui.kernels.cache_spec import NO_PAGE, PAGE_TOKENS, CacheSpec
from chatui.kernels.cuda import LONG_STEP, inputs, products
from chatui.kernels.cuda.ops import TritonOps
from chatui.kernels.ops import Chunk
from chatui.kernels.reference.ops import TorchOps
from chatui.kernels.selftest import caches, layers, matrices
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
    *(Trial(case, 2, seed) for case in (layers.add_and_norm, caches.rotate_and_attend) for seed in range(7, 13)),
]


def triton_ops(capacity, precision="float32"):
    return TritonOps(capacity, TRITON_DEVICE, getattr(torch, precision))


@pytest.mark.parametrize("trial", TRIALS, ids=str)
def test_kernel_matches_its_reference(trial):
    for precision in [PRECISIONS[trial.seed % 2]] if INTERPRETING else PRECISIONS:
        assert trial.error(triton_ops(trial.capacity, precision), TorchOps(trial.capacity)) <= trial.tolerance(
            precision
        )


def filled_cache(builder, spec, pages):
    """With random entries, written by the device's own `store`."""
    ops, width = builder.ops, spec.heads * spec.head_size
    cache, keys, values = ops.kv_cache(spec), builder.buffer(width), builder.buffer(width)
    cache.grow(pages)
    builder.run(lambda: ops.store(cache, keys, values), [Chunk(PAGE_TOKENS, 0, {spec.window: [0]})])
    for page in range(1, pages):
        cache.copy(0, page)
    return cache


def test_attention_merges_as_many_splits_as_a_large_gpu_gets():
    def deep(builder):
        ops, size, length = builder.ops, 80, 2200
        cache, table = filled_cache(builder, CacheSpec(1, size), 18), {0: range(17, -1, -1)}
        keys, queries, out = (builder.buffer(size) for _ in range(3))
        for position in (300, 1100, 2000):  # So that no two splits are alike.
            builder.refill(keys, 2)
            builder.run(lambda: ops.store(cache, keys, keys), [Chunk(1, position, table)])
        builder.run(lambda: ops.attend(out, queries, cache, 1.0), [Chunk(1, length - 1, table)])

    ops = triton_ops(PAGE_TOKENS)
    ops.sm_count = 132
    assert Trial(deep, 1, 1).error(ops, TorchOps(PAGE_TOKENS)) <= TOLERANCES["float32"]


def test_more_short_rows_than_a_graph_takes_attend_beside_a_long_chunk():
    def crowd(builder):
        ops, size = builder.ops, 16
        cache, queries, out = filled_cache(builder, CacheSpec(1, size), 1), builder.buffer(size), builder.buffer(size)
        chunks = [Chunk(tokens, 9 * index, {0: [0]}) for index, tokens in enumerate((7, 1, 20, 9, 2))]
        builder.run(lambda: ops.attend(out, queries, cache, 0.25), chunks)

    assert Trial(crowd, 1, 1).error(triton_ops(PAGE_TOKENS), TorchOps(PAGE_TOKENS)) <= TOLERANCES["float32"]


@pytest.mark.parametrize("move", ["grow", "shrink", "long table"])
def test_a_step_follows_memory_that_has_moved_since_its_capture(move):
    def moving(builder):
        ops, size = builder.ops, 16
        cache, x, out = filled_cache(builder, CacheSpec(1, size, 50), 4), builder.buffer(size), builder.buffer(size)
        step = ops.record(lambda: ops.attend(out, x, cache, 0.25))
        step.run([Chunk(1, 5, {50: [1]})])
        position = 130
        if move == "long table":
            position += inputs.FIRST_TABLE_ENTRIES * 2 * PAGE_TOKENS
        else:
            getattr(cache, move)(8 if move == "grow" else 2)
            cache.clear(1)
        step.run([Chunk(1, position, {50: [NO_PAGE] * (position // PAGE_TOKENS - 1) + [0, 1]})])

    assert Trial(moving, 1, 1).error(triton_ops(PAGE_TOKENS), TorchOps(PAGE_TOKENS)) <= TOLERANCES["float32"]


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
    ops.record(lambda: ops.route(choice, logits, True)).run([Chunk(1)])
    numbers, weights = np.split(ops.read(choice, 1)[0], 2)
    assert numbers.tolist() == [0, 1, 2]
    assert np.isnan(weights).all()


@pytest.mark.parametrize(
    ("token", "chunks", "fault"),
    [
        (10, [Chunk(1, 0, {0: [0]})], "vocabulary"),
        (-1, [Chunk(1, 0, {0: [0]})], "vocabulary"),
        (0, [], "do not fit buffers"),
        (0, [Chunk(5, 0, {0: [0]})], "do not fit buffers"),
        (0, [Chunk(1, -1, {0: [0]})], "at position -1"),
        (0, [Chunk(1, 0, {0: [0]}, outputs=2)], "2 outputs"),
        (0, [Chunk(2, PAGE_TOKENS - 1, {0: [0]})], "do not fit a table"),
        (0, [Chunk(1, 0, {7: [0]})], "do not fit a table"),
        (0, [Chunk(1, 0, {0: [2]})], "page is outside"),
        (0, [Chunk(1, PAGE_TOKENS, {0: [NO_PAGE, 0]})], "page is outside"),
        (0, [Chunk(1, 0, {0: [0]}, state_slot=2)], "slot is outside"),
        (0, [Chunk(1, 0, {0: [0]}), Chunk(1, 0, {0: [1]})], "share a state slot"),
    ],
)
def test_a_step_that_would_leave_its_memory_is_refused(token, chunks, fault):
    builder = CaseBuilder(ops := triton_ops(4), 0)
    x, table, taps = builder.buffer(8), builder.matrix("float32", 10, 8), builder.constant(2, 8)
    cache, history = ops.kv_cache(CacheSpec(1, 8)), ops.recurrent_state(1, 8)
    cache.grow(2)
    history.grow(2)
    step = ops.record(
        lambda: (ops.embed(x, table), ops.store(cache, x, x), ops.convolve(x, x, taps, taps[0], history, "silu"))
    )
    ops.set_tokens([token])
    with pytest.raises(ValueError, match=fault):
        step.run(chunks)
