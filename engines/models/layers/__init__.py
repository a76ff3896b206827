"""The forward pass of one layer, written once for all families and devices."""

from chatui.engines.models.allocator import Allocator
from chatui.engines.models.layers.attention import Attention
from chatui.engines.models.layers.feed_forward import Experts, Mlp, ParallelExperts, PerLayerInput
from chatui.engines.models.layers.norm_and_linear import Norm
from chatui.engines.models.layers.recurrent import DeltaNet, ShortConvolution
from chatui.engines.models.specs import Architecture, AttentionSpec, ConvolutionSpec
from chatui.kernels.ops import Buffer, Ops

# The norms before and after attention, then before and after the MLP.
NORM_NAMES = {
    "before": ("input", None, "post_attention", None),
    "after": (None, "post_attention", None, "post_feedforward"),
    "around": ("input", "post_attention", "pre_feedforward", "post_feedforward"),
}


class Layer:
    def __init__(self, allocator: Allocator, arch: Architecture, index: int) -> None:
        name, spec = f"model.layers.{index}", arch.layer_specs[index]
        self.residual_scale, self.normed = arch.residual_scale, allocator.scratch("normed", arch.hidden)
        self.before_attention, self.after_attention, self.before_mlp, self.after_mlp = (
            Norm(allocator, arch, f"{name}.{place}_layernorm", arch.hidden) if place else None
            for place in NORM_NAMES[arch.norms]
        )
        self.attention = _attention_block(allocator, arch, index)
        self.mlp: Mlp | Experts
        if spec.mlp:
            self.mlp = Mlp(allocator, arch, spec.mlp, name)
        elif spec.experts:
            self.mlp = Experts(allocator, arch, spec.experts, name)
        self.parallel_experts = (
            ParallelExperts(allocator, arch, spec.experts, name) if spec.mlp and spec.experts else None
        )
        self.per_layer_input = PerLayerInput(allocator, arch, index) if arch.per_layer_input_size else None
        self.scale = allocator.number(f"{name}.layer_scalar") if arch.has_layer_scalar else 1.0

    def forward(self, ops: Ops, hidden: Buffer) -> None:
        def normed(norm: Norm | None, x: Buffer) -> Buffer:
            return norm.forward(ops, x, self.normed) if norm else x

        attended = self.attention.forward(ops, normed(self.before_attention, hidden))
        ops.add(hidden, normed(self.after_attention, attended), self.residual_scale)
        result = self.mlp.forward(ops, normed(self.before_mlp, hidden))
        if self.parallel_experts:
            self.parallel_experts.add_to(ops, hidden, result)
        ops.add(hidden, normed(self.after_mlp, result), self.residual_scale)
        if self.per_layer_input:
            ops.add(hidden, self.per_layer_input.forward(ops, hidden))
        if self.scale != 1:
            ops.scale(hidden, hidden, self.scale)


def _attention_block(allocator: Allocator, arch: Architecture, index: int) -> Attention | ShortConvolution | DeltaNet:
    spec = arch.layer_specs[index].attention
    if isinstance(spec, AttentionSpec):
        return Attention(allocator, arch, spec, index)
    if isinstance(spec, ConvolutionSpec):
        return ShortConvolution(allocator, arch, spec, index)
    return DeltaNet(allocator, arch, spec, index)
