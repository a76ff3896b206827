"""A case on some device, beside the same case on the references."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from chatui.kernels.layouts import Floats
from chatui.kernels.ops import Ops
from chatui.kernels.selftest import caches, layers, matrices
from chatui.kernels.selftest.fixtures import CAPACITY, CaseBuilder, largest_error

# Four roundings of the working precision. In float32, the order of the sums matters more.
TOLERANCES = {"float32": 2e-5, "float16": 2**-9, "bfloat16": 2**-6}
# What model files become: plain, our own int8 and int4, GGUF's blocks, LUT and BitNet.
COMMON_FORMATS = (
    *("bfloat16", "affine8-32", "affine4-64-offset", "affine4-32", "affine4-32-offset", "affine5-32-offset"),
    *("affine6-16", "table1-64", "table2-64", "table4-64", "table8-64", "ternary"),
)


def rounding_allowance(case: Callable[..., None]) -> float:
    """What a case may err by, on top of its precision's tolerance."""
    return caches.INT8_STEP if case is caches.rotate_and_attend_int8 else 0.0


@dataclass(frozen=True)
class Trial:
    case: Callable[..., None]
    count: int
    seed: int
    form: str | None = None

    def __str__(self) -> str:
        return "-".join(str(part) for part in (self.case.__name__, self.form, f"{self.count}tokens", self.seed) if part)

    @property
    def capacity(self) -> int:
        return max(CAPACITY, self.count + 1)

    def tolerance(self, precision: str) -> float:
        return TOLERANCES[precision] + rounding_allowance(self.case)

    def run(self, ops: Ops) -> list[Floats]:
        builder = CaseBuilder(ops, self.seed, self.count, short_inputs=True)
        self.case(builder, *([self.form] if self.form else []))
        return builder.results()

    def error(self, ops: Ops, reference: Ops) -> float:
        return largest_error(self.run(ops), self.run(reference))


def every_kernel() -> Iterator[Trial]:
    """Few enough for a minute of compiling: each kernel, and each common format in decode and in a longer step."""
    for seed, form in enumerate(COMMON_FORMATS, 1):
        yield Trial(matrices.aligned_linear, 1, seed, form)
        yield Trial(matrices.aligned_linear, (5, 40, 150)[seed % 3], seed, form)
    yield Trial(matrices.linear, 1, 1, "affine4-32")
    yield from (Trial(matrices.linear, 520, 1, form) for form in ("affine4-64-offset", "table4-64"))
    for form, count in (("rotated", 1), ("act-order", 5), ("affine3-16", 1), ("small_table4-16", 1)):
        yield Trial(matrices.linear, count, 1, form)
    for form in ("bfloat16", "affine6-16"):
        yield Trial(matrices.embed, 3, 1, form)
        yield from (Trial(matrices.expert_linear, count, 1, form) for count in (1, 40))
    yield from (Trial(case, 3, 1) for case in layers.LAYER_CASES)
    yield from (Trial(case, count, 2) for case in (caches.attend, caches.attend_int8) for count in (1, 40))
    yield Trial(caches.attend_with_sinks_and_softcap, 40, 2)
    yield Trial(caches.attend_bidirectionally, 40, 2)
    yield Trial(caches.attend_past_a_window, 150, 2)
