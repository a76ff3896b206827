"""The forward pass of one layer, written once for all families and devices."""

from chatui.engines.models.allocator import Parts
from chatui.engines.models.layers.attention import Attention
from chatui.engines.models.layers.feed_forward import Experts, LayerInput, Mlp, SideExperts
from chatui.engines.models.layers.norm_and_linear import Norm
from chatui.engines.models.layers.recurrent import DeltaNet, ShortConvolution
from chatui.engines.models.specs import Architecture, AttentionSpec, ConvolutionSpec
from chatui.kernels.ops import Buffer, Ops

# Before and after the mixer, then before and after the MLP.
NORM_NAMES = {
    "before": ("input", None, "post_attention", None),
    "after": (None, "post_attention", None, "post_feedforward"),
    "around": ("input", "post_attention", "pre_feedforward", "post_feedforward"),
}


class Layer:
    def __init__(self, parts: Parts, model: Architecture, index: int) -> None:
        name, spec = f"model.layers.{index}", model.layer_specs[index]
        self.residual_scale, self.normed = model.residual_scale, parts.scratch("normed", model.hidden)
        self.before_mixer, self.after_mixer, self.before_mlp, self.after_mlp = (
            Norm(parts, model, f"{name}.{place}_layernorm", model.hidden) if place else None
            for place in NORM_NAMES[model.norms]
        )
        self.mixer = _mixer(parts, model, index)
        self.mlp: Mlp | Experts
        if spec.mlp:
            self.mlp = Mlp(parts, model, spec.mlp, name)
        elif spec.experts:
            self.mlp = Experts(parts, model, spec.experts, name)
        self.side_experts = SideExperts(parts, model, spec.experts, name) if spec.mlp and spec.experts else None
        self.own_input = LayerInput(parts, model, index) if model.layer_input_size else None
        self.scale = parts.number(f"{name}.layer_scalar") if model.scales_layers else 1.0

    def forward(self, ops: Ops, hidden: Buffer) -> None:
        def normed(norm: Norm | None, x: Buffer) -> Buffer:
            return norm.forward(ops, x, self.normed) if norm else x

        mixed = self.mixer.forward(ops, normed(self.before_mixer, hidden))
        ops.add(hidden, normed(self.after_mixer, mixed), self.residual_scale)
        result = self.mlp.forward(ops, normed(self.before_mlp, hidden))
        if self.side_experts:
            self.side_experts.join(ops, hidden, result)
        ops.add(hidden, normed(self.after_mlp, result), self.residual_scale)
        if self.own_input:
            ops.add(hidden, self.own_input.forward(ops, hidden))
        if self.scale != 1:
            ops.scale(hidden, hidden, self.scale)


def _mixer(parts: Parts, model: Architecture, index: int) -> Attention | ShortConvolution | DeltaNet:
    spec = model.layer_specs[index].mixer
    if isinstance(spec, AttentionSpec):
        return Attention(parts, model, spec, index)
    if isinstance(spec, ConvolutionSpec):
        return ShortConvolution(parts, model, spec, index)
    return DeltaNet(parts, model, spec, index)
