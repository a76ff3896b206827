"""The recurrent modules of hybrid models, which keep a state of a fixed size in place of a KV cache."""

import numpy as np

from chatui.engines.models.allocator import Allocator
from chatui.engines.models.layers.norm_and_linear import Norm, Projection, project
from chatui.engines.models.specs import Architecture, ConvolutionSpec, DeltaNetSpec, MambaSpec
from chatui.kernels.ops import Activation, Buffer, Ops


class CausalConvolution:
    def __init__(self, allocator: Allocator, name: str, channels: int, taps: int, has_bias: bool = False) -> None:
        self.taps = allocator.constant(f"{name}.weight", channels, taps, convert=lambda weight: weight.T.copy())
        if has_bias:
            self.bias = allocator.constant(f"{name}.bias", channels)
        else:
            self.bias = allocator.given(np.zeros(channels, np.float32))
        self.history, self.out = allocator.state(taps - 1, channels), allocator.scratch("convolved", channels)

    def forward(self, ops: Ops, x: Buffer, activation: Activation) -> Buffer:
        ops.convolve(self.out, x, self.taps, self.bias, self.history, activation)
        return self.out


class ShortConvolution:
    """LFM2's gated causal convolution."""

    def __init__(self, allocator: Allocator, arch: Architecture, spec: ConvolutionSpec, index: int) -> None:
        name, width = f"model.layers.{index}.conv", arch.hidden
        self.width = width
        self.input = Projection(allocator, arch, f"{name}.in_proj", "convolution", (3 * width, width), spec.bias)
        self.output = Projection(allocator, arch, f"{name}.out_proj", "branch", (width, width), spec.bias)
        self.convolution = CausalConvolution(allocator, f"{name}.conv", width, spec.kernel_size, spec.bias)

    def forward(self, ops: Ops, x: Buffer) -> Buffer:
        joined, width = project(ops, x, self.input), self.width
        gate_before, gate_after, values = (joined[:, start : start + width] for start in range(0, 3 * width, width))
        ops.gate(values, gate_before, values, "identity")
        result = self.convolution.forward(ops, values, "identity")
        ops.gate(result, gate_after, result, "identity")
        return project(ops, result, self.output)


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
        self.convolution = CausalConvolution(allocator, f"{name}.conv1d", channels, spec.kernel_size)
        self.rate = allocator.constant(f"{name}.A_log", heads, convert=lambda logarithm: -np.exp(logarithm))
        self.decay_bias = allocator.constant(f"{name}.dt_bias", heads)
        self.norm = Norm(allocator, arch, f"{name}.norm", spec.value_size, offset=0)
        self.state = allocator.state(heads * spec.key_size, spec.value_size)
        self.result = allocator.scratch("attention result", width)

    def forward(self, ops: Ops, x: Buffer) -> Buffer:
        project(ops, x, self.qkv, self.gate, self.decay, self.beta)
        joined = self.convolution.forward(ops, self.qkv.out, self.activation)
        width = self.spec.key_heads * self.spec.key_size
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


class Mamba:
    """Mamba-2's selective state space model."""

    def __init__(self, allocator: Allocator, arch: Architecture, spec: MambaSpec, index: int) -> None:
        name, heads, bias = f"model.layers.{index}.mamba", spec.heads, spec.projection_bias
        width, groups = heads * spec.head_size, spec.groups
        channels = width + 2 * groups * spec.state_size
        self.spec, self.width, self.channels, self.epsilon = spec, width, channels, arch.epsilon
        self.input = Projection(
            allocator, arch, f"{name}.in_proj", "mamba", (width + channels + heads, arch.hidden), bias
        )
        self.output = Projection(allocator, arch, f"{name}.out_proj", "branch", (arch.hidden, width), bias)
        self.convolution = CausalConvolution(
            allocator, f"{name}.conv1d", channels, spec.kernel_size, spec.convolution_bias
        )
        self.rate = allocator.constant(f"{name}.A_log", heads, convert=lambda logarithm: -np.exp(logarithm))
        self.step_bias, self.skip = allocator.constant(f"{name}.dt_bias", heads), allocator.constant(f"{name}.D", heads)
        self.norm = allocator.constant(f"{name}.norm.weight", width, convert=lambda weight: weight.reshape(groups, -1))
        self.state = allocator.state(heads * spec.state_size, spec.head_size)
        self.result = allocator.scratch("attention result", width)

    def forward(self, ops: Ops, x: Buffer) -> Buffer:
        joined, width, channels = project(ops, x, self.input), self.width, self.channels
        convolved = self.convolution.forward(ops, joined[:, width : width + channels], "silu")
        c_start = width + self.spec.groups * self.spec.state_size
        ops.selective_scan(
            self.result,
            (convolved[:, :width], convolved[:, width:c_start], convolved[:, c_start:]),
            joined[:, width + channels :],
            head_constants=(self.rate, self.step_bias, self.skip),
            state=self.state,
            groups=self.spec.groups,
        )
        ops.gate(self.result, joined[:, :width], self.result, "silu")
        ops.norm(self.result, self.result, self.norm, self.epsilon)
        return project(ops, self.result, self.output)
