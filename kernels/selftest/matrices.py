"""The cases that take a matrix, in one of `FORMATS`."""

import numpy as np

from chatui.kernels.selftest.fixtures import CaseBuilder, normal


def linear(builder: CaseBuilder, form: str) -> None:
    columns = builder.size(1, 300)
    _project(builder, columns, 3, [form, form], [builder.size(1, 70), builder.size(1, 70)])


def aligned_linear(builder: CaseBuilder, form: str) -> None:
    """As in a real model, which opens the kernels' fast paths."""
    _project(builder, builder.pick(96, 576, 1280), 8, [form, form], [32, 64])


def mixed_linear(builder: CaseBuilder, form: str) -> None:
    forms = [form, builder.pick("bfloat16", "ternary", "affine6-16", "table4-64"), form]
    _project(builder, builder.size(1, 200), 3, forms, [builder.size(1, 150) for _ in forms])


def embed(builder: CaseBuilder, form: str) -> None:
    form = "affine4-64-offset" if form == "act-order" else form  # An embedding's columns are always in order.
    rows, columns = builder.size(1, 90), builder.pick(96, 192) if form == "rotated" else builder.size(1, 200)
    out, table = builder.buffer(columns), builder.matrix(form, rows, columns)
    builder.ops.set_tokens([rows - 1, *builder.rng.integers(0, rows, builder.count - 1).tolist()])
    builder.run(lambda: builder.ops.embed(out, table))


def expert_linear(builder: CaseBuilder, form: str) -> None:
    experts, rows, columns = builder.size(2, 6), builder.pick(32, 96), builder.pick(builder.size(1, 150), 64)
    chosen, capacity = builder.size(1, min(experts, 3)), builder.ops.capacity
    numbers = np.array([builder.rng.permutation(experts)[:chosen] for _ in range(capacity)])
    choice = builder.float_buffer(np.hstack([numbers, normal(builder.rng, capacity, chosen)]))
    x, out = builder.buffer(columns * builder.pick(1, chosen), guard=4), builder.buffer(chosen * rows)
    matrix = builder.matrix(form, experts * rows, columns, experts)
    builder.run(lambda: builder.ops.expert_linear(out, x, matrix, choice, experts))


def _project(builder: CaseBuilder, columns: int, guard: int, forms: list[str], heights: list[int]) -> None:
    x = builder.buffer(columns, guard=guard)
    projections = [
        (builder.buffer(rows, guard=guard), builder.matrix(form, rows, columns))
        for form, rows in zip(forms, heights, strict=True)
    ]
    builder.run(lambda: builder.ops.linear(x, projections))


MATRIX_CASES = (linear, aligned_linear, mixed_linear, embed, expert_linear)
