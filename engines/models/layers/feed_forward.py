"""The branches that treat each token on its own: an MLP, experts, and a layer's own input."""

from chatui.engines.models.allocator import Parts
from chatui.engines.models.layers.norm_and_linear import Norm, Projection, project
from chatui.engines.models.specs import Architecture, ExpertsSpec, MlpSpec
from chatui.kernels.ops import Buffer, Ops


class Mlp:
    def __init__(self, parts: Parts, model: Architecture, spec: MlpSpec, layer: str) -> None:
        name, shape = f"{layer}.mlp", (spec.width, model.hidden)
        self.activation = model.activation
        self.gate = Projection(parts, model, f"{name}.gate_proj", "gate", shape, spec.bias)
        self.up = Projection(parts, model, f"{name}.up_proj", "up", shape, spec.bias)
        self.down = Projection(parts, model, f"{name}.down_proj", "branch", (model.hidden, spec.width), spec.bias)
        self.sub_norm = Norm(parts, model, f"{name}.ffn_sub_norm", spec.width) if spec.sub_norm else None

    def forward(self, ops: Ops, x: Buffer) -> Buffer:
        gated = project(ops, x, self.gate, self.up)
        ops.gate(gated, gated, self.up.out, self.activation)
        if self.sub_norm:
            self.sub_norm.forward(ops, gated)
        return project(ops, gated, self.down)


class Experts:
    def __init__(self, parts: Parts, model: Architecture, spec: ExpertsSpec, layer: str) -> None:
        name = f"{layer}.mlp.experts"
        self.spec, self.activation = spec, model.activation
        self.router = Projection(parts, model, f"{layer}.mlp.gate", "router", (spec.count, model.hidden))
        self.gate = parts.matrix(f"{name}.gate_proj.weight", spec.count * spec.width, model.hidden)
        self.up = parts.matrix(f"{name}.up_proj.weight", spec.count * spec.width, model.hidden)
        self.down = parts.matrix(f"{name}.down_proj.weight", spec.count * model.hidden, spec.width)
        self.choice = parts.scratch("choice", 2 * spec.chosen, exact=True)
        self.gates, self.ups = (parts.scratch(f"expert {each}", spec.chosen * spec.width) for each in ("gate", "up"))
        self.results = parts.scratch("expert results", spec.chosen * model.hidden)
        self.out = parts.scratch("experts", model.hidden)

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


class SideExperts:
    """Experts beside an MLP. They start from the hidden state, through norms of their own."""

    def __init__(self, parts: Parts, model: Architecture, spec: ExpertsSpec, layer: str) -> None:
        width = model.hidden
        self.epsilon, self.experts = model.epsilon, Experts(parts, model, spec, layer)
        self.router_norm = parts.constant(f"{layer}.router.scale", width, convert=lambda scale: scale * width**-0.5)
        self.before = Norm(parts, model, f"{layer}.pre_feedforward_layernorm_2", width)
        self.after = Norm(parts, model, f"{layer}.post_feedforward_layernorm_2", width)
        self.after_mlp = Norm(parts, model, f"{layer}.post_feedforward_layernorm_1", width)
        self.normed, self.router_input = parts.scratch("normed", width), parts.scratch("router input", width)

    def join(self, ops: Ops, hidden: Buffer, mlp_result: Buffer) -> None:
        ops.norm(self.router_input, hidden, self.router_norm, self.epsilon)
        result = self.experts.forward(ops, self.before.forward(ops, hidden, self.normed), self.router_input)
        ops.add(self.after_mlp.forward(ops, mlp_result), self.after.forward(ops, result))


class LayerInput:
    """Lets in this layer's share of the embedding that the token brings for all layers."""

    def __init__(self, parts: Parts, model: Architecture, index: int) -> None:
        name, size = f"model.layers.{index}", model.layer_input_size
        self.activation, self.columns = model.activation, slice(index * size, (index + 1) * size)
        self.inputs = parts.scratch("layer_inputs", model.layers * size)
        self.gate = Projection(parts, model, f"{name}.per_layer_input_gate", "gate", (size, model.hidden))
        self.output = Projection(parts, model, f"{name}.per_layer_projection", "branch", (model.hidden, size))
        self.norm = Norm(parts, model, f"{name}.post_per_layer_input_norm", model.hidden)

    def forward(self, ops: Ops, hidden: Buffer) -> Buffer:
        gated = project(ops, hidden, self.gate)
        ops.gate(gated, gated, self.inputs[:, self.columns], self.activation)
        return self.norm.forward(ops, project(ops, gated, self.output))
