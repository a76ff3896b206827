"""Seeded, oddly sized uses of every operation. A case runs on any `Ops`, and gives arrays to compare."""

import numpy as np

from chatui.kernels.layouts import AFFINE_BITS, GROUPS, TABLE_BITS, Affine, Dense, Table, to_bfloat16

CAPACITY = 61
FORMATS = [
    *("float32", "float16", "bfloat16", "ternary"),
    *(f"affine{bits}-{group}{offset}" for bits in AFFINE_BITS for group in GROUPS for offset in ("", "-offset")),
    *(f"table{bits}-{group}" for bits in TABLE_BITS for group in (32, 64)),
]


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def random_matrix(rng, form, rows, columns):
    if "float" in form:
        values = normal(rng, rows, columns)
        return Dense(to_bfloat16(values) if form == "bfloat16" else values.astype(form))
    if form == "ternary":
        codes = rng.integers(1, 4, (rows, columns), np.uint8)
        return Affine.pack(codes, None, bits=2, group=64, multiplier=0.37, rounds_per_token=True)
    kind, group, *offset = form.split("-")
    bits, group = int(kind[-1]), int(group)
    codes = rng.integers(0, 1 << bits, (rows, columns), np.uint8)
    scales, offsets = normal(rng, 2, rows, -(-columns // group))
    if kind.startswith("affine"):
        return Affine.pack(codes, scales / (1 << bits), offsets if offset else None, bits=bits, group=group)
    # Already whole numbers, so that a device that rounds centroids to int8 changes nothing.
    centroids = np.sort([*rng.integers(-127, 127, (1 << bits) - 1), 127]).astype(np.float32)
    return Table.pack(codes, scales, bits=bits, group=group, centroids=centroids, multiplier=1 / 64)


class Bench:
    """Hands out buffers between guard columns and above guard rows, and collects all that a case could have written."""

    def __init__(self, ops, seed):
        self.ops, self.rng, self.watched = ops, np.random.default_rng(seed), []
        self.count = int(self.rng.choice([1, 1, 2, 3, 4, 5, 7, 13, 50, CAPACITY - 1]))

    def size(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def buffer(self, width, scale=1.0):
        whole = self.ops.buffer(width + 6)
        self.ops.write(whole, normal(self.rng, CAPACITY, width + 6) * np.float32(scale))
        self.watched.append((whole, CAPACITY))
        return whole[:, 3 : 3 + width]

    def float_buffer(self, values):
        buffer = self.ops.float_buffer(*values.shape)
        self.ops.write(buffer, values.astype(np.float32))
        self.watched.append((buffer, len(values)))
        return buffer

    def constant(self, *shape):
        return self.ops.constant(normal(self.rng, *shape))

    def matrix(self, form, rows, columns):
        return self.ops.matrix(random_matrix(self.rng, form, rows, columns))

    def run(self, operations, position=0, count=None):
        self.ops.record(operations).run(count or self.count, position)


def linear(bench, form):
    columns = bench.pick(bench.size(1, 200), 64, 576)
    x = bench.buffer(columns)
    forms = [form, form, bench.pick(*FORMATS)]
    sizes = [bench.size(1, 150) for _ in forms]
    projections = [(bench.buffer(rows), bench.matrix(f, rows, columns)) for f, rows in zip(forms, sizes, strict=True)]
    bench.run(lambda: bench.ops.linear(x, projections))


def embed(bench, form):
    rows, columns = bench.size(1, 90), bench.size(1, 200)
    out, table = bench.buffer(columns), bench.matrix(form, rows, columns)
    bench.ops.set_tokens([rows - 1, *bench.rng.integers(0, rows, bench.count - 1).tolist()])
    bench.run(lambda: bench.ops.embed(out, table))


def expert_linear(bench, form):
    experts, rows, columns = bench.size(2, 6), bench.pick(32, 96), bench.size(1, 150)
    chosen = bench.size(1, experts)
    numbers = np.array([bench.rng.permutation(experts)[:chosen] for _ in range(CAPACITY)])
    choice = bench.float_buffer(np.hstack([numbers, normal(bench.rng, CAPACITY, chosen)]))
    x, out = bench.buffer(columns * bench.pick(1, chosen)), bench.buffer(chosen * rows)
    matrix = bench.matrix(form, experts * rows, columns)
    bench.run(lambda: bench.ops.expert_linear(out, x, matrix, choice, experts))


def norm(bench):
    size, runs = bench.size(1, 130), bench.pick(1, 3)
    x, weight = bench.buffer(size * runs, bench.pick(1e-3, 1, 300)), bench.constant(size)
    out = bench.pick(x, bench.buffer(size * runs))
    bench.run(lambda: bench.ops.norm(out, x, weight, 1e-5))


def rotate(bench):
    head_size = 2 * bench.size(1, 70)
    x = bench.buffer(head_size * bench.size(1, 5))
    angles = bench.constant(CAPACITY + 9, bench.pick(head_size, 2 * bench.size(1, head_size // 2)))
    bench.run(lambda: bench.ops.rotate(x, angles, head_size), bench.size(0, 9))


def attend(bench):
    heads, group, size = bench.size(1, 3), bench.pick(1, 3, 4, 7), bench.pick(6, 24, 64, 80, 256)
    earlier, window = bench.pick(0, 2, 3, 5) * 42 + bench.pick(0, 1), bench.pick(0, 0, 1, 5, 100, 129)
    cache = bench.ops.kv_cache(heads, size, earlier + bench.count)
    keys, values = bench.buffer(heads * size), bench.buffer(heads * size)
    queries, out = bench.buffer(heads * group * size, bench.pick(1, 5)), bench.buffer(heads * group * size)
    for position in range(0, earlier, CAPACITY):
        bench.run(lambda: bench.ops.store(cache, keys, values), position, min(CAPACITY, earlier - position))
        for buffer in (keys, values):
            bench.ops.write(buffer, normal(bench.rng, CAPACITY, heads * size))

    def step():
        bench.ops.store(cache, keys, values)
        bench.ops.attend(out, queries, cache, size**-0.5, window)

    bench.run(step, earlier)


def gate(bench):
    width = bench.size(1, 300)
    gates, up = bench.buffer(width, bench.pick(1, 60)), bench.buffer(width)
    outs = {name: bench.buffer(width) for name in ("silu", "gelu", "relu2", "sigmoid", "identity")}
    bench.run(lambda: [bench.ops.gate(out, gates, up, name) for name, out in outs.items()])


def elementwise(bench):
    width, ops = bench.size(1, 300), bench.ops
    x, bias = bench.buffer(width, bench.pick(0.1, 50)), bench.constant(width)
    added, biased, scaled, capped, last = (bench.buffer(width) for _ in range(5))

    def step():
        ops.add(added, x, 0.3)
        ops.add(biased, bias)
        ops.scale(scaled, x, -1.7)
        ops.softcap(capped, x, 30.0)
        ops.take_last(last)

    bench.run(step)


def route_and_combine(bench):
    experts, width, normalize = bench.size(2, 40), bench.size(1, 100), bench.pick(True, False)
    chosen = bench.size(1, min(experts, 8))
    logits, choice = bench.buffer(experts), bench.float_buffer(np.zeros((CAPACITY, 2 * chosen)))
    x, out = bench.buffer(chosen * width), bench.buffer(width)
    bench.run(lambda: (bench.ops.route(choice, logits, normalize), bench.ops.combine(out, x, choice)))


def convolve(bench):
    width, count, activation = bench.size(1, 150), bench.size(2, 7), bench.pick("silu", "identity")
    x, taps = bench.buffer(width), bench.constant(count, width)
    out, history = bench.pick(x, bench.buffer(width)), bench.float_buffer(normal(bench.rng, count - 1, width))
    bench.run(lambda: bench.ops.convolve(out, x, taps, history, activation))


def delta_rule(bench):
    key_heads, key_size, size = bench.size(1, 3), bench.size(2, 40), bench.pick(bench.size(1, 80), 128)
    heads = key_heads * bench.size(1, 3)
    qkv = bench.buffer(key_heads * key_size), bench.buffer(key_heads * key_size), bench.buffer(heads * size)
    out, decay, strength = bench.buffer(heads * size), bench.buffer(heads, 8), bench.buffer(heads)
    fixed = {
        "rate": bench.ops.constant(-np.exp(normal(bench.rng, heads)) / 8),
        "decay_bias": bench.constant(heads),
        "state": bench.float_buffer(normal(bench.rng, heads * key_size, size)),
    }
    bench.run(lambda: bench.ops.delta_rule(out, qkv, decay, strength, key_heads=key_heads, **fixed))


MATRIX_CASES = (linear, embed, expert_linear)
OTHER_CASES = (norm, rotate, attend, gate, elementwise, route_and_combine, convolve, delta_rule)


def variants(case, repeats):
    """(seed, arguments) for a case: every format `repeats` times, or about as many runs in all."""
    arguments = [(form,) for form in FORMATS] if case in MATRIX_CASES else [()] * 20
    return list(enumerate(arguments * repeats))


def run_case(case, ops, seed, arguments):
    bench = Bench(ops, seed)
    case(bench, *arguments)
    return [ops.read(buffer, rows).copy() for buffer, rows in bench.watched]


def assert_close(found, expected, tolerance, label):
    """Relative to each array's largest value, as a sum's rounding follows its terms and not its result."""
    for ours, truth in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, truth, rtol=0, atol=tolerance * np.abs(truth).max(), err_msg=label)
