"""The feed-forward blocks: an MLP, a mixture of experts, and Gemma 4's per-layer input."""

from chatui.engines.models.allocator import Allocator
from chatui.engines.models.layers.norm_and_linear import Norm, Projection, project
from chatui.engines.models.specs import Architecture, ExpertsSpec, MlpSpec
from chatui.kernels.ops import Buffer, Ops


class Mlp:
    def __init__(self, allocator: Allocator, arch: Architecture, spec: MlpSpec, layer: str) -> None:
        name, shape = f"{layer}.mlp", (spec.width, arch.hidden)
        self.activation = arch.activation
        self.gate = Projection(allocator, arch, f"{name}.gate_proj", "gate", shape, spec.bias)
        self.up = Projection(allocator, arch, f"{name}.up_proj", "up", shape, spec.bias)
        self.down = Projection(allocator, arch, f"{name}.down_proj", "branch", (arch.hidden, spec.width), spec.bias)
        self.sub_norm = Norm(allocator, arch, f"{name}.ffn_sub_norm", spec.width) if spec.sub_norm else None

    def forward(self, ops: Ops, x: Buffer) -> Buffer:
        gated = project(ops, x, self.gate, self.up)
        ops.gate(gated, gated, self.up.out, self.activation)
        if self.sub_norm:
            self.sub_norm.forward(ops, gated)
        return project(ops, gated, self.down)


class Experts:
    def __init__(self, allocator: Allocator, arch: Architecture, spec: ExpertsSpec, layer: str) -> None:
        name = f"{layer}.mlp.experts"
        self.spec, self.activation = spec, arch.activation
        self.router = Projection(allocator, arch, f"{layer}.mlp.gate", "router", (spec.count, arch.hidden))
        self.gate = allocator.matrix(f"{name}.gate_proj.weight", spec.count * spec.width, arch.hidden)
        self.up = allocator.matrix(f"{name}.up_proj.weight", spec.count * spec.width, arch.hidden)
        self.down = allocator.matrix(f"{name}.down_proj.weight", spec.count * arch.hidden, spec.width)
        self.choice = allocator.scratch("choice", 2 * spec.top_k, exact=True)
        self.gates, self.ups = (allocator.scratch(f"expert {each}", spec.top_k * spec.width) for each in ("gate", "up"))
        self.results = allocator.scratch("expert results", spec.top_k * arch.hidden)
        self.out = allocator.scratch("experts", arch.hidden)

    def forward(self, ops: Ops, x: Buffer, router_input: Buffer = None) -> Buffer:
        count = self.spec.count
        logits = project(ops, x if router_input is None else router_input, self.router)
        ops.route(self.choice, logits, self.spec.normalize)
        ops.expert_linear(self.gates, x, self.gate, self.choice, count)
        ops.expert_linear(self.ups, x, self.up, self.choice, count)
        ops.gate(self.gates, self.gates, self.ups, self.activation)
        ops.expert_linear(self.results, self.gates, self.down, self.choice, count)
        ops.combine(self.out, self.results, self.choice)
        return self.out


class ParallelExperts:
    """Experts that run in parallel with an MLP, as in Gemma 4. They read the hidden state through their own norms."""

    def __init__(self, allocator: Allocator, arch: Architecture, spec: ExpertsSpec, layer: str) -> None:
        width = arch.hidden
        self.epsilon, self.experts = arch.epsilon, Experts(allocator, arch, spec, layer)
        self.router_norm = allocator.constant(f"{layer}.router.scale", width, convert=lambda scale: scale * width**-0.5)
        self.before = Norm(allocator, arch, f"{layer}.pre_feedforward_layernorm_2", width)
        self.after = Norm(allocator, arch, f"{layer}.post_feedforward_layernorm_2", width)
        self.after_mlp = Norm(allocator, arch, f"{layer}.post_feedforward_layernorm_1", width)
        self.normed, self.router_input = allocator.scratch("normed", width), allocator.scratch("router input", width)

    def add_to(self, ops: Ops, hidden: Buffer, mlp_result: Buffer) -> None:
        ops.norm(self.router_input, hidden, self.router_norm, self.epsilon)
        result = self.experts.forward(ops, self.before.forward(ops, hidden, self.normed), self.router_input)
        ops.add(self.after_mlp.forward(ops, mlp_result), self.after.forward(ops, result))


class PerLayerInput:
    """Gates this layer's slice of the per-layer embeddings and projects it to the hidden size."""

    def __init__(self, allocator: Allocator, arch: Architecture, index: int) -> None:
        name, size = f"model.layers.{index}", arch.per_layer_input_size
        self.activation, self.columns = arch.activation, slice(index * size, (index + 1) * size)
        self.inputs = allocator.scratch("layer_inputs", arch.layers * size)
        self.gate = Projection(allocator, arch, f"{name}.per_layer_input_gate", "gate", (size, arch.hidden))
        self.output = Projection(allocator, arch, f"{name}.per_layer_projection", "branch", (arch.hidden, size))
        self.norm = Norm(allocator, arch, f"{name}.post_per_layer_input_norm", arch.hidden)

    def forward(self, ops: Ops, hidden: Buffer) -> Buffer:
        gated = project(ops, hidden, self.gate)
        ops.gate(gated, gated, self.inputs[:, self.columns], self.activation)
        return self.norm.forward(ops, project(ops, gated, self.output))
