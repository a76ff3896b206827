"""The cases of all other operations, alone and in the sequences that a device may fuse."""

from functools import partial
from typing import get_args

import numpy as np

from chatui.kernels.ops import Activation
from chatui.kernels.selftest.fixtures import Bench, normal


def norm(bench: Bench) -> None:
    size, runs = bench.size(1, 130), bench.pick(1, 3)
    x, weight = bench.buffer(size * runs, bench.pick(1e-3, 1.0, 300.0)), bench.constant(size)
    out = bench.pick(x, bench.buffer(size * runs))
    bench.run(lambda: bench.ops.norm(out, x, weight, 1e-5))


def add_and_norm(bench: Bench) -> None:
    size, runs = bench.size(2, 600), bench.pick(1, 2)
    x, branch, other = (bench.buffer(size * runs) for _ in range(3))
    addend, weight = bench.pick(branch, branch, bench.constant(size * runs)), bench.constant(size)
    out, normed = bench.pick(x, branch, other), bench.pick(x, x, x, other)

    def step() -> None:
        bench.ops.add(x, addend, 0.7)
        bench.ops.norm(out, normed, weight, 1e-5)

    bench.run(step)


def rotate(bench: Bench) -> None:
    head_size = 2 * bench.size(1, 70)
    x = bench.buffer(head_size * bench.size(1, 5))
    angles = bench.constant(bench.count + 9, bench.pick(head_size, 2 * bench.size(1, head_size // 2)))
    bench.run(lambda: bench.ops.rotate(x, angles, head_size), bench.size(0, 9))


def attend(bench: Bench) -> None:
    ops = bench.ops
    heads, group, size = bench.size(1, 3), bench.pick(1, 3, 4, 7), bench.pick(6, 24, 64, 80, 256)
    earlier, window = bench.pick(0, 2, 3, 5) * 42 + bench.pick(0, 1), bench.pick(0, 0, 1, 5, 100, 129)
    cache = ops.kv_cache(heads, size, earlier + bench.count)
    keys, values = bench.buffer(heads * size), bench.buffer(heads * size)
    queries, out = bench.buffer(heads * group * size, bench.pick(1, 5)), bench.buffer(heads * group * size)
    for position in range(0, earlier, ops.capacity):
        bench.run(lambda: ops.store(cache, keys, values), position, min(ops.capacity, earlier - position))
        bench.refill(keys)
        bench.refill(values)

    def step() -> None:
        ops.store(cache, keys, values)
        ops.attend(out, queries, cache, size**-0.5, window)

    bench.run(step, earlier)


def rotate_and_attend(bench: Bench) -> None:
    ops, heads, group, size = bench.ops, bench.size(1, 2), bench.pick(1, 2), bench.pick(8, 24, 64)
    joined = bench.buffer(heads * size * (group + 2))
    keys, values, queries = (
        joined[:, : heads * size],
        joined[:, heads * size : 2 * heads * size],
        joined[:, 2 * heads * size :],
    )
    out, cache = bench.buffer(heads * group * size), ops.kv_cache(heads, size, bench.count + 2)
    radians = normal(bench.rng, bench.count + 2, bench.pick(size // 2, size // 4))
    angles = ops.constant(np.hstack([np.cos(radians), np.sin(radians)]))
    rotated = bench.pick((queries, keys), (queries, keys), (keys,), (keys, queries))

    def step() -> None:
        for x in rotated:
            ops.rotate(x, angles, size)
        ops.store(cache, keys, values)
        ops.attend(out, queries, cache, size**-0.5)

    bench.run(step, 0, 2)
    bench.refill(joined)
    bench.run(step, 2)


def gate(bench: Bench) -> None:
    width = bench.size(1, 300)
    gates, up = bench.buffer(width, bench.pick(1, 40)), bench.buffer(width, 0.25)
    outs = {name: bench.buffer(width) for name in get_args(Activation)}

    def step() -> None:
        for name, out in outs.items():
            bench.ops.gate(out, gates, up, name)

    bench.run(step)


def elementwise(bench: Bench) -> None:
    width, ops = bench.pick(bench.size(1, 300), 1100), bench.ops
    x, bias = bench.buffer(width, bench.pick(0.1, 50.0)), bench.constant(width)
    added, biased, scaled, capped, last = (bench.buffer(width) for _ in range(5))

    def step() -> None:
        ops.add(added, x, 0.3)
        ops.add(biased, bias)
        ops.scale(scaled, x, -1.7)
        ops.softcap(capped, x, 30.0)
        ops.take_last(last)

    bench.run(step)


def route_and_combine(bench: Bench) -> None:
    experts, width, normalize = bench.size(2, 40), bench.size(1, 100), bench.pick(True, False)
    chosen, capacity = bench.size(1, min(experts, 8)), bench.ops.capacity
    logits, choice = bench.buffer(experts), bench.float_buffer(np.zeros((capacity, 2 * chosen)))
    # No two alike, since devices may break a tie differently.
    bench.ops.write(logits, np.array([bench.rng.permutation(experts) / 8 for _ in range(capacity)], np.float32))
    x, out = bench.buffer(chosen * width), bench.buffer(width)

    def step() -> None:
        bench.ops.route(choice, logits, normalize)
        bench.ops.combine(out, x, choice)

    bench.run(step)


def convolve(bench: Bench) -> None:
    width, count = bench.size(1, 150), bench.size(2, 7)
    activation: Activation = bench.pick("silu", "identity")
    x, taps = bench.buffer(width), bench.constant(count, width)
    out, history = bench.pick(x, bench.buffer(width)), bench.float_buffer(normal(bench.rng, count - 1, width))
    bench.run(lambda: bench.ops.convolve(out, x, taps, history, activation))


def delta_rule(bench: Bench) -> None:
    key_heads, key_size, size = bench.size(1, 3), bench.size(2, 40), bench.pick(bench.size(1, 80), 128)
    heads = key_heads * bench.size(1, 3)
    qkv = bench.buffer(key_heads * key_size), bench.buffer(key_heads * key_size), bench.buffer(heads * size)
    out, decay, strength = bench.buffer(heads * size), bench.buffer(heads, 8), bench.buffer(heads)
    fixed = {
        "rate": bench.ops.constant((np.exp(normal(bench.rng, heads)) / -8).astype(np.float32)),
        "decay_bias": bench.constant(heads),
        "state": bench.float_buffer(normal(bench.rng, heads * key_size, size)),
    }
    bench.run(partial(bench.ops.delta_rule, out, qkv, decay, strength, key_heads=key_heads, **fixed))


LAYER_CASES = (
    *(norm, add_and_norm, rotate, attend, rotate_and_attend),
    *(gate, elementwise, route_and_combine, convolve, delta_rule),
)
