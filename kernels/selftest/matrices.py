"""The cases that take a matrix, in one of `FORMATS`."""

import numpy as np

from chatui.kernels.selftest.fixtures import Bench, normal


def linear(bench: Bench, form: str) -> None:
    columns = bench.size(1, 300)
    _project(bench, columns, 3, [form, form], [bench.size(1, 70), bench.size(1, 70)])


def aligned_linear(bench: Bench, form: str) -> None:
    """As in a real model, which opens the kernels' fast paths."""
    _project(bench, bench.pick(96, 576, 1280), 8, [form, form], [32, 64])


def mixed_linear(bench: Bench, form: str) -> None:
    forms = [form, bench.pick("bfloat16", "ternary", "affine6-16", "table4-64"), form]
    _project(bench, bench.size(1, 200), 3, forms, [bench.size(1, 150) for _ in forms])


def embed(bench: Bench, form: str) -> None:
    rows, columns = bench.size(1, 90), bench.size(1, 200)
    out, table = bench.buffer(columns), bench.matrix(form, rows, columns)
    bench.ops.set_tokens([rows - 1, *bench.rng.integers(0, rows, bench.count - 1).tolist()])
    bench.run(lambda: bench.ops.embed(out, table))


def expert_linear(bench: Bench, form: str) -> None:
    experts, rows, columns = bench.size(2, 6), bench.pick(32, 96), bench.pick(bench.size(1, 150), 64)
    chosen, capacity = bench.size(1, min(experts, 3)), bench.ops.capacity
    numbers = np.array([bench.rng.permutation(experts)[:chosen] for _ in range(capacity)])
    choice = bench.float_buffer(np.hstack([numbers, normal(bench.rng, capacity, chosen)]))
    x, out = bench.buffer(columns * bench.pick(1, chosen), guard=4), bench.buffer(chosen * rows)
    matrix = bench.matrix(form, experts * rows, columns)
    bench.run(lambda: bench.ops.expert_linear(out, x, matrix, choice, experts))


def _project(bench: Bench, columns: int, guard: int, forms: list[str], heights: list[int]) -> None:
    x = bench.buffer(columns, guard=guard)
    projections = [
        (bench.buffer(rows, guard=guard), bench.matrix(form, rows, columns))
        for form, rows in zip(forms, heights, strict=True)
    ]
    bench.run(lambda: bench.ops.linear(x, projections))


MATRIX_CASES = (linear, aligned_linear, mixed_linear, embed, expert_linear)
