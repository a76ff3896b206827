"""The forward pass of one layer, written once for all families and devices."""

from collections.abc import Callable
from typing import Any, Protocol

from chatui.engines.models import specs
from chatui.engines.models.allocator import Allocator
from chatui.engines.models.layers.attention import Attention
from chatui.engines.models.layers.experts import Experts, ParallelExperts
from chatui.engines.models.layers.feed_forward import Mlp, PerLayerInput
from chatui.engines.models.layers.latent_attention import LatentAttention
from chatui.engines.models.layers.norm_and_linear import Norm
from chatui.engines.models.layers.recurrent import DeltaNet, Mamba, ShortConvolution
from chatui.engines.models.specs import Architecture, BlockSpec
from chatui.kernels.ops import Buffer, Ops


class Module(Protocol):
    def forward(self, ops: Ops, x: Buffer) -> Buffer: ...


# By the type of its spec. Each is built from the allocator, the architecture, that spec and its layer's index.
MODULES: dict[type, Callable[[Allocator, Architecture, Any, int], Module]] = {
    specs.AttentionSpec: Attention,
    specs.LatentAttentionSpec: LatentAttention,
    specs.ConvolutionSpec: ShortConvolution,
    specs.DeltaNetSpec: DeltaNet,
    specs.MambaSpec: Mamba,
    specs.MlpSpec: Mlp,
    specs.ExpertsSpec: Experts,
    specs.ParallelExpertsSpec: ParallelExperts,
    specs.PerLayerInputSpec: PerLayerInput,
}


class Block:
    def __init__(self, allocator: Allocator, arch: Architecture, spec: BlockSpec, index: int) -> None:
        self.residual_scale, self.normed = arch.residual_scale, allocator.scratch("normed", arch.hidden)
        self.norm_before, self.norm_after = (
            Norm(allocator, arch, f"model.layers.{index}.{name}", arch.hidden) if name else None
            for name in (spec.norm_before, spec.norm_after)
        )
        self.module = MODULES[type(spec.module)](allocator, arch, spec.module, index)

    def forward(self, ops: Ops, hidden: Buffer) -> None:
        x = self.norm_before.forward(ops, hidden, self.normed) if self.norm_before else hidden
        result = self.module.forward(ops, x)
        if self.norm_after:
            result = self.norm_after.forward(ops, result, self.normed)
        ops.add(hidden, result, self.residual_scale)


class Layer:
    def __init__(self, allocator: Allocator, arch: Architecture, index: int) -> None:
        self.blocks = [Block(allocator, arch, spec, index) for spec in arch.all_layer_specs[index]]
        self.scale = allocator.number(f"model.layers.{index}.layer_scalar") if arch.has_layer_scalar else 1.0

    def forward(self, ops: Ops, hidden: Buffer) -> None:
        for block in self.blocks:
            block.forward(ops, hidden)
        if self.scale != 1:
            ops.scale(hidden, hidden, self.scale)
