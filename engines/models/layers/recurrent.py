"""The mixers that keep a state of a fixed size in place of a KV cache."""

import numpy as np

from chatui.engines.models.allocator import Parts
from chatui.engines.models.layers.norm_and_linear import Norm, Projection, project
from chatui.engines.models.specs import Architecture, ConvolutionSpec, DeltaNetSpec
from chatui.kernels.ops import Buffer, Constant, Ops


class ShortConvolution:
    def __init__(self, parts: Parts, model: Architecture, spec: ConvolutionSpec, index: int) -> None:
        name, width = f"model.layers.{index}.conv", model.hidden
        self.width = width
        self.input = Projection(parts, model, f"{name}.in_proj", "convolution", (3 * width, width), spec.bias)
        self.output = Projection(parts, model, f"{name}.out_proj", "branch", (width, width), spec.bias)
        self.taps = _taps(parts, f"{name}.conv", width, spec.taps)
        self.bias = parts.constant(f"{name}.conv.bias", width) if spec.bias else None
        self.history, self.mixed = parts.state(spec.taps - 1, width), parts.scratch("mixed", width)

    def forward(self, ops: Ops, x: Buffer) -> Buffer:
        joined, width = project(ops, x, self.input), self.width
        gate_before, gate_after, values = (joined[:, start : start + width] for start in range(0, 3 * width, width))
        ops.gate(values, gate_before, values, "identity")
        ops.convolve(self.mixed, values, self.taps, self.history, "identity")
        if self.bias is not None:
            ops.add(self.mixed, self.bias)
        ops.gate(self.mixed, gate_after, self.mixed, "identity")
        return project(ops, self.mixed, self.output)


class DeltaNet:
    def __init__(self, parts: Parts, model: Architecture, spec: DeltaNetSpec, index: int) -> None:
        name, heads = f"model.layers.{index}.linear_attn", spec.value_heads
        width = heads * spec.value_size
        channels = 2 * spec.key_heads * spec.key_size + width

        def projection(suffix: str, purpose: str, rows: int) -> Projection:
            return Projection(parts, model, f"{name}.in_proj_{suffix}", purpose, (rows, model.hidden))

        self.spec, self.activation = spec, model.activation
        self.qkv, self.gate = projection("qkv", "convolution", channels), projection("z", "attention gate", width)
        self.decay, self.strength = projection("a", "decay", heads), projection("b", "strength", heads)
        self.output = Projection(parts, model, f"{name}.out_proj", "branch", (model.hidden, width))
        self.taps = _taps(parts, f"{name}.conv1d", channels, spec.taps)
        self.rate = parts.constant(f"{name}.A_log", heads, convert=lambda logarithm: -np.exp(logarithm))
        self.decay_bias = parts.constant(f"{name}.dt_bias", heads)
        self.norm = Norm(parts, model, f"{name}.norm", spec.value_size, offset=0)
        self.history = parts.state(spec.taps - 1, channels)
        self.state = parts.state(heads * spec.key_size, spec.value_size)
        self.convolved, self.mixed = parts.scratch("convolved", channels), parts.scratch("mixed", width)

    def forward(self, ops: Ops, x: Buffer) -> Buffer:
        project(ops, x, self.qkv, self.gate, self.decay, self.strength)
        joined, width = self.convolved, self.spec.key_heads * self.spec.key_size
        ops.convolve(joined, self.qkv.out, self.taps, self.history, self.activation)
        ops.delta_rule(
            self.mixed,
            (joined[:, :width], joined[:, width : 2 * width], joined[:, 2 * width :]),
            self.decay.out,
            self.strength.out,
            rate=self.rate,
            decay_bias=self.decay_bias,
            state=self.state,
            key_heads=self.spec.key_heads,
        )
        ops.gate(self.mixed, self.gate.out, self.norm.forward(ops, self.mixed), "silu")
        return project(ops, self.mixed, self.output)


def _taps(parts: Parts, name: str, channels: int, taps: int) -> Constant:
    return parts.constant(f"{name}.weight", channels, taps, convert=lambda weight: np.ascontiguousarray(weight.T))
