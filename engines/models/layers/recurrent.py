"""The recurrent blocks of hybrid models, which keep a state of a fixed size in place of a KV cache."""

import numpy as np

from chatui.engines.models.allocator import Allocator
from chatui.engines.models.layers.norm_and_linear import Norm, Projection, project
from chatui.engines.models.specs import Architecture, ConvolutionSpec, DeltaNetSpec
from chatui.kernels.ops import Buffer, Constant, Ops


class ShortConvolution:
    """LFM2's gated causal convolution."""

    def __init__(self, allocator: Allocator, arch: Architecture, spec: ConvolutionSpec, index: int) -> None:
        name, width = f"model.layers.{index}.conv", arch.hidden
        self.width = width
        self.input = Projection(allocator, arch, f"{name}.in_proj", "convolution", (3 * width, width), spec.bias)
        self.output = Projection(allocator, arch, f"{name}.out_proj", "branch", (width, width), spec.bias)
        self.taps = _taps(allocator, f"{name}.conv", width, spec.kernel_size)
        self.bias = allocator.constant(f"{name}.conv.bias", width) if spec.bias else None
        self.history, self.result = (
            allocator.state(spec.kernel_size - 1, width),
            allocator.scratch("attention result", width),
        )

    def forward(self, ops: Ops, x: Buffer) -> Buffer:
        joined, width = project(ops, x, self.input), self.width
        gate_before, gate_after, values = (joined[:, start : start + width] for start in range(0, 3 * width, width))
        ops.gate(values, gate_before, values, "identity")
        ops.convolve(self.result, values, self.taps, self.history, "identity")
        if self.bias is not None:
            ops.add(self.result, self.bias)
        ops.gate(self.result, gate_after, self.result, "identity")
        return project(ops, self.result, self.output)


class DeltaNet:
    """Gated DeltaNet, the linear attention of Qwen 3.5."""

    def __init__(self, allocator: Allocator, arch: Architecture, spec: DeltaNetSpec, index: int) -> None:
        name, heads = f"model.layers.{index}.linear_attn", spec.value_heads
        width = heads * spec.value_size
        channels = 2 * spec.key_heads * spec.key_size + width

        def projection(suffix: str, purpose: str, rows: int) -> Projection:
            return Projection(allocator, arch, f"{name}.in_proj_{suffix}", purpose, (rows, arch.hidden))

        self.spec, self.activation = spec, arch.activation
        self.qkv, self.gate = projection("qkv", "convolution", channels), projection("z", "attention gate", width)
        self.decay, self.beta = projection("a", "decay", heads), projection("b", "beta", heads)
        self.output = Projection(allocator, arch, f"{name}.out_proj", "branch", (arch.hidden, width))
        self.taps = _taps(allocator, f"{name}.conv1d", channels, spec.kernel_size)
        self.rate = allocator.constant(f"{name}.A_log", heads, convert=lambda logarithm: -np.exp(logarithm))
        self.decay_bias = allocator.constant(f"{name}.dt_bias", heads)
        self.norm = Norm(allocator, arch, f"{name}.norm", spec.value_size, offset=0)
        self.history = allocator.state(spec.kernel_size - 1, channels)
        self.state = allocator.state(heads * spec.key_size, spec.value_size)
        self.convolved, self.result = (
            allocator.scratch("convolved", channels),
            allocator.scratch("attention result", width),
        )

    def forward(self, ops: Ops, x: Buffer) -> Buffer:
        project(ops, x, self.qkv, self.gate, self.decay, self.beta)
        joined, width = self.convolved, self.spec.key_heads * self.spec.key_size
        ops.convolve(joined, self.qkv.out, self.taps, self.history, self.activation)
        ops.delta_rule(
            self.result,
            (joined[:, :width], joined[:, width : 2 * width], joined[:, 2 * width :]),
            self.decay.out,
            self.beta.out,
            rate=self.rate,
            decay_bias=self.decay_bias,
            state=self.state,
            key_heads=self.spec.key_heads,
        )
        ops.gate(self.result, self.gate.out, self.norm.forward(ops, self.result), "silu")
        return project(ops, self.result, self.output)


def _taps(allocator: Allocator, name: str, channels: int, taps: int) -> Constant:
    return allocator.constant(f"{name}.weight", channels, taps, convert=lambda weight: np.ascontiguousarray(weight.T))
