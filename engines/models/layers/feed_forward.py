"""The dense feed-forward modules: an MLP, and Gemma 4's per-layer input."""

from chatui.engines.models.allocator import Allocator
from chatui.engines.models.layers.norm_and_linear import Norm, Projection, project
from chatui.engines.models.specs import Architecture, MlpSpec, PerLayerInputSpec
from chatui.kernels.ops import Buffer, Ops


class Mlp:
    def __init__(self, allocator: Allocator, arch: Architecture, spec: MlpSpec, index: int) -> None:
        name, shape = f"model.layers.{index}.mlp", (spec.width, arch.hidden)
        self.activation = arch.activation
        self.gate = Projection(allocator, arch, f"{name}.gate_proj", "gate", shape, spec.bias) if spec.gated else None
        self.up = Projection(allocator, arch, f"{name}.up_proj", "up", shape, spec.bias)
        self.down = Projection(allocator, arch, f"{name}.down_proj", "branch", (arch.hidden, spec.width), spec.bias)
        self.sub_norm = Norm(allocator, arch, f"{name}.ffn_sub_norm", spec.width) if spec.sub_norm else None

    def forward(self, ops: Ops, x: Buffer) -> Buffer:
        if self.gate:
            inner = project(ops, x, self.gate, self.up)
            ops.gate(inner, inner, self.up.out, self.activation)
        else:
            inner = project(ops, x, self.up)
            ops.activate(inner, inner, self.activation)
        if self.sub_norm:
            self.sub_norm.forward(ops, inner)
        return project(ops, inner, self.down)


class PerLayerInput:
    """Gates this layer's slice of the per-layer embeddings and projects it to the hidden size."""

    def __init__(self, allocator: Allocator, arch: Architecture, spec: PerLayerInputSpec, index: int) -> None:
        name, size = f"model.layers.{index}", spec.size
        self.activation, self.columns = arch.activation, slice(index * size, (index + 1) * size)
        self.inputs = allocator.scratch("layer_inputs", arch.layers * size)
        self.gate = Projection(allocator, arch, f"{name}.per_layer_input_gate", "gate", (size, arch.hidden))
        self.output = Projection(allocator, arch, f"{name}.per_layer_projection", "branch", (arch.hidden, size))

    def forward(self, ops: Ops, hidden: Buffer) -> Buffer:
        gated = project(ops, hidden, self.gate)
        ops.gate(gated, gated, self.inputs[:, self.columns], self.activation)
        return project(ops, gated, self.output)
