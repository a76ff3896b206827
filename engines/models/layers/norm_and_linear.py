"""RMS norms and linear projections."""

import numpy as np

from chatui.engines.models.allocator import Allocator
from chatui.engines.models.specs import Architecture
from chatui.kernels.ops import Buffer, Ops


class Norm:
    def __init__(
        self,
        allocator: Allocator,
        arch: Architecture,
        name: str | None,
        size: int,
        offset: float | None = None,
        epsilon: float | None = None,
    ) -> None:
        """Without a name, it has no weights. `offset` and `epsilon` replace the architecture's."""
        self.epsilon = epsilon or arch.epsilon
        shift = arch.norm_offset if offset is None else offset
        if name is None:
            self.weight = allocator.given(np.ones(size, np.float32))
        else:
            self.weight = allocator.constant(f"{name}.weight", size, convert=lambda weight: weight + np.float32(shift))

    def forward(self, ops: Ops, x: Buffer, out: Buffer = None) -> Buffer:
        """In place, unless there is an `out`."""
        out = x if out is None else out
        ops.norm(out, x, self.weight, self.epsilon)
        return out


class Projection:
    def __init__(
        self,
        allocator: Allocator,
        arch: Architecture,
        name: str,
        purpose: str,
        shape: tuple[int, int],
        has_bias: bool = False,
    ) -> None:
        """`purpose` names the scratch buffer that takes the result."""
        rows, columns = shape
        self.out = allocator.scratch(purpose, rows)
        self.matrix = allocator.matrix(f"{name}.weight", rows, columns)
        self.bias = allocator.constant(f"{name}.bias", rows) if has_bias else None
        self.input_norm: Norm | None = None
        if arch.bitnet and arch.bitnet.input_epsilon and arch.bitnet.converts(name):
            self.input_norm = Norm(allocator, arch, f"{name}.rms_norm", columns, 0, arch.bitnet.input_epsilon)
            self.normed = allocator.scratch("projection input", columns)


def project(ops: Ops, x: Buffer, *projections: Projection) -> Buffer:
    """Runs projections of one input in a single `linear` where it can, and returns the first one's result."""
    if sharing := [(each.out, each.matrix) for each in projections if each.input_norm is None]:
        ops.linear(x, sharing)
    for projection in projections:
        if projection.input_norm:
            ops.linear(projection.input_norm.forward(ops, x, projection.normed), [(projection.out, projection.matrix)])
        if projection.bias is not None:
            ops.add(projection.out, projection.bias)
    return projections[0].out
