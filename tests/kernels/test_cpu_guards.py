"""What must be refused before C sees it, and what must survive the trip through it."""

import time

import numpy as np
import pytest

from chatui.kernels import cpu
from chatui.kernels.cpu.ops import CpuOps
from chatui.kernels.cpu.program import Program
from chatui.kernels.cpu.runtime import Runtime
from chatui.kernels.effects import EFFECTS
from chatui.kernels.layouts import Affine, Dense
from chatui.kernels.ops import MAX_HEAD_SIZE

ONES = np.ones((32, 64), np.float32)


@pytest.fixture
def ops():
    return CpuOps(8, Runtime(2))


WRONG_RECORDS = {
    "narrow output": lambda ops: ops.linear(ops.buffer(64), [(ops.buffer(31), ops.matrix(Dense(ONES)))]),
    "narrow input": lambda ops: ops.linear(ops.buffer(63), [(ops.buffer(32), ops.matrix(Dense(ONES)))]),
    "strided columns": lambda ops: ops.scale(ops.buffer(8)[:, ::2], ops.buffer(4), 1.0),
    "float64": lambda ops: ops.scale(np.zeros((8, 4)), ops.buffer(4), 1.0),
    "norm size": lambda ops: ops.norm(ops.buffer(10), ops.buffer(10), ops.constant(np.ones(4)), 1e-5),
    "short bias": lambda ops: ops.add(ops.buffer(10), ops.constant(np.ones(9))),
    "wide RoPE table": lambda ops: ops.rotate(ops.buffer(8), ops.constant(np.ones((8, 10))), 8),
    "odd RoPE table": lambda ops: ops.rotate(ops.buffer(8), ops.constant(np.ones((8, 3))), 8),
    "part of a head": lambda ops: ops.rotate(ops.buffer(12), ops.constant(np.ones((8, 8))), 8),
    "negative window": lambda ops: ops.attend(ops.buffer(16), ops.buffer(16), ops.kv_cache(2, 8, 8), 1.0, -1),
    "keys": lambda ops: ops.store(ops.kv_cache(2, 8, 8), ops.buffer(8), ops.buffer(16)),
    "query heads": lambda ops: ops.attend(ops.buffer(24), ops.buffer(24), ops.kv_cache(2, 8, 8), 1.0),
    "huge head": lambda ops: ops.kv_cache(1, 514, 8),
    "too many choices": lambda ops: ops.route(ops.buffer(6), ops.buffer(2), True),
    "expert rows": lambda ops: ops.expert_linear(
        ops.buffer(16), ops.buffer(64), ops.matrix(Dense(ONES)), ops.buffer(2), 2
    ),
    "history": lambda ops: ops.convolve(*[ops.buffer(64)] * 2, ops.constant(ONES), ops.float_buffer(30, 64), "silu"),
}


@pytest.mark.parametrize("name", WRONG_RECORDS)
def test_wrong_shapes_are_refused(ops, name):
    with pytest.raises(ValueError):
        ops.record(lambda: WRONG_RECORDS[name](ops))


def test_a_record_that_differs_from_its_struct_is_refused():
    with pytest.raises(ValueError, match="read_through has 2 fields, not 3"):
        Program().add("read_through", ONES, 64, 0)


def test_the_c_kernels_have_every_operation_and_take_the_widest_head(ops):
    assert set(EFFECTS) <= set(cpu._runtime.OPERATIONS)
    assert ops.kv_cache(1, MAX_HEAD_SIZE, 8).head_size == MAX_HEAD_SIZE


@pytest.mark.parametrize(("count", "position"), [(0, 0), (9, 0), (1, -1), (2, 19), (1, 20)])
def test_steps_outside_the_buffers_or_the_cache_are_refused(ops, count, position):
    step = ops.record(lambda: ops.store(ops.kv_cache(1, 4, 20), ops.buffer(4), ops.buffer(4)))
    step.run(8, 12)
    with pytest.raises(ValueError):
        step.run(count, position)


@pytest.mark.parametrize("token", [-1, 32])
def test_tokens_outside_the_table_are_refused(ops, token):
    step = ops.record(lambda: ops.embed(ops.buffer(64), ops.matrix(Dense(ONES))))
    with pytest.raises(ValueError):
        ops.set_tokens([0, token])
        step.run(2, 0)


def multiply(instruction_set, matrix, inputs):
    ops = CpuOps(len(inputs), Runtime(1, instruction_set))
    x, out = ops.buffer(matrix.columns), ops.buffer(matrix.rows)
    ops.write(x, inputs)
    ops.record(lambda: ops.linear(x, [(out, ops.matrix(matrix))])).run(len(inputs), 0)
    return out


@pytest.mark.parametrize("instruction_set", cpu.instruction_sets())
@pytest.mark.parametrize("bits", [2, 4, 5, 6, 8])
def test_the_largest_products_do_not_saturate(instruction_set, bits):
    codes = np.array([[0] * 64, [(1 << bits) - 1] * 64], np.uint8)
    matrix = Affine.pack(codes, np.ones((2, 2)), bits=bits, group=32)
    inputs = np.array([[127] * 64, [-127] * 64], np.float32)
    assert (multiply(instruction_set, matrix, inputs) == inputs @ matrix.expand().T).all()


@pytest.mark.parametrize("instruction_set", cpu.instruction_sets())
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_rounding_activations_does_not_hide_a_nan(instruction_set, poison):
    matrix = Affine.pack(np.full((4, 64), 9, np.uint8), np.ones((4, 2)), bits=4, group=32)
    inputs = np.zeros((2, 64), np.float32)
    inputs[0, 40] = poison
    out = multiply(instruction_set, matrix, inputs)
    assert np.isnan(out[0]).all() and (out[1] == 0).all()


def test_idle_threads_sleep_and_wake_again():
    ops = CpuOps(8, Runtime(4))
    x = ops.buffer(20_000)
    step = ops.record(lambda: ops.add(x, ops.constant(np.ones(20_000))))
    step.run(8, 0)
    time.sleep(0.3)
    before = time.process_time()
    time.sleep(0.5)
    assert time.process_time() - before < 0.1  # Three spinning threads would use at least 0.5.
    step.run(8, 0)
    assert (x == 2).all()
