"""What must be refused before C sees it, and what must survive the trip through it."""

import time

import numpy as np
import psutil
import pytest

from chatui.kernels import cpu
from chatui.kernels.cache_spec import NO_PAGE, PAGE_TOKENS, CacheSpec
from chatui.kernels.cpu.ops import CpuOps
from chatui.kernels.cpu.program import Program
from chatui.kernels.cpu.runtime import Runtime
from chatui.kernels.effects import EFFECTS
from chatui.kernels.layouts import Affine, Dense
from chatui.kernels.ops import MAX_HEAD_SIZE, Chunk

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
    "negative window": lambda ops: ops.kv_cache(CacheSpec(2, 8, window=-1)),
    "keys": lambda ops: ops.store(ops.kv_cache(CacheSpec(2, 8)), ops.buffer(8), ops.buffer(16)),
    "query heads": lambda ops: ops.attend(ops.buffer(24), ops.buffer(24), ops.kv_cache(CacheSpec(2, 8)), 1.0),
    "huge head": lambda ops: ops.kv_cache(CacheSpec(1, MAX_HEAD_SIZE + 2)),
    "no heads": lambda ops: ops.kv_cache(CacheSpec(0, 8)),
    "state for a cache": lambda ops: ops.store(ops.recurrent_state(2, 8), ops.buffer(16), ops.buffer(16)),
    "buffer for a state": lambda ops: ops.convolve(
        *[ops.buffer(64)] * 2, ONES, ONES[0], ops.float_buffer(31, 64), "silu"
    ),
    "gather in place": lambda ops: ops.gather(*[ops.buffer(8)] * 2),
    "narrow gather": lambda ops: ops.gather(ops.buffer(7), ops.buffer(8)),
    "too many choices": lambda ops: ops.route(ops.buffer(6), ops.buffer(2), True),
    "short router bias": lambda ops: ops.route(ops.buffer(2), ops.buffer(8), True, ops.constant(np.ones(7))),
    "few sinks": lambda ops: ops.attend(
        ops.buffer(16), ops.buffer(16), ops.kv_cache(CacheSpec(2, 8)), 1.0, sinks=ops.constant(np.ones(1))
    ),
    "groups of a norm": lambda ops: ops.norm(ops.buffer(12), ops.buffer(12), ops.constant(np.ones((2, 4))), 1e-5),
    "uneven gate": lambda ops: ops.gate(ops.buffer(8), ops.buffer(3), ops.buffer(8), "silu"),
    "offset past a head": lambda ops: ops.copy_heads(ops.buffer(8), ops.buffer(4), 2, offset=4),
    "expert bias": lambda ops: ops.add_expert_bias(ops.buffer(63), ONES, ops.buffer(2)),
    "small scan state": lambda ops: ops.selective_scan(
        ops.buffer(16),
        (ops.buffer(16), ops.buffer(4), ops.buffer(4)),
        ops.buffer(2),
        head_constants=(ONES[0, :2],) * 3,
        state=ops.recurrent_state(7, 8),
        groups=1,
    ),
    "expert rows": lambda ops: ops.expert_linear(
        ops.buffer(16), ops.buffer(64), ops.matrix(Dense(ONES)), ops.buffer(2), 2
    ),
    "history": lambda ops: ops.convolve(*[ops.buffer(64)] * 2, ONES, ONES[0], ops.recurrent_state(30, 64), "silu"),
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
    assert ops.kv_cache(CacheSpec(1, MAX_HEAD_SIZE)).spec.head_size == MAX_HEAD_SIZE
    assert cpu._runtime.PAGE_TOKENS == PAGE_TOKENS


TABLES = {0: [1, 0], 4: [NO_PAGE, 0]}
GOOD = Chunk(2, 200, TABLES, state_slot=1, outputs=2)
WRONG_STEPS = {
    "a step of 0 tokens": [],
    "at least one token": [GOOD._replace(tokens=0)],
    "a step of 9 tokens": [GOOD, Chunk(7, 200, TABLES)],
    "position -1": [GOOD._replace(position=-1)],
    "3 entries for window 0, not 2": [GOOD._replace(position=255)],
    "2 entries for window 4, not 0": [GOOD._replace(page_tables={0: [1, 0]})],
    "no page -1": [GOOD._replace(position=130)],
    "no page 2 in a pool of 2": [GOOD, Chunk(1, 0, {0: [2], 4: [0]})],
    "no page 1 in a pool of 1": [GOOD._replace(page_tables={0: [1, 0], 4: [0, 1]})],
    "no state slot 2": [GOOD._replace(state_slot=2)],
    "no state slot -1": [GOOD._replace(state_slot=-1)],
    "share a state slot": [GOOD, GOOD._replace(outputs=0)],
    "cannot have 3 outputs": [GOOD._replace(outputs=3)],
    "cannot have -1 outputs": [GOOD._replace(outputs=-1)],
    "3 outputs do not fit": [GOOD, Chunk(1, 200, TABLES, outputs=1)],
}


