"""The cases of all other operations, alone and in the sequences that a device may fuse."""

from functools import partial
from typing import get_args

import numpy as np

from chatui.kernels.ops import Activation
from chatui.kernels.selftest.fixtures import CaseBuilder, normal


def norm(builder: CaseBuilder) -> None:
    size, runs = builder.size(1, 130), builder.pick(1, 3)
    x, weight = builder.buffer(size * runs, builder.pick(1e-3, 1.0, 300.0)), builder.constant(size)
    out = builder.pick(x, builder.buffer(size * runs))
    builder.run(lambda: builder.ops.norm(out, x, weight, 1e-5))


def add_and_norm(builder: CaseBuilder) -> None:
    size, runs = builder.size(2, 600), builder.pick(1, 2)
    x, branch, other = (builder.buffer(size * runs) for _ in range(3))
    addend, weight = builder.pick(branch, branch, builder.constant(size * runs)), builder.constant(size)
    out, normed = builder.pick(x, branch, other), builder.pick(x, x, x, other)

    def step() -> None:
        builder.ops.add(x, addend, 0.7)
        builder.ops.norm(out, normed, weight, 1e-5)

    builder.run(step)


def rotate(builder: CaseBuilder) -> None:
    head_size = 2 * builder.size(1, 70)
    x = builder.buffer(head_size * builder.size(1, 5))
    rope_table = builder.constant(builder.count + 9, builder.pick(head_size, 2 * builder.size(1, head_size // 2)))
    builder.run(lambda: builder.ops.rotate(x, rope_table, head_size), builder.size(0, 9))


def attend(builder: CaseBuilder) -> None:
    ops = builder.ops
    heads, group, size = builder.size(1, 3), builder.pick(1, 3, 4, 7), builder.pick(6, 24, 64, 80, 256)
    earlier, window = builder.pick(0, 2, 3, 5) * 42 + builder.pick(0, 1), builder.pick(0, 0, 1, 5, 100, 129)
    cache = ops.kv_cache(heads, size, earlier + builder.count)
    keys, values = builder.buffer(heads * size), builder.buffer(heads * size)
    queries, out = builder.buffer(heads * group * size, builder.pick(1, 5)), builder.buffer(heads * group * size)
    for position in range(0, earlier, ops.capacity):
        builder.run(lambda: ops.store(cache, keys, values), position, min(ops.capacity, earlier - position))
        builder.refill(keys)
        builder.refill(values)

    def step() -> None:
        ops.store(cache, keys, values)
        ops.attend(out, queries, cache, size**-0.5, window)

    builder.run(step, earlier)


def rotate_and_attend(builder: CaseBuilder) -> None:
    ops, heads, group, size = builder.ops, builder.size(1, 2), builder.pick(1, 2), builder.pick(8, 24, 64)
    joined = builder.buffer(heads * size * (group + 2))
    keys, values, queries = (
        joined[:, : heads * size],
        joined[:, heads * size : 2 * heads * size],
        joined[:, 2 * heads * size :],
    )
    out, cache = builder.buffer(heads * group * size), ops.kv_cache(heads, size, builder.count + 2)
    radians = normal(builder.rng, builder.count + 2, builder.pick(size // 2, size // 4))
    rope_table = ops.constant(np.hstack([np.cos(radians), np.sin(radians)]))
    rotated = builder.pick((queries, keys), (queries, keys), (keys,), (keys, queries))

    def step() -> None:
        for x in rotated:
            ops.rotate(x, rope_table, size)
        ops.store(cache, keys, values)
        ops.attend(out, queries, cache, size**-0.5)

    builder.run(step, 0, 2)
    builder.refill(joined)
    builder.run(step, 2)


def gate(builder: CaseBuilder) -> None:
    width = builder.size(1, 300)
    gates, up = builder.buffer(width, builder.pick(1, 40)), builder.buffer(width, 0.25)
    outs = {name: builder.buffer(width) for name in get_args(Activation)}

    def step() -> None:
        for name, out in outs.items():
            builder.ops.gate(out, gates, up, name)

    builder.run(step)


def elementwise(builder: CaseBuilder) -> None:
    width, ops = builder.pick(builder.size(1, 300), 1100), builder.ops
    x, bias = builder.buffer(width, builder.pick(0.1, 50.0)), builder.constant(width)
    added, biased, scaled, capped, last = (builder.buffer(width) for _ in range(5))

    def step() -> None:
        ops.add(added, x, 0.3)
        ops.add(biased, bias)
        ops.scale(scaled, x, -1.7)
        ops.softcap(capped, x, 30.0)
        ops.take_last(last)

    builder.run(step)


def route_and_combine(builder: CaseBuilder) -> None:
    experts, width, normalize = builder.size(2, 40), builder.size(1, 100), builder.pick(True, False)
    chosen, capacity = builder.size(1, min(experts, 8)), builder.ops.capacity
    logits, choice = builder.buffer(experts), builder.float_buffer(np.zeros((capacity, 2 * chosen)))
    # No two alike, since devices may break a tie differently.
    builder.ops.write(logits, np.array([builder.rng.permutation(experts) / 8 for _ in range(capacity)], np.float32))
    x, out = builder.buffer(chosen * width), builder.buffer(width)

    def step() -> None:
        builder.ops.route(choice, logits, normalize)
        builder.ops.combine(out, x, choice)

    builder.run(step)


def convolve(builder: CaseBuilder) -> None:
    width, count = builder.size(1, 150), builder.size(2, 7)
    activation: Activation = builder.pick("silu", "identity")
    x, taps = builder.buffer(width), builder.constant(count, width)
    out, history = builder.pick(x, builder.buffer(width)), builder.float_buffer(normal(builder.rng, count - 1, width))
    builder.run(lambda: builder.ops.convolve(out, x, taps, history, activation))


def delta_rule(builder: CaseBuilder) -> None:
    key_heads, key_size, size = builder.size(1, 3), builder.size(2, 40), builder.pick(builder.size(1, 80), 128)
    heads = key_heads * builder.size(1, 3)
    qkv = builder.buffer(key_heads * key_size), builder.buffer(key_heads * key_size), builder.buffer(heads * size)
    out, decay, beta_logits = builder.buffer(heads * size), builder.buffer(heads, 8), builder.buffer(heads)
    fixed = {
        "rate": builder.ops.constant((np.exp(normal(builder.rng, heads)) / -8).astype(np.float32)),
        "decay_bias": builder.constant(heads),
        "state": builder.float_buffer(normal(builder.rng, heads * key_size, size)),
    }
    builder.run(partial(builder.ops.delta_rule, out, qkv, decay, beta_logits, key_heads=key_heads, **fixed))


LAYER_CASES = (
    *(norm, add_and_norm, rotate, attend, rotate_and_attend),
    *(gate, elementwise, route_and_combine, convolve, delta_rule),
)
