"""Attention over a KV cache."""

from msgspec.structs import replace

from chatui.engines.models.allocator import Allocator
from chatui.engines.models.layers.norm_and_linear import Norm, Projection, project
from chatui.engines.models.specs import Architecture, AttentionSpec
from chatui.kernels.ops import Buffer, Ops


class Attention:
    def __init__(self, allocator: Allocator, arch: Architecture, spec: AttentionSpec, index: int) -> None:
        name = f"model.layers.{index}.self_attn"
        width, kv_width = spec.heads * spec.head_size, spec.kv_heads * spec.head_size

        def projection(suffix: str, purpose: str, rows: int) -> Projection:
            return Projection(allocator, arch, f"{name}.{suffix}", purpose, (rows, arch.hidden), spec.qkv_bias)

        def norm(suffix: str, whole: int) -> Norm | None:
            size = whole if spec.qk_norm == "projection" else spec.head_size
            return Norm(allocator, arch, f"{name}.{suffix}", size) if spec.qk_norm else None

        self.spec = spec
        fills_cache = spec.kv_source_layer in (None, index)
        self.query = projection("q_proj", "queries", width)
        self.key = projection("k_proj", "keys", kv_width) if fills_cache else None
        self.value = projection("v_proj", "values", kv_width) if fills_cache and not spec.values_from_keys else None
        self.gate = projection("g_proj", "attention gate", width) if spec.output_gate == "element" else None
        if spec.output_gate == "head":
            self.gate = Projection(allocator, arch, f"{name}.g_proj", "attention gate", (spec.heads, arch.hidden))
        self.sinks = allocator.constant(f"{name}.sinks", spec.heads) if spec.has_sinks else None
        self.output = Projection(allocator, arch, f"{name}.o_proj", "branch", (arch.hidden, width), spec.output_bias)
        self.query_norm = norm("q_norm", width)
        self.key_norm = norm("k_norm", kv_width) if fills_cache else None
        self.value_norm = Norm(allocator, arch, None, spec.head_size) if spec.value_norm else None
        self.sub_norm = Norm(allocator, arch, f"{name}.attn_sub_norm", width) if spec.sub_norm else None
        self.values, self.attended = allocator.scratch("values", kv_width), allocator.scratch("attention result", width)
        self.query_rope_table = allocator.rope_table(spec.rope) if spec.rope else None
        self.key_rope_table = allocator.rope_table(replace(spec.rope, query_scaling_beta=0.0)) if spec.rope else None
        self.cache = allocator.kv_cache(spec.cache, spec.kv_source_layer)

    def forward(self, ops: Ops, x: Buffer) -> Buffer:
        spec = self.spec
        queries = project(ops, x, *filter(None, (self.query, self.key, self.value, self.gate)))
        if self.key and self.value_norm:
            self.value_norm.forward(ops, (self.value or self.key).out, self.values)
        if self.query_norm:
            self.query_norm.forward(ops, queries)
        if self.key and self.key_norm:
            self.key_norm.forward(ops, self.key.out)
        if spec.rope:
            ops.rotate(queries, self.query_rope_table, spec.head_size)
        if self.key:
            if spec.rope:
                ops.rotate(self.key.out, self.key_rope_table, spec.head_size)
            ops.store(self.cache, self.key.out, self.values)
        ops.attend(self.attended, queries, self.cache, spec.scale, spec.softcap, self.sinks)
        if self.gate:
            ops.gate(self.attended, self.gate.out, self.attended, "sigmoid")
        if self.sub_norm:
            self.sub_norm.forward(ops, self.attended)
        return project(ops, self.attended, self.output)

    def fill_cache(self, ops: Ops, x: Buffer) -> None:
        """Only the keys and values, for the MTP head's layer."""
        assert self.key and self.value
        keys = project(ops, x, self.key, self.value)
        if self.key_norm:
            self.key_norm.forward(ops, keys)
        if self.spec.rope:
            ops.rotate(keys, self.key_rope_table, self.spec.head_size)
        ops.store(self.cache, keys, self.values)
