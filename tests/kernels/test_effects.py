"""The table of reads and writes, against what the reference operations really do."""

import inspect

import pytest
import torch

from chatui.kernels.effects import EFFECTS, Call, Effects, flattened
from chatui.kernels.ops import Ops
from chatui.kernels.reference.ops import TorchOps
from chatui.kernels.reference.pools import TorchPool
from chatui.kernels.selftest.fixtures import CAPACITY, CaseBuilder
from chatui.kernels.selftest.layers import LAYER_CASES
from chatui.kernels.selftest.matrices import MATRIX_CASES

OUTSIDE_A_STEP = {"close", "buffer", "float_buffer", "constant", "matrix", "kv_cache", "recurrent_state"}
OUTSIDE_A_STEP |= {"record", "set_tokens", "read", "write"}


def tensors_in(values):
    return [value for value in flattened(values) if isinstance(value, torch.Tensor | TorchPool)]


def contents(value):
    if isinstance(value, TorchPool):
        return b"".join(value.save(block).tobytes() for block in range(value.blocks))
    return value.numpy().tobytes()


def is_among(tensor, others):
    return any(tensor is other for other in others)


class AuditedOps(TorchOps):
    """Runs each operation with NaN in what it only writes, and watches what it does not write."""

    def __init__(self):
        super().__init__(CAPACITY)
        self.audited, self.faults = set(), set()
        for operation in EFFECTS:
            setattr(self, operation, lambda *a, _operation=operation, **k: self.audit(Call(_operation, a, k)))

    def audit(self, call):
        self.audited.add(call.operation)
        given = tensors_in([call.arguments, list(call.keywords.values())])
        reads, writes = tensors_in(call.reads()), tensors_in(call.writes())
        if not all(is_among(tensor, reads + writes) for tensor in given):
            self.faults.add(f"{call.operation} takes an undeclared buffer")
        unwritten = [(tensor, contents(tensor)) for tensor in given if not is_among(tensor, writes)]
        count = sum(chunk.outputs for chunk, _ in self.chunks) if call.operation == "gather" else self.count
        buffers = [tensor for tensor in writes if isinstance(tensor, torch.Tensor)]
        only_written = [tensor[:count] for tensor in buffers if not is_among(tensor, reads)]
        for rows in only_written:
            rows.fill_(torch.nan)
        getattr(TorchOps, call.operation)(self, *call.arguments, **call.keywords)
        if any(rows.isnan().any() for rows in only_written):
            self.faults.add(f"{call.operation} has an undeclared read")
        if not all(contents(now) == before for now, before in unwritten):
            self.faults.add(f"{call.operation} has an undeclared write")


def audit_every_case():
    ops = AuditedOps()
    for seed in range(4):
        for case in LAYER_CASES:
            case(CaseBuilder(ops, seed))
        for case in MATRIX_CASES:
            case(CaseBuilder(ops, seed), "float32")
    return ops


def test_every_operation_has_a_row():
    methods = {name for name, _ in inspect.getmembers(Ops, inspect.isfunction) if not name.startswith("_")}
    assert set(EFFECTS) == methods - OUTSIDE_A_STEP


def test_the_operations_read_and_write_what_is_declared():
    ops = audit_every_case()
    assert ops.faults == set()
    assert ops.audited == set(EFFECTS)


@pytest.mark.parametrize(
    ("operation", "row", "fault"),
    [
        ("convolve", Effects(reads=("x", "taps", "bias", "history"), writes=("out",)), "has an undeclared write"),
        ("add", Effects(reads=("x",), writes=("out",)), "has an undeclared read"),
        ("gate", Effects(reads=("gate",), writes=("out",)), "takes an undeclared buffer"),
    ],
)
def test_a_wrong_row_is_found(operation, row, fault, monkeypatch):
    monkeypatch.setitem(EFFECTS, operation, row)
    assert f"{operation} {fault}" in audit_every_case().faults
