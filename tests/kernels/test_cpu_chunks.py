"""A token's result is the same to the last bit, whatever the other chunks, the chunking, the pages or the threads."""

import numpy as np
import pytest

from chatui.kernels import cpu
from chatui.kernels.cache_spec import NO_PAGE, CacheSpec, first_visible_page, pages_for
from chatui.kernels.cpu.ops import CpuOps
from chatui.kernels.cpu.runtime import Runtime
from chatui.kernels.ops import Chunk

CAPACITY = 96
each_set = pytest.mark.parametrize("instruction_set", cpu.instruction_sets())


def add_nan_block(pool, block):
    pool.grow(block + 1)
    pool.load(block, np.full_like(pool.save(block), 0xFF))


class Attention:
    """Two layers with different windows. Pages are taken as they are needed, and are full of NaN."""

    def __init__(self, ops, head_size, int8):
        self.caches = {window: ops.kv_cache(CacheSpec(2, head_size, window, int8)) for window in (0, 150)}
        self.x, self.out = ops.buffer(10 * head_size), ops.buffer(12 * head_size)
        queries, keys, values = np.split(self.x, [6 * head_size, 8 * head_size], axis=1)

        def forward():
            for cache, out in zip(self.caches.values(), np.split(self.out, 2, axis=1), strict=True):
                ops.store(cache, keys, values)
                ops.attend(out, queries, cache, head_size**-0.5)

        self.step = ops.record(forward)
        self.tables, self.pages_taken = {}, 0

    def chunk(self, sequence, position, tokens):
        tables = self.tables.setdefault(sequence, {window: [] for window in self.caches})
        for window, table in tables.items():
            while len(table) < pages_for(position + tokens):
                add_nan_block(self.caches[window], self.pages_taken)
                table.append(self.pages_taken)
                self.pages_taken += 1
            hidden = first_visible_page(position, window)
            table[:hidden] = [NO_PAGE] * hidden
        return Chunk(tokens, position, tables)


class DeltaNet:
    def __init__(self, ops):
        self.states = ops.recurrent_state(3, 152), ops.recurrent_state(4 * 18, 20)
        self.x, self.out, mixed = ops.buffer(160), ops.buffer(80), ops.buffer(152)
        taps = ops.constant(np.random.default_rng(0).standard_normal((4, 152)))
        qkv, gates = np.split(mixed, [36, 72], axis=1), (self.x[:, 152:156], self.x[:, 156:])
        constants = {"rate": ops.constant(np.full(4, -0.1)), "decay_bias": ops.constant(np.zeros(4))}

        def forward():
            ops.convolve(mixed, self.x[:, :152], taps, taps[0], self.states[0], "silu")
            ops.delta_rule(self.out, qkv, *gates, **constants, state=self.states[1], key_heads=2)

        self.step = ops.record(forward)

    def chunk(self, sequence, position, tokens):
        for state in self.states if position == 0 else ():
            state.grow(sequence + 1)
            state.clear(sequence)
        return Chunk(tokens, position, state_slot=sequence)


def run_sequences(layer, inputs, random):
    """Reads all the sequences in random chunks and random company, and gives each one's outputs."""
    outputs = [[] for _ in inputs]
    while waiting := [i for i, rows in enumerate(inputs) if len(outputs[i]) < len(rows)]:
        members = random.permutation(waiting)[: random.integers(1, len(waiting) + 1)].tolist()
        pieces = [inputs[i][len(outputs[i]) :][: random.choice([1, 1, 2, 8, 9, 24])] for i in members]
        chunks = [layer.chunk(i, len(outputs[i]), len(piece)) for i, piece in zip(members, pieces, strict=True)]
        layer.x[: sum(map(len, pieces))] = np.concatenate(pieces)
        layer.step.run(chunks)
        rows = iter(layer.out.copy())
        for i, chunk in zip(members, chunks, strict=True):
            outputs[i] += [next(rows) for _ in range(chunk.tokens)]
    return [np.array(rows) for rows in outputs]


def check_company(make_layer, instruction_set):
    def layer(threads):
        return make_layer(CpuOps(CAPACITY, Runtime(threads, instruction_set)))

    random = np.random.default_rng(1)
    width = layer(1).x.shape[1]
    inputs = [random.standard_normal((length, width), np.float32) for length in (450, 257, 128, 5)]
    for rows, together in zip(inputs, run_sequences(layer(3), inputs, random), strict=True):
        (alone,) = run_sequences(layer(1), [rows], random)
        assert np.isfinite(alone).all()
        assert alone.tobytes() == together.tobytes()


@each_set
@pytest.mark.parametrize("head_size", [6, 64, 80])
@pytest.mark.parametrize("int8", [False, True])
def test_attention_is_the_same_in_any_company(instruction_set, head_size, int8):
    check_company(lambda ops: Attention(ops, head_size, int8), instruction_set)


@each_set
def test_recurrent_layers_are_the_same_in_any_company(instruction_set):
    check_company(DeltaNet, instruction_set)


@each_set
@pytest.mark.parametrize("head_size", [3, 6, 24, 64, 80, 256, 576])
def test_the_int8_cache_is_close_to_the_float_cache_despite_an_outlier(instruction_set, head_size):
    inputs = np.random.default_rng(2).standard_normal((200, 10 * head_size), np.float32)
    inputs[:, 8 * head_size :: head_size] += 10
    ops = CpuOps(CAPACITY, Runtime(2, instruction_set))
    (exact,), (rounded,) = (
        run_sequences(Attention(ops, head_size, int8), [inputs], np.random.default_rng(3)) for int8 in (False, True)
    )
    assert 0 < np.linalg.norm(rounded - exact) < 0.01 * np.linalg.norm(exact)


@each_set
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("column", [6 * 16, 8 * 16], ids=["key", "value"])
def test_the_int8_cache_does_not_hide_a_nan(instruction_set, poison, column):
    layer = Attention(CpuOps(CAPACITY, Runtime(1, instruction_set)), 16, int8=True)
    layer.x[0] = 1
    layer.x[0, column] = poison
    layer.step.run([layer.chunk(0, 0, 1)])
    assert np.isnan(layer.out[0, :48]).all() and np.isfinite(layer.out[0, 48:96]).all()
