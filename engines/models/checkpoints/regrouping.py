"""Splits fused projections and stacks experts, so that stored tensors match those of the forward pass.

A tensor that does not fit is left as it is, for the shape check to report.
"""

import math
from collections.abc import Mapping

import numpy as np

from chatui.engines.formats import tensor_views as views
from chatui.engines.formats.lazy_tensor import LazyTensor, Shape
from chatui.engines.models.specs import Architecture, AttentionSpec, DeltaNetSpec, ExpertsSpec, LatentAttentionSpec
from chatui.kernels.layouts import Array


def regroup(stored: dict[str, LazyTensor], arch: Architecture, shapes: Mapping[str, Shape]) -> dict[str, LazyTensor]:
    """`shapes` are those that the decoder expects."""
    tensors = _Tensors(stored, shapes)
    for index in range(arch.layers):
        tensors.split(f"model.layers.{index}.mlp", "gate_up_proj", ("gate_proj", "up_proj"))
    for index, attention in arch.modules(AttentionSpec):
        name = f"model.layers.{index}.self_attn"
        tensors.split(name, "qkv_proj", ("q_proj", "k_proj", "v_proj"))
        if attention.output_gate == "element":
            tensors.split(name, "q_proj", ("q_proj", "g_proj"), attention.heads)
    for index, latent in arch.modules(LatentAttentionSpec):
        _regroup_latent_attention(tensors, f"model.layers.{index}.self_attn", latent)
    for index, delta_net in arch.modules(DeltaNetSpec):
        _regroup_delta_net(tensors, f"model.layers.{index}.linear_attn", delta_net)
    for index, experts in arch.modules(ExpertsSpec):
        _regroup_experts(tensors, f"model.layers.{index}", experts)
    tensors.reshape_vectors()
    return tensors.entries


