"""The forward pass of one layer, written once for all devices."""

from chatui.engines.native.architecture import Architecture
from chatui.engines.native.parts import Parts
from chatui.kernels.ops import Buffer, Ops


class Projection:
    def __init__(self, parts: Parts, name: str, out: Buffer, rows: int, columns: int, has_bias: bool) -> None:
        self.out = out
        self.matrix = parts.matrix(f"{name}.weight", rows, columns)
        self.bias = parts.constant(f"{name}.bias", rows) if has_bias else None


def project(ops: Ops, x: Buffer, *projections: Projection) -> None:
    ops.linear(x, [(projection.out, projection.matrix) for projection in projections])
    for projection in projections:
        if projection.bias is not None:
            ops.add(projection.out, projection.bias)


class Attention:
    def __init__(self, parts: Parts, model: Architecture, name: str) -> None:
        width, kv_width = model.heads * model.head_size, model.kv_heads * model.head_size

        def projection(suffix: str, purpose: str, rows: int, columns: int) -> Projection:
            return Projection(parts, f"{name}.{suffix}", parts.scratch(purpose, rows), rows, columns, model.attention_bias)

        self.head_size = model.head_size
        self.query = projection("q_proj", "queries", width, model.hidden)
        self.key = projection("k_proj", "keys", kv_width, model.hidden)
        self.value = projection("v_proj", "values", kv_width, model.hidden)
        self.output = projection("o_proj", "branch", model.hidden, width)
        self.mixed = parts.scratch("mixed", width)
        self.angles = parts.angles(model.rope)
        self.cache = parts.kv_cache(model.kv_heads, model.head_size)

    def forward(self, ops: Ops, x: Buffer) -> Buffer:
        project(ops, x, self.query, self.key, self.value)
        ops.rotate(self.query.out, self.angles, self.head_size)
        ops.rotate(self.key.out, self.angles, self.head_size)
        ops.store(self.cache, self.key.out, self.value.out)
        ops.attend(self.mixed, self.query.out, self.cache, self.head_size**-0.5)
        project(ops, self.mixed, self.output)
        return self.output.out


class Mlp:
    def __init__(self, parts: Parts, model: Architecture, name: str) -> None:
        def projection(suffix: str, purpose: str, rows: int, columns: int) -> Projection:
            return Projection(parts, f"{name}.{suffix}", parts.scratch(purpose, rows), rows, columns, model.mlp_bias)

        self.activation = model.activation
        self.gate = projection("gate_proj", "gate", model.mlp_width, model.hidden)
        self.up = projection("up_proj", "up", model.mlp_width, model.hidden)
        self.down = projection("down_proj", "branch", model.hidden, model.mlp_width)

    def forward(self, ops: Ops, x: Buffer) -> Buffer:
        project(ops, x, self.gate, self.up)
        ops.gate(self.gate.out, self.gate.out, self.up.out, self.activation)
        project(ops, self.gate.out, self.down)
        return self.down.out


class Layer:
    def __init__(self, parts: Parts, model: Architecture, index: int) -> None:
        name = f"model.layers.{index}"
        self.epsilon = model.epsilon
        self.normed = parts.scratch("normed", model.hidden)
        self.attention_norm = parts.constant(f"{name}.input_layernorm.weight", model.hidden)
        self.attention = Attention(parts, model, f"{name}.self_attn")
        self.mlp_norm = parts.constant(f"{name}.post_attention_layernorm.weight", model.hidden)
        self.mlp = Mlp(parts, model, f"{name}.mlp")

    def forward(self, ops: Ops, hidden: Buffer) -> None:
        ops.norm(self.normed, hidden, self.attention_norm, self.epsilon)
        ops.add(hidden, self.attention.forward(ops, self.normed))
        ops.norm(self.normed, hidden, self.mlp_norm, self.epsilon)
        ops.add(hidden, self.mlp.forward(ops, self.normed))
