"""A recorded step, in the form that `program.h` describes."""

import struct
import sys
from collections.abc import Sequence

import numpy as np

from chatui.kernels.cpu._runtime import OPERATIONS
from chatui.kernels.cpu.pools import CpuPool
from chatui.kernels.layouts import Array

FIELD_BYTES = 8

# An array stands for its address, and None for NULL.
Field = int | float | Array | None


class Program:
    """The records, the memory that they point into, and the steps that it is large enough for."""

    def __init__(self) -> None:
        self.records: list[bytes] = []
        self.arrays: list[Array] = []
        self.buffers: dict[tuple[int, int | None], tuple[Field, ...]] = {}  # Their fields, by id and required width.
        self.caches: dict[int, list[CpuPool]] = {}  # By window, in the order of the page tables.
        self.states: list[CpuPool] = []
        self.max_count = self.max_outputs = self.vocabulary = sys.maxsize

    def address_of(self, array: Array) -> int:
        self.arrays.append(array)
        return array.ctypes.data

    def add(self, operation: str, *fixed: Field, tail: Sequence[Field] = ()) -> None:
        """`tail` is for a record that ends in an array of any length."""
        opcode, record_bytes = OPERATIONS[operation]
        if len(fixed) * FIELD_BYTES != record_bytes:
            raise ValueError(f"the record of {operation} has {record_bytes // FIELD_BYTES} fields, not {len(fixed)}")
        layout, words = "qq", []
        for field in (*fixed, *tail):
            if isinstance(field, np.ndarray):
                field = self.address_of(field)
            layout += "d" if isinstance(field, float) else "q"
            words.append(0 if field is None else field)
        self.records.append(struct.pack(layout, opcode, FIELD_BYTES * len(layout), *words))