@pytest.mark.parametrize("message", WRONG_STEPS)
def test_steps_outside_the_buffers_or_the_pools_are_refused(ops, message):
    caches = [ops.kv_cache(CacheSpec(1, 4, window)) for window in (0, 0, 4)]
    x, history = ops.buffer(4), ops.recurrent_state(1, 4)

    def forward():
        for cache in caches:
            ops.store(cache, x, x)
        ops.convolve(x, x, ops.constant(np.ones((2, 4))), ops.constant(np.ones(4)), history, "silu")
        ops.gather(ops.float_buffer(2, 4), x)

    step = ops.record(forward)
    for pool, blocks in zip([*caches, history], (3, 2, 1, 2), strict=True):
        pool.grow(blocks)
    step.run([GOOD, Chunk(6, 250, TABLES)])
    with pytest.raises(ValueError, match=message):
        step.run(WRONG_STEPS[message])


@pytest.mark.parametrize("block", [-1, 2])
def test_blocks_outside_a_pool_are_refused(ops, block):
    pool = ops.recurrent_state(1, 4)
    pool.grow(2)
    saved = pool.save(0)
    for method, arguments in {"clear": [block], "save": [block], "load": [block, saved], "copy": [0, block]}.items():
        with pytest.raises(ValueError, match=f"no block {block} in a pool of 2"):
            getattr(pool, method)(*arguments)
    with pytest.raises(ValueError, match="1 bytes, not 16"):
        pool.load(0, saved[:1])


@pytest.mark.parametrize("blocks", [1 << 40, 1 << 60])
def test_a_pool_that_cannot_grow_stays_as_it_was(ops, blocks):
    pool = ops.recurrent_state(1024, 1024)
    pool.grow(1)
    pool.load(0, np.full(4 << 20, 7, np.uint8))
    with pytest.raises(MemoryError):
        pool.grow(blocks)
    assert len(pool.blocks) == 1 and (pool.save(0) == 7).all()


def test_growing_moves_nothing_and_touches_nothing(ops):
    cache = ops.kv_cache(CacheSpec(8, 128))
    cache.grow(1)
    first, before = cache.addresses[0], psutil.Process().memory_info().rss
    cache.grow(512)  # 256 MiB
    assert cache.addresses[0] == first
    assert psutil.Process().memory_info().rss - before < 16 << 20


def test_shrinking_gives_memory_back_and_keeps_the_first_blocks(ops):
    x, cache = ops.buffer(8 * 112), ops.kv_cache(CacheSpec(8, 112, int8=True))
    step = ops.record(lambda: ops.store(cache, x, x))
    cache.grow(256)
    cache.grow(512)
    for page in range(512):
        cache.load(page, np.full(cache.block_bytes, 7, np.uint8))
    before = psutil.Process().memory_info().rss
    cache.shrink(3)
    assert before - psutil.Process().memory_info().rss > 480 * cache.block_bytes
    with pytest.raises(ValueError, match="no page 3 in a pool of 3"):
        step.run([Chunk(1, 0, {0: [3]})])
    cache.grow(4)
    step.run([Chunk(1, 0, {0: [3]})])
    assert all((cache.save(page) == 7).all() for page in range(3)) and cache.save(3).any()


@pytest.mark.parametrize("int8", [False, True])
def test_a_page_costs_what_the_planner_counts(ops, int8):
    spec = CacheSpec(5, 64, int8=int8)
    assert ops.kv_cache(spec).block_bytes == PAGE_TOKENS * spec.token_bytes(bf16=True)


@pytest.mark.parametrize("token", [-1, 32])
def test_tokens_outside_the_table_are_refused(ops, token):
    step = ops.record(lambda: ops.embed(ops.buffer(64), ops.matrix(Dense(ONES))))
    with pytest.raises(ValueError):
        ops.set_tokens([0, token])
        step.run([Chunk(2)])


def multiply(instruction_set, matrix, inputs):
    ops = CpuOps(len(inputs), Runtime(1, instruction_set))
    x, out = ops.buffer(matrix.columns), ops.buffer(matrix.rows)
    ops.write(x, inputs)
    ops.record(lambda: ops.linear(x, [(out, ops.matrix(matrix))])).run([Chunk(len(inputs))])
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
    step.run([Chunk(8)])
    time.sleep(0.3)
    before = time.process_time()
    time.sleep(0.5)
    assert time.process_time() - before < 0.1  # Three spinning threads would use at least 0.5.
    step.run([Chunk(8)])
    assert (x == 2).all()
