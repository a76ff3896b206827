"""Multi-head latent attention, with the up-projections absorbed so that the cache holds only the latents.

The queries are projected into the latent space, where all heads attend to one key that is also the value. The results
are projected out of it. A product with each head's own matrix is a product with experts that are all chosen.
"""

import numpy as np

from chatui.engines.models.allocator import Allocator
from chatui.engines.models.layers.norm_and_linear import Norm, Projection, project
from chatui.engines.models.specs import Architecture, LatentAttentionSpec
from chatui.kernels.ops import Buffer, Ops

LATENT_EPSILON = 1e-6  # transformers does not take the config's for these two norms.


class LatentAttention:
    def __init__(self, allocator: Allocator, arch: Architecture, spec: LatentAttentionSpec, index: int) -> None:
        name, heads, cached = f"model.layers.{index}.self_attn", spec.heads, spec.cache.head_size

        def projection(suffix: str, rows: int, columns: int, has_bias: bool = False) -> Projection:
            return Projection(allocator, arch, f"{name}.{suffix}", suffix, (rows, columns), has_bias)

        def norm(suffix: str, size: int) -> Norm:
            return Norm(allocator, arch, f"{name}.{suffix}", size, epsilon=LATENT_EPSILON)

        self.spec, self.scale = spec, (spec.nope_size + spec.rope_size) ** -0.5
        self.latent = projection("kv_a_proj", cached, arch.hidden, spec.bias)
        self.latent_norm = norm("kv_a_layernorm", spec.latent_size)
        self.query_down = projection("q_a_proj", spec.query_rank, arch.hidden, spec.bias) if spec.query_rank else None
        self.query_norm = norm("q_a_layernorm", spec.query_rank) if spec.query_rank else None
        self.query_nope = projection("q_nope_proj", heads * spec.nope_size, spec.query_rank or arch.hidden)
        self.query_rope = projection("q_rope_proj", heads * spec.rope_size, spec.query_rank or arch.hidden)
        self.into_latent = allocator.matrix(f"{name}.k_b_proj.weight", heads * spec.latent_size, spec.nope_size)
        self.out_of_latent = allocator.matrix(f"{name}.v_b_proj.weight", heads * spec.value_size, spec.latent_size)
        self.output = projection("o_proj", arch.hidden, heads * spec.value_size, spec.bias)
        self.every_head = allocator.given(np.tile(np.arange(heads, dtype=np.float32), 2))
        self.choice = allocator.scratch("every head", 2 * heads, exact=True)
        self.latents = allocator.scratch("head latents", heads * spec.latent_size)
        self.queries = allocator.scratch("queries", heads * cached)
        self.attended = allocator.scratch("attention result", heads * cached)
        self.values = allocator.scratch("values", heads * spec.value_size)
        self.rope_table, self.cache = allocator.rope_table(spec.rope), allocator.kv_cache(spec.cache)

    def forward(self, ops: Ops, x: Buffer) -> Buffer:
        spec, heads = self.spec, self.spec.heads
        if self.query_down and self.query_norm:
            compressed = self.query_norm.forward(ops, project(ops, x, self.query_down, self.latent))
            project(ops, compressed, self.query_nope, self.query_rope)
        else:
            project(ops, x, self.query_nope, self.query_rope, self.latent)
        entry = self.latent.out
        self.latent_norm.forward(ops, entry[:, : spec.latent_size])
        ops.rotate(entry[:, spec.latent_size : spec.cache.head_size], self.rope_table, spec.rope_size)
        ops.rotate(self.query_rope.out, self.rope_table, spec.rope_size)
        ops.store(self.cache, entry, entry)

        ops.scale(self.choice, self.choice, 0.0)
        ops.add(self.choice, self.every_head)
        ops.expert_linear(self.latents, self.query_nope.out, self.into_latent, self.choice, heads)
        ops.copy_heads(self.queries, self.latents, heads)
        ops.copy_heads(self.queries, self.query_rope.out, heads, spec.latent_size)
        ops.attend(self.attended, self.queries, self.cache, self.scale)
        ops.copy_heads(self.latents, self.attended, heads)
        ops.expert_linear(self.values, self.latents, self.out_of_latent, self.choice, heads)
        return project(ops, self.values, self.output)
