"""Cuts and joins stored tensors into those of the forward pass: one for each projection, and one for all experts."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from chatui.engines.formats.entries import LazyTensor, Shape
from chatui.engines.models.specs import Architecture, AttentionSpec
from chatui.kernels.layouts import PANEL, Dense, Matrix, stack


def regroup(stored: dict[str, LazyTensor], model: Architecture, shapes: Mapping[str, Shape]) -> dict[str, LazyTensor]:
    """What does not fit is left as it is, for the check of all shapes to report."""
    entries = dict(stored)

    def split(fused: str, parts: list[str], turns: int = 1) -> None:
        """The parts' rows follow each other `turns` times."""
        for kind in (".weight", ".bias"):
            names = [part + kind for part in parts]
            if fused + kind not in entries or names[-1] in entries or not all(name in shapes for name in names):
                continue
            sizes = [shapes[name][0] for name in names]
            if entries[fused + kind].shape[0] == sum(sizes):
                whole, ends = entries.pop(fused + kind), np.cumsum(sizes) // turns
                for name, size, end in zip(names, sizes, ends.tolist(), strict=True):
                    entries[name] = _some_rows(whole, turns, slice(end - size // turns, end))

    for index, spec in enumerate(model.layer_specs):
        attention, mlp = f"model.layers.{index}.self_attn", f"model.layers.{index}.mlp"
        split(f"{attention}.qkv_proj", [f"{attention}.{part}_proj" for part in "qkv"])
        split(f"{mlp}.gate_up_proj", [f"{mlp}.gate_proj", f"{mlp}.up_proj"])
        if isinstance(spec.mixer, AttentionSpec) and spec.mixer.output_gate:
            split(f"{attention}.q_proj", [f"{attention}.q_proj", f"{attention}.g_proj"], spec.mixer.heads)
        linear = f"model.layers.{index}.linear_attn.in_proj"
        split(f"{linear}_qkv_z", [f"{linear}_qkv", f"{linear}_z"])
        split(f"{linear}_b_a", [f"{linear}_b", f"{linear}_a"])
        if spec.experts:
            experts, count = f"{mlp}.experts", spec.experts.count
            split(f"{experts}.gate_up_proj", [f"{experts}.gate_proj", f"{experts}.up_proj"], count)
            for part in ("gate_proj.weight", "up_proj.weight", "down_proj.weight"):
                names = [f"{experts}.{number}.{part}" for number in range(count)]
                if all(name in entries and entries[name].shape == entries[names[0]].shape for name in names):
                    entries[f"{experts}.{part}"] = _stacked([entries.pop(name) for name in names])
            down, scales = f"{experts}.down_proj.weight", f"model.layers.{index}.router.per_expert_scale"
            if down in entries and scales in entries and entries[scales].shape == (count,):
                entries[down] = _with_scaled_rows(entries[down], entries.pop(scales))
    return entries


def _some_rows(whole: LazyTensor, turns: int, within_turn: slice) -> LazyTensor:
    total, count = whole.shape[0], (within_turn.stop - within_turn.start) * turns

    def read() -> Matrix:
        return whole.read().take_rows(np.arange(total).reshape(turns, -1)[:, within_turn].ravel())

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
    """Each expert's scale goes into its weights, where it costs nothing."""

    def read() -> Matrix:
        matrix, by_expert = experts.read(), scales.read().expand()
        by_row = by_expert.repeat(matrix.rows // len(by_expert))
        if isinstance(matrix, Dense):
            return Dense(matrix.expand() * by_row[:, None])
        return replace(matrix, factors=(matrix.factors * by_row.reshape(-1, 1, 1, PANEL)).astype(np.float16))

    return LazyTensor(experts.shape, read, experts.packed_bytes, experts.fault or scales.fault)
