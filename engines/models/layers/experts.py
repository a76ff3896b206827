"""Mixtures of experts. A shared expert goes by the names of its layer's MLP."""

import numpy as np

from chatui.engines.models.allocator import Allocator
from chatui.engines.models.layers.feed_forward import Mlp
from chatui.engines.models.layers.norm_and_linear import Norm, Projection, project
from chatui.engines.models.specs import Architecture, ExpertsSpec, ParallelExpertsSpec
from chatui.kernels.ops import Buffer, Ops


class Router:
    def __init__(self, allocator: Allocator, arch: Architecture, experts: ExpertsSpec, name: str) -> None:
        spec, count = experts.router, experts.count
        self.normalize = spec.normalize
        self.logits = Projection(allocator, arch, name, "router", (count, arch.hidden), spec.bias)
        self.choice = allocator.scratch("choice", 2 * spec.top_k, exact=True)
        self.sigmoid_bias = None
        if spec.selection_bias:
            self.sigmoid_bias = allocator.constant(f"{name}.e_score_correction_bias", count)
        elif spec.scoring == "sigmoid":
            self.sigmoid_bias = allocator.given(np.zeros(count, np.float32))

    def forward(self, ops: Ops, x: Buffer) -> Buffer:
        ops.route(self.choice, project(ops, x, self.logits), self.normalize, self.sigmoid_bias)
        return self.choice


class ExpertProjection:
    def __init__(self, allocator: Allocator, spec: ExpertsSpec, name: str, rows: int, columns: int) -> None:
        count = self.count = spec.count
        self.matrix = allocator.matrix(f"{name}.weight", count * rows, columns)
        self.out = allocator.scratch(f"expert {name.rpartition('.')[2]}", spec.router.top_k * rows)
        self.bias = None
        if spec.bias:
            self.bias = allocator.constant(f"{name}.bias", count * rows, convert=lambda bias: bias.reshape(count, rows))

    def forward(self, ops: Ops, x: Buffer, choice: Buffer) -> Buffer:
        ops.expert_linear(self.out, x, self.matrix, choice, self.count)
        if self.bias is not None:
            ops.add_expert_bias(self.out, self.bias, choice)
        return self.out


class Experts:
    def __init__(self, allocator: Allocator, arch: Architecture, spec: ExpertsSpec, index: int) -> None:
        name, size = f"model.layers.{index}.mlp", spec.latent_size or arch.hidden

        def projection(suffix: str, rows: int, columns: int) -> Projection:
            return Projection(allocator, arch, f"{name}.{suffix}", suffix, (rows, columns))

        def of_experts(suffix: str, rows: int, columns: int) -> ExpertProjection:
            return ExpertProjection(allocator, spec, f"{name}.experts.{suffix}", rows, columns)

        self.spec, self.activation = spec, arch.activation
        self.router = Router(allocator, arch, spec, f"{name}.gate")
        self.gate = of_experts("gate_proj", spec.width, size) if spec.gated else None
        self.up, self.down = of_experts("up_proj", spec.width, size), of_experts("down_proj", size, spec.width)
        self.into_latent = projection("fc1_latent_proj", size, arch.hidden) if spec.latent_size else None
        self.out_of_latent = projection("fc2_latent_proj", arch.hidden, size) if spec.latent_size else None
        self.shared = Mlp(allocator, arch, spec.shared, index) if spec.shared else None
        self.shared_gate = projection("shared_expert_gate", 1, arch.hidden) if spec.shared_gate else None
        self.out = allocator.scratch("experts", size)

    def forward(self, ops: Ops, x: Buffer) -> Buffer:
        routed, scale = self.routed(ops, x, self.router.forward(ops, x)), self.spec.router.scale
        if not self.shared:
            if scale != 1:
                ops.scale(routed, routed, scale)
            return routed
        result = self.shared.forward(ops, x)
        if self.shared_gate:
            ops.gate(result, project(ops, x, self.shared_gate), result, "sigmoid")
        ops.add(result, routed, scale)
        return result

    def routed(self, ops: Ops, x: Buffer, choice: Buffer) -> Buffer:
        """The weighted sum of the chosen experts' results."""
        if self.into_latent:
            x = project(ops, x, self.into_latent)
        inner = self.up.forward(ops, x, choice)
        if not self.gate:
            ops.activate(inner, inner, self.activation)
        elif self.spec.clamp:
            ops.clamped_swiglu(inner, self.gate.forward(ops, x, choice), inner, *self.spec.clamp)
        else:
            ops.gate(inner, self.gate.forward(ops, x, choice), inner, self.activation)
        ops.combine(self.out, self.down.forward(ops, inner, choice), choice)
        return project(ops, self.out, self.out_of_latent) if self.out_of_latent else self.out


class ParallelExperts:
    """The MLP, the router and the experts each read the hidden state through a norm of their own."""

    def __init__(self, allocator: Allocator, arch: Architecture, spec: ParallelExpertsSpec, index: int) -> None:
        layer, width = f"model.layers.{index}", arch.hidden
        self.epsilon, self.normed = arch.epsilon, allocator.scratch("normed", width)
        self.mlp, self.experts = Mlp(allocator, arch, spec.mlp, index), Experts(allocator, arch, spec.experts, index)
        self.router_norm = allocator.constant(f"{layer}.router.scale", width, convert=lambda scale: scale * width**-0.5)
        self.before_mlp = Norm(allocator, arch, f"{layer}.pre_feedforward_layernorm", width)
        self.after_mlp = Norm(allocator, arch, f"{layer}.post_feedforward_layernorm_1", width)
        self.before_experts = Norm(allocator, arch, f"{layer}.pre_feedforward_layernorm_2", width)
        self.after_experts = Norm(allocator, arch, f"{layer}.post_feedforward_layernorm_2", width)

    def forward(self, ops: Ops, hidden: Buffer) -> Buffer:
        result = self.mlp.forward(ops, self.before_mlp.forward(ops, hidden, self.normed))
        ops.norm(self.normed, hidden, self.router_norm, self.epsilon)
        choice = self.experts.router.forward(ops, self.normed)
        routed = self.experts.routed(ops, self.before_experts.forward(ops, hidden, self.normed), choice)
        ops.add(self.after_mlp.forward(ops, result), self.after_experts.forward(ops, routed))
        return result
