"""Splits fused projections and stacks experts, so that stored tensors match those of the forward pass."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from chatui.engines.formats.lazy_tensor import LazyTensor, Shape
from chatui.engines.models.specs import Architecture, AttentionSpec
from chatui.kernels.layouts import PANEL, Dense, Matrix, stack


def regroup(stored: dict[str, LazyTensor], arch: Architecture, shapes: Mapping[str, Shape]) -> dict[str, LazyTensor]:
    """`shapes` are those that the decoder expects. A tensor that does not fit is left for the shape check to report."""
    entries = dict(stored)
    split = partial(_split_fused, entries, shapes)
    for index, spec in enumerate(arch.layer_specs):
        layer = f"model.layers.{index}"
        attention, mlp, linear = f"{layer}.self_attn", f"{layer}.mlp", f"{layer}.linear_attn.in_proj"
        split(f"{attention}.qkv_proj", [f"{attention}.{part}_proj" for part in "qkv"])
        split(f"{mlp}.gate_up_proj", [f"{mlp}.gate_proj", f"{mlp}.up_proj"])
        if isinstance(spec.attention, AttentionSpec) and spec.attention.output_gate:
            split(f"{attention}.q_proj", [f"{attention}.q_proj", f"{attention}.g_proj"], spec.attention.heads)
        split(f"{linear}_qkv_z", [f"{linear}_qkv", f"{linear}_z"])
        split(f"{linear}_b_a", [f"{linear}_b", f"{linear}_a"])
        if spec.experts:
            experts, count = f"{mlp}.experts", spec.experts.count
            split(f"{experts}.gate_up_proj", [f"{experts}.gate_proj", f"{experts}.up_proj"], count)
            _stack_experts(entries, experts, count)
            down, scales = f"{experts}.down_proj.weight", f"{layer}.router.per_expert_scale"
            if down in entries and scales in entries and entries[scales].shape == (count,):
                entries[down] = _with_scaled_rows(entries[down], entries.pop(scales))
    return entries


def _split_fused(
    entries: dict[str, LazyTensor], shapes: Mapping[str, Shape], fused: str, parts: list[str], groups: int = 1
) -> None:
    """The fused rows come in `groups`, such as heads or experts, each of which holds its share of every part."""
    for suffix in (".weight", ".bias"):
        names = [part + suffix for part in parts]
        is_fused = fused + suffix in entries and names[-1] not in entries
        is_expected = all(name in shapes for name in names)
        if not (is_fused and is_expected):
            continue
        sizes = [shapes[name][0] for name in names]
        if entries[fused + suffix].shape[0] != sum(sizes):
            continue
        whole, start = entries.pop(fused + suffix), 0
        for name, size in zip(names, sizes, strict=True):
            entries[name] = _some_rows(whole, groups, slice(start, start + size // groups))
            start += size // groups


def _stack_experts(entries: dict[str, LazyTensor], experts: str, count: int) -> None:
    for part in ("gate_proj.weight", "up_proj.weight", "down_proj.weight"):
        names = [f"{experts}.{number}.{part}" for number in range(count)]
        if all(name in entries and entries[name].shape == entries[names[0]].shape for name in names):
            entries[f"{experts}.{part}"] = _stacked([entries.pop(name) for name in names])


def _some_rows(whole: LazyTensor, groups: int, within_group: slice) -> LazyTensor:
    total, count = whole.shape[0], (within_group.stop - within_group.start) * groups

    def read() -> Matrix:
        return whole.read().take_rows(np.arange(total).reshape(groups, -1)[:, within_group].ravel())

    return LazyTensor((count, *whole.shape[1:]), read, whole.packed_bytes * count // total, whole.fault)


def _stacked(pieces: list[LazyTensor]) -> LazyTensor:
    first = pieces[0]
    fault = "is quantized expert by expert" if any(piece.packed_bytes for piece in pieces) else None
    return LazyTensor(
        (first.shape[0] * len(pieces), *first.shape[1:]),
        lambda: stack([piece.read() for piece in pieces]),
        fault=next((piece.fault for piece in pieces if piece.fault), fault),
    )


def _with_scaled_rows(experts: LazyTensor, scales: LazyTensor) -> LazyTensor:
    """Folds each expert's output scale into its weights, where it costs nothing at run time."""

    def read() -> Matrix:
        matrix, by_expert = experts.read(), scales.read().expand()
        by_row = by_expert.repeat(matrix.rows // len(by_expert))
        if isinstance(matrix, Dense):
            return Dense(matrix.expand() * by_row[:, None])
        return replace(matrix, factors=(matrix.factors * by_row.reshape(-1, 1, 1, PANEL)).astype(np.float16))

    return LazyTensor(experts.shape, read, experts.packed_bytes, experts.fault or scales.fault)
