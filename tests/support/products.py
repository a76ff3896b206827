"""One matrix product, on the C kernels or on the torch references."""

from contextlib import closing

from chatui.kernels.cpu import instruction_sets
from chatui.kernels.cpu.ops import CpuOps
from chatui.kernels.cpu.runtime import Runtime
from chatui.kernels.ops import Chunk


def c_product(matrix, x):
    return _product(CpuOps(len(x), Runtime(1, instruction_sets()[0])), matrix, x)


def torch_product(matrix, x):
    from chatui.kernels.reference.ops import TorchOps

    return _product(TorchOps(len(x)), matrix, x)


def _product(ops, matrix, x):
    with closing(ops):
        inputs, out, placed = ops.buffer(matrix.columns), ops.buffer(matrix.rows), ops.matrix(matrix)
        ops.write(inputs, x)
        ops.record(lambda: ops.linear(inputs, [(out, placed)])).run([Chunk(len(x))])
        return ops.read(out, len(x)).copy()
