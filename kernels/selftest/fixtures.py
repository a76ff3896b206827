"""What a case is built from: random sizes, buffers and matrices."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar, cast

import numpy as np

from chatui.kernels.layouts import (
    AFFINE_BITS,
    GROUPS,
    ROTATIONS,
    TABLE_BITS,
    Affine,
    Array,
    Dense,
    Floats,
    Matrix,
    Table,
    largest_centroid,
    to_bfloat16,
    widen,
)
from chatui.kernels.ops import Buffer, Chunk, Constant, DeviceMatrix, Ops, RecurrentState

CAPACITY = 61
STATE_SLOTS = 6
FORMATS = [
    *("float32", "float16", "bfloat16", "ternary"),
    *(f"affine{bits}-{group}{offset}" for bits in AFFINE_BITS for group in GROUPS for offset in ("", "-offset")),
    *(f"table{bits}-{group}" for bits in TABLE_BITS for group in (32, 64)),
    *("table4-16", "small_table4-32", "small_table4-16", "act-order", "rotated"),
]

T = TypeVar("T")


def normal(rng: np.random.Generator, *shape: int) -> Floats:
    return rng.standard_normal(shape, np.float32)


def random_matrix(rng: np.random.Generator, form: str, rows: int, columns: int, experts: int = 1) -> Matrix:
    if form == "act-order":
        order = np.array([rng.permutation(columns) for _ in range(experts)], np.int32)
        return replace(cast(Affine, random_matrix(rng, "affine4-64-offset", rows, columns)), column_order=order)
    if form == "rotated":
        plain = cast(Affine, random_matrix(rng, "affine5-64", rows, columns))
        return replace(plain, rotation=max(size for size in ROTATIONS if columns % (size or 1) == 0))
    if "float" in form:
        values = normal(rng, rows, columns)
        return Dense(to_bfloat16(values) if form == "bfloat16" else values.astype(form))
    if form == "ternary":
        codes = rng.integers(1, 4, (rows, columns), np.uint8)
        return Affine.pack(codes, None, bits=2, group=64, multiplier=0.37, rounds_per_token=True)
    kind, size, *offset = form.split("-")
    bits, group = int(kind[-1]), int(size)
    codes = rng.integers(0, 1 << bits, (rows, columns), np.uint8)
    scales, offsets = normal(rng, 2, rows, -(-columns // group))
    if kind.startswith("affine"):
        return Affine.pack(codes, scales / (1 << bits), offsets if offset else None, bits=bits, group=group)
    # Already whole numbers, so that a device that rounds centroids changes nothing.
    largest = 15 if kind.startswith("small") else largest_centroid(bits)
    centroids = np.sort([*rng.integers(-largest, largest, (1 << bits) - 1), largest]).astype(np.float32)
    return Table.pack(codes, scales, bits=bits, group=group, centroids=centroids, multiplier=2 / (largest + 1))


class CaseBuilder:
    """Hands out buffers between guard columns and above guard rows, and collects all that a case could have written.

    With `short_inputs`, the buffers start with values that 16 bits hold exactly.
    """

    def __init__(self, ops: Ops, seed: int, count: int | None = None, short_inputs: bool = False) -> None:
        self.ops, self.rng, self._short_inputs = ops, np.random.default_rng(seed), short_inputs
        self.count = count or self.pick(1, 1, 2, 3, 4, 5, 7, 13, 50, ops.capacity - 1)
        self.watched: list[tuple[Buffer, int]] = []
        self._states: list[RecurrentState] = []
        self._kept: list[Floats] = []

    def size(self, low: int, high: int) -> int:
        return int(self.rng.integers(low, high + 1))

    def pick(self, *choices: T) -> T:
        return choices[self.rng.integers(len(choices))]

    def buffer(self, width: int, scale: float = 1.0, guard: int = 3) -> Buffer:
        whole = self.ops.buffer(width + 2 * guard)
        self.refill(whole, scale)
        self.watched.append((whole, self.ops.capacity))
        return whole[:, guard : guard + width]

    def refill(self, buffer: Buffer, scale: float = 1.0) -> None:
        self.write(buffer, normal(self.rng, self.ops.capacity, buffer.shape[1]) * np.float32(scale))

    def write(self, buffer: Buffer, values: Floats) -> None:
        self.ops.write(buffer, widen(to_bfloat16(values)) if self._short_inputs else values)

    def float_buffer(self, values: Array) -> Buffer:
        buffer = self.ops.float_buffer(*values.shape)
        self.ops.write(buffer, values.astype(np.float32))
        self.watched.append((buffer, len(values)))
        return buffer

    def constant(self, *shape: int) -> Constant:
        return self.ops.constant(normal(self.rng, *shape))

    def matrix(self, form: str, rows: int, columns: int, experts: int = 1) -> DeviceMatrix:
        return self.ops.matrix(random_matrix(self.rng, form, rows, columns, experts))

    def state(self, rows: int, width: int) -> RecurrentState:
        """`STATE_SLOTS` of them: random ones, a copy and one of zeros."""
        state = self.ops.recurrent_state(rows, width)
        state.grow(STATE_SLOTS)
        for slot in range(STATE_SLOTS):
            state.load(slot, normal(self.rng, rows * width).view(np.uint8))
        state.copy(4, 1)
        state.clear(2)
        self._states.append(state)
        return state

    def chunk_lengths(self) -> list[int]:
        """`count` tokens, dealt to one to four sequences: some get one or two, and the others share the rest."""
        lengths, left = [], self.count
        for _ in range(self.pick(0, 1, 2, 3)):
            if left > 1:
                lengths.append(min(self.pick(1, 1, 2, self.size(1, left - 1)), left - 1))
                left -= lengths[-1]
        shuffled: list[int] = self.rng.permutation([*lengths, left]).tolist()
        return shuffled

    def run(self, operations: Callable[..., object], chunks: Sequence[Chunk] | None = None) -> None:
        def step() -> None:
            operations()

        self.ops.record(step).run(chunks or [Chunk(self.count)])

    def keep_results(self) -> None:
        """Before a run that overwrites them."""
        self._kept = self.results()

    def results(self) -> list[Floats]:
        buffers = [self.ops.read(buffer, rows).copy() for buffer, rows in self.watched]
        slots = [np.stack([state.save(slot) for slot in range(STATE_SLOTS)]) for state in self._states]
        return [*self._kept, *buffers, *(saved.view(np.float32) for saved in slots)]


def largest_error(found: list[Floats], expected: list[Floats]) -> float:
    """Relative to each array's largest value, as a sum's rounding follows its terms and not its result."""
    errors = [np.abs(ours - truth).max() / np.abs(truth).max() for ours, truth in zip(found, expected, strict=True)]
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())