class _Tensors:
    def __init__(self, stored: dict[str, LazyTensor], shapes: Mapping[str, Shape]) -> None:
        self.entries, self.shapes = dict(stored), shapes

    def take(self, name: str, rows: int) -> LazyTensor | None:
        """Removes it, if it is there and has that many rows."""
        return self.entries.pop(name) if name in self.entries and self.entries[name].shape[0] == rows else None

    def split(self, module: str, fused: str, parts: tuple[str, ...], groups: int = 1) -> None:
        """The fused rows come in `groups`, such as heads or experts, each of which holds its share of every part."""
        for suffix in ("weight", "bias"):
            names = [f"{module}.{part}.{suffix}" for part in parts]
            if names[-1] in self.entries or not all(name in self.shapes for name in names):
                continue
            sizes, start = [self.shapes[name][0] // groups for name in names], 0
            if whole := self.take(f"{module}.{fused}.{suffix}", groups * sum(sizes)):
                for name, size in zip(names, sizes, strict=True):
                    self.entries[name] = views.part_of_each_group(whole, groups, start, size)
                    start += size

    def reshape_vectors(self) -> None:
        """Formats store a vector as a row, as a column or in groups, and MLX a convolution's taps as one column."""
        for name, shape in self.shapes.items():
            if (entry := self.entries.get(name)) is None or entry.shape == shape:
                continue
            has_vector = len(shape) == 1 or len(entry.shape) == 1 or entry.shape[1] == 1
            if has_vector and math.prod(entry.shape) == math.prod(shape):
                self.entries[name] = views.reshaped(entry, shape)


def _regroup_delta_net(tensors: _Tensors, name: str, spec: DeltaNetSpec) -> None:
    tensors.split(name, "in_proj_qkv_z", ("in_proj_qkv", "in_proj_z"))
    tensors.split(name, "in_proj_b_a", ("in_proj_b", "in_proj_a"))
    # Qwen3-Next keeps together all that belongs to one key head.
    heads, key = spec.key_heads, spec.key_size
    value = spec.value_heads // heads * spec.value_size
    tensors.split(name, "in_proj_ba", ("in_proj_b", "in_proj_a"), heads)
    if whole := tensors.take(f"{name}.in_proj_qkvz.weight", heads * 2 * (key + value)):

        def qkv_rows() -> Array:
            by_head = np.arange(whole.shape[0]).reshape(heads, -1)
            return np.concatenate([part.ravel() for part in np.hsplit(by_head, [key, 2 * key, 2 * key + value])[:3]])

        tensors.entries[f"{name}.in_proj_qkv.weight"] = views.some_rows(whole, heads * (2 * key + value), qkv_rows)
        tensors.entries[f"{name}.in_proj_z.weight"] = views.part_of_each_group(whole, heads, 2 * key + value, value)


def _regroup_latent_attention(tensors: _Tensors, name: str, spec: LatentAttentionSpec) -> None:
    entries, heads, nope, rope = tensors.entries, spec.heads, spec.nope_size, spec.rope_size
    # The kernels want the two elements of a rotated pair half a head apart.
    pairs = np.arange(rope).reshape(-1, 2).T.ravel() if spec.interleaved_rope else np.arange(rope)
    latent_rows = np.concatenate([np.arange(spec.latent_size), spec.latent_size + pairs])
    for suffix in ("weight", "bias"):
        if latent := tensors.take(f"{name}.kv_a_proj_with_mqa.{suffix}", len(latent_rows)):
            entries[f"{name}.kv_a_proj.{suffix}"] = views.some_rows(latent, len(latent_rows), lambda: latent_rows)
    if queries := tensors.take(f"{name}.{'q_b_proj' if spec.query_rank else 'q_proj'}.weight", heads * (nope + rope)):

        def rope_rows() -> Array:
            return np.arange(queries.shape[0]).reshape(heads, -1)[:, nope + pairs].ravel()

        entries[f"{name}.q_nope_proj.weight"] = views.part_of_each_group(queries, heads, 0, nope)
        entries[f"{name}.q_rope_proj.weight"] = views.some_rows(queries, heads * rope, rope_rows)
    if up := tensors.take(f"{name}.kv_b_proj.weight", heads * (nope + spec.value_size)):
        entries[f"{name}.k_b_proj.weight"] = views.each_transposed(views.part_of_each_group(up, heads, 0, nope), heads)
        entries[f"{name}.v_b_proj.weight"] = views.part_of_each_group(up, heads, nope, spec.value_size)


def _regroup_experts(tensors: _Tensors, layer: str, spec: ExpertsSpec) -> None:
    entries, name, count = tensors.entries, f"{layer}.mlp.experts", spec.count
    down = f"{name}.down_proj.weight"
    hidden = tensors.shapes[down][0] // count
    for part, columns in (("gate_up_proj", hidden), ("gate_up_pairs", hidden), ("down_proj", spec.width)):
        # gpt-oss always stores each expert transposed. In Qwen3-VL's files only the shape tells.
        flipped = tensors.take(f"{name}.{part}.transposed", count * columns)
        if (entry := entries.get(f"{name}.{part}.weight")) and entry.shape[-1] != columns:
            flipped = tensors.take(f"{name}.{part}.weight", count * columns)
        if flipped:
            entries[f"{name}.{part}.weight"] = views.each_transposed(flipped, count)
    if biases := tensors.take(f"{name}.gate_up_pairs.bias", count):
        entries[f"{name}.gate_up_pairs.bias"] = views.reshaped(biases, (math.prod(biases.shape),))
    tensors.split(name, "gate_up_proj", ("gate_proj", "up_proj"), count)
    tensors.split(name, "gate_up_pairs", ("gate_proj", "up_proj"), count * spec.width)
    for part in ("gate_proj.weight", "up_proj.weight", "down_proj.weight"):
        names = [f"{name}.{number}.{part}" for number in range(count)]
        if all(each in entries and entries[each].shape == entries[names[0]].shape for each in names):
            entries[f"{name}.{part}"] = views.stacked([entries.pop(each) for each in names])
    if down in entries and (scales := tensors.take(f"{layer}.router.per_expert_scale", count)):
        entries[down] = views.with_scaled_rows(entries[down], scales)
