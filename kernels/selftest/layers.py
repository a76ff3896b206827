"""The cases of all other operations, alone and in the sequences that a device may fuse."""

from collections.abc import Callable
from typing import get_args

import numpy as np

from chatui.kernels.ops import Activation, Buffer, Chunk, RecurrentState
from chatui.kernels.selftest.caches import CACHE_CASES
from chatui.kernels.selftest.fixtures import STATE_SLOTS, CaseBuilder, normal


def norm(builder: CaseBuilder) -> None:
    size, runs = builder.size(1, 130), builder.pick(1, 3)
    x, weight = builder.buffer(size * runs, builder.pick(1e-3, 1.0, 300.0)), builder.constant(size)
    out = builder.pick(x, builder.buffer(size * runs))
    builder.run(lambda: builder.ops.norm(out, x, weight, 1e-5))


def group_norm(builder: CaseBuilder) -> None:
    size, groups = builder.size(1, 130), builder.size(2, 4)
    x, weight = builder.buffer(size * groups), builder.constant(groups, size)
    builder.run(lambda: builder.ops.norm(x, x, weight, 1e-5))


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
    width = builder.pick(head_size, 2 * builder.size(1, head_size // 2))
    rope_table = builder.float_buffer(normal(builder.rng, builder.ops.capacity, width))
    chunks = [Chunk(tokens, builder.size(0, 9)) for tokens in builder.chunk_lengths()]
    builder.run(lambda: builder.ops.rotate(x, rope_table, head_size), chunks)


def gate(builder: CaseBuilder) -> None:
    width = builder.size(1, 300)
    gates, up = builder.buffer(width, builder.pick(1, 40)), builder.buffer(width, 0.25)
    outs = {name: builder.buffer(width) for name in get_args(Activation)}

    def step() -> None:
        for name, out in outs.items():
            builder.ops.gate(out, gates, up, name)

    builder.run(step)


def other_activations(builder: CaseBuilder) -> None:
    ops, heads, size = builder.ops, builder.size(1, 5), builder.size(2, 70)
    gates, up, by_head = builder.buffer(heads * size, 4), builder.buffer(heads * size, 4), builder.buffer(heads, 3)
    activated, gated, clamped = (builder.buffer(heads * size) for _ in range(3))

    def step() -> None:
        ops.activate(activated, gates, "relu2")
        ops.gate(gated, by_head, up, "sigmoid")
        ops.clamped_swiglu(clamped, gates, up, 1.702, 3.0)

    builder.run(step)


def copy_heads(builder: CaseBuilder) -> None:
    heads, small, large = builder.size(1, 5), builder.size(1, 40), builder.size(41, 150)
    narrow, wide, cut = builder.buffer(heads * small), builder.buffer(heads * large), builder.buffer(heads * 41)
    offset = builder.size(0, 40)

    def step() -> None:
        builder.ops.copy_heads(wide, narrow, heads, offset)
        builder.ops.copy_heads(cut, wide, heads)

    builder.run(step)


def elementwise(builder: CaseBuilder) -> None:
    width, ops = builder.pick(builder.size(1, 300), 1100), builder.ops
    x, bias = builder.buffer(width, builder.pick(0.1, 50.0)), builder.constant(width)
    added, biased, scaled, capped = (builder.buffer(width) for _ in range(4))

    def step() -> None:
        ops.add(added, x, 0.3)
        ops.add(biased, bias)
        ops.scale(scaled, x, -1.7)
        ops.softcap(capped, x, 30.0)

    builder.run(step, [Chunk(tokens) for tokens in builder.chunk_lengths()])


def gather(builder: CaseBuilder) -> None:
    width = builder.pick(builder.size(1, 300), 1100)
    x, out = builder.buffer(width), builder.buffer(width)
    step = builder.ops.record(lambda: builder.ops.gather(out, x))
    step.run([Chunk(tokens, outputs=builder.pick(1, tokens)) for tokens in builder.chunk_lengths()])
    builder.keep_results()
    builder.refill(x)
    step.run([Chunk(tokens, outputs=builder.pick(0, builder.size(1, tokens))) for tokens in builder.chunk_lengths()])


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


def route_by_sigmoid_and_add_biases(builder: CaseBuilder) -> None:
    ops, experts, width = builder.ops, builder.size(2, 40), builder.pick(builder.size(1, 100), 600)
    chosen = builder.size(1, min(experts, 8))
    logits, out, bias = builder.buffer(experts, 2), builder.buffer(chosen * width), builder.constant(experts, width)
    choices = [builder.float_buffer(np.zeros((ops.capacity, 2 * chosen))) for _ in range(2)]
    sigmoid_bias = ops.constant(normal(builder.rng, experts) / np.float32(4))

    def step() -> None:
        for choice, normalize in zip(choices, (True, False), strict=True):
            ops.route(choice, logits, normalize, sigmoid_bias)
        ops.add_expert_bias(out, bias, choices[0])

    builder.run(step)


def convolve(builder: CaseBuilder) -> None:
    width, count = builder.size(1, 150), builder.size(2, 7)
    activation: Activation = builder.pick("silu", "identity")
    x, taps = builder.buffer(width), builder.constant(count, width)
    out, history = builder.pick(x, builder.buffer(width)), builder.state(count - 1, width)
    bias = builder.constant(width)
    _run_on_slots(builder, history, x, lambda: builder.ops.convolve(out, x, taps, bias, history, activation))


def delta_rule(builder: CaseBuilder) -> None:
    key_heads, key_size, size = builder.size(1, 3), builder.size(2, 40), builder.pick(builder.size(1, 80), 128)
    heads = key_heads * builder.size(1, 3)
    qkv = builder.buffer(key_heads * key_size), builder.buffer(key_heads * key_size), builder.buffer(heads * size)
    out, decay, beta_logits = builder.buffer(heads * size), builder.buffer(heads, 8), builder.buffer(heads)
    rate = builder.ops.constant((np.exp(normal(builder.rng, heads)) / -8).astype(np.float32))
    bias, state = builder.constant(heads), builder.state(heads * key_size, size)

    def step() -> None:
        builder.ops.delta_rule(
            out, qkv, decay, beta_logits, rate=rate, decay_bias=bias, state=state, key_heads=key_heads
        )

    _run_on_slots(builder, state, qkv[2], step)


def selective_scan(builder: CaseBuilder) -> None:
    groups, state_size, size = builder.size(1, 3), builder.size(2, 40), builder.pick(builder.size(1, 80), 64)
    heads = groups * builder.size(1, 3)
    xbc = builder.buffer(heads * size), builder.buffer(groups * state_size), builder.buffer(groups * state_size)
    out, time_step = builder.buffer(heads * size), builder.buffer(heads, builder.pick(1, 12))
    rate = builder.ops.constant((np.exp(normal(builder.rng, heads)) / -8).astype(np.float32))
    constants, state = (rate, builder.constant(heads), builder.constant(heads)), builder.state(heads * state_size, size)

    def step() -> None:
        builder.ops.selective_scan(out, xbc, time_step, head_constants=constants, state=state, groups=groups)

    _run_on_slots(builder, state, xbc[0], step)


def _run_on_slots(builder: CaseBuilder, state: RecurrentState, x: Buffer, operations: Callable[[], None]) -> None:
    """One recorded step on two mixes of sequences. The pool grows in between, and `x` gets new values."""

    def chunks() -> list[Chunk]:
        slots = builder.rng.permutation(STATE_SLOTS).tolist()
        *others, last = [Chunk(tokens, state_slot=slots.pop()) for tokens in builder.chunk_lengths()]
        return [*others, last._replace(draft_slots=slots[: min(last.tokens - 1, builder.size(0, 3))])]

    step = builder.ops.record(operations)
    step.run(chunks())
    builder.keep_results()
    state.grow(2 * STATE_SLOTS)
    builder.refill(x)
    step.run(chunks())


LAYER_CASES = (
    *(norm, add_and_norm, rotate, *CACHE_CASES),
    *(gate, elementwise, gather, route_and_combine, convolve, delta_rule),
    *(group_norm, other_activations, copy_heads, route_by_sigmoid_and_add_biases, selective_scan),
)
