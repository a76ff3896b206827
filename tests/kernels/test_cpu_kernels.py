"""The C kernels against their torch references: in this process, under the sanitizers, and for Arm under qemu."""

import ctypes
import io
import itertools
import os
import platform
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from chatui.kernels import cpu
from chatui.kernels.cpu.chunks import pack_chunks, pack_page_tables
from chatui.kernels.cpu.ops import CpuOps
from chatui.kernels.cpu.runtime import Runtime
from chatui.kernels.layouts import AFFINE_BITS, Affine
from chatui.kernels.ops import Chunk
from chatui.kernels.reference.ops import TorchOps
from chatui.kernels.selftest.fixtures import CAPACITY, FORMATS, CaseBuilder, largest_error, normal, random_matrix
from chatui.kernels.selftest.layers import LAYER_CASES
from chatui.kernels.selftest.matrices import MATRIX_CASES
from chatui.kernels.selftest.trials import rounding_allowance
from support.programs import require_programs

SOURCES = Path(cpu.__file__).parent
SETS = cpu.instruction_sets()
TOLERANCE = 1e-5  # Both sides round alike, so only the order of float32 sums differs.
each_case = pytest.mark.parametrize("case", MATRIX_CASES + LAYER_CASES, ids=lambda case: case.__name__)


def results(case, ops, seed, arguments):
    builder = CaseBuilder(ops, seed)
    case(builder, *arguments)
    return builder.results()


def check(case, make_ops, repeats):
    variants = [(form,) for form in FORMATS] if case in MATRIX_CASES else [()] * 20
    for seed, arguments in enumerate(variants * repeats):
        # After a rotation, a last bit's difference could round a key to another float16.
        half = seed % 3 > 0 and case.__name__ != "rotate_and_attend"
        reference = TorchOps(CAPACITY, cache_dtype=torch.float16 if half else None, rounds_activations=True)
        found, expected = (results(case, ops, seed, arguments) for ops in (make_ops(half), reference))
        assert largest_error(found, expected) <= TOLERANCE + rounding_allowance(case), (seed, arguments)


class ReplayedOps(CpuOps):
    """Sends each step to `replay.c`, and copies back what it wrote."""

    def __init__(self, command, half_cache):
        super().__init__(CAPACITY, Runtime(1), half_cache)
        self.command = command

    def record(self, operations):
        step = super().record(operations)
        return SimpleNamespace(run=lambda chunks: self.replay(step, chunks))

    def replay(self, step, chunks):
        program = step.program
        pools = [*program.states, *itertools.chain(*program.caches.values())]
        tables = [table for pool in pools for table in (pool.header, pool.addresses)]
        table_starts = {table.ctypes.data for table in tables}
        regions = regions_of([*program.arrays, *tables, *(block for pool in pools for block in pool.blocks)])
        message = struct.pack("2Q", 3, len(regions))
        for start, size in regions:
            message += struct.pack("3Q", start, size, start in table_starts) + ctypes.string_at(start, size)
        for part in step.code, pack_chunks(program, chunks), pack_page_tables(program, chunks):
            message += struct.pack("Q", len(part)) + part
        result = subprocess.run(self.command, input=message, capture_output=True)
        assert (result.returncode, result.stderr.decode()) == (0, "")
        output = io.BytesIO(result.stdout)
        for start, size in regions:
            written = output.read(size)
            if start not in table_starts:
                ctypes.memmove(start, written, size)


def regions_of(arrays):
    """The start and size of each run of memory, with overlapping arrays joined."""
    bounds = []
    for start, end in sorted(map(np.lib.array_utils.byte_bounds, arrays)):
        if bounds and start < bounds[-1][1]:
            bounds[-1][1] = max(end, bounds[-1][1])
        else:
            bounds.append([start, end])
    return [(start, end - start) for start, end in bounds]


in_ci_only = pytest.mark.skipif(not os.environ.get("CI"), reason="this build is slow; CI=1 makes it")
STRICT_FLAGS = "-O3", "-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror"


def build(folder, compiler, *flags):
    sources = [
        Path(__file__).with_name("replay.c"),
        SOURCES / "pool.c",
        SOURCES / "program.c",
        *SOURCES.glob("isa/*.c"),
    ]
    command = [compiler, "-std=gnu11", "-ffp-contract=off", "-pthread", f"-I{SOURCES}", *flags]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda source: subprocess.run([*command, "-c", source], cwd=folder, check=True), sources))
    if "--target=aarch64-linux-gnu" in flags:
        command = ["aarch64-linux-gnu-gcc", "-pthread", "-static"]
    subprocess.run([*command, *folder.glob("*.o"), "-lm", "-o", folder / "replay"], check=True)
    return folder / "replay"


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    flags = "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    return build(tmp_path_factory.mktemp("sanitized"), "cc", *flags)


@pytest.fixture(scope="module")
def by_clang(tmp_path_factory):
    """A Mac's compiler."""
    require_programs("clang")
    return build(tmp_path_factory.mktemp("clang"), "clang", *STRICT_FLAGS)


@pytest.fixture(scope="module")
def for_arm(tmp_path_factory):
    if platform.machine() in ("aarch64", "arm64"):
        pytest.skip("NEON runs natively here")
    require_programs("aarch64-linux-gnu-gcc", "qemu-aarch64")
    return build(tmp_path_factory.mktemp("arm"), "aarch64-linux-gnu-gcc", "-static", *STRICT_FLAGS)


@pytest.fixture(scope="module")
def for_arm_by_clang(tmp_path_factory):
    require_programs("clang", "aarch64-linux-gnu-gcc", "qemu-aarch64")
    return build(tmp_path_factory.mktemp("arm-clang"), "clang", "--target=aarch64-linux-gnu", *STRICT_FLAGS)


def test_the_extension_was_built():
    assert SETS[-1:] == ("portable",)


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="needs Linux's list of CPU features")
def test_every_set_that_the_cpu_has_is_offered():
    features = Path("/proc/cpuinfo").read_text().split()
    names = {"avx2": "avx2", "avx_vnni": "avx_vnni", "avx512_vnni": "avx512_vnni", "asimddp": "neon"}
    names |= {"i8mm": "neon_i8mm"}
    for feature, name in names.items():
        assert (name in SETS) == (feature in features)


@each_case
@pytest.mark.parametrize("instruction_set", SETS)
def test_matches_the_reference(case, instruction_set):
    runtime = Runtime(3, instruction_set)
    check(case, lambda half: CpuOps(CAPACITY, runtime, half), repeats=4)


@in_ci_only
@each_case
@pytest.mark.parametrize("instruction_set", SETS)
def test_is_clean_under_the_sanitizers(case, instruction_set, sanitized):
    check(case, lambda half: ReplayedOps([sanitized, instruction_set], half), repeats=1)


@in_ci_only
@each_case
@pytest.mark.parametrize("instruction_set", SETS)
def test_matches_the_reference_when_clang_builds_it(case, instruction_set, by_clang):
    check(case, lambda half: ReplayedOps([by_clang, instruction_set], half), repeats=1)


@in_ci_only
@each_case
def test_neon_matches_the_reference_when_clang_builds_it(case, for_arm_by_clang):
    check(case, lambda half: ReplayedOps(["qemu-aarch64", "-cpu", "max", for_arm_by_clang, "neon"], half), repeats=1)


@each_case
def test_neon_matches_the_reference(case, for_arm):
    check(case, lambda half: ReplayedOps(["qemu-aarch64", "-cpu", "neoverse-n1", for_arm, "neon"], half), repeats=2)


@pytest.mark.parametrize("case", MATRIX_CASES, ids=lambda case: case.__name__)
def test_i8mm_gives_the_bits_of_plain_neon(case, for_arm):
    for seed, form in enumerate(FORMATS):
        paired, plain = (
            results(case, ReplayedOps(["qemu-aarch64", "-cpu", "max", for_arm, name], True), seed, (form,))
            for name in ("neon_i8mm", "neon")
        )
        assert largest_error(paired, plain) == 0, form


def test_an_arm_cpu_without_i8mm_is_not_offered_it(for_arm):
    assert subprocess.run(["qemu-aarch64", "-cpu", "neoverse-n1", for_arm, "neon_i8mm"], input=b"").returncode == 3


@pytest.mark.parametrize("instruction_set", SETS)
@pytest.mark.parametrize("bits", AFFINE_BITS)
@pytest.mark.parametrize("group", [16, 32])
def test_the_largest_products_do_not_overflow(instruction_set, bits, group):
    ops = CpuOps(4, Runtime(1, instruction_set))
    codes = np.repeat(np.array([[0], [2**bits - 1]], np.uint8), 64, axis=1)
    matrix = Affine.pack(codes, np.ones((2, 64 // group)), bits=bits, group=group)
    x, out, placed = ops.buffer(64), ops.buffer(2), ops.matrix(matrix)
    x[:] = np.array([127, -127, 127, -127], np.float32)[:, None]
    step = ops.record(lambda: ops.linear(x, [(out, placed)]))
    for count in (1, 4):
        step.run([Chunk(count)])
        np.testing.assert_array_equal(out[:count], x[:count] @ matrix.expand().T)


@pytest.mark.parametrize("case", MATRIX_CASES + LAYER_CASES, ids=lambda case: case.__name__)
def test_tasks_cut_for_many_threads_give_the_same_bits(case):
    alone, many = Runtime(1), Runtime(64, is_model=True)
    for seed, arguments in enumerate([(form,) for form in FORMATS] if case in MATRIX_CASES else [()] * 10):
        found, expected = (results(case, CpuOps(CAPACITY, runtime), seed, arguments) for runtime in (many, alone))
        assert largest_error(found, expected) == 0, (seed, arguments)


def test_a_wide_row_is_shared_among_more_threads_than_there_are_cores():
    rng, rows = np.random.default_rng(0), []
    matrix, values = random_matrix(rng, "affine4-64-offset", 700, 5000), normal(rng, 2, 5000)
    for threads in (1, 24):
        ops = CpuOps(2, Runtime(threads))
        x, gate, out, placed = ops.buffer(5000), ops.buffer(4), ops.buffer(700), ops.matrix(matrix)
        inner, x[:], gate[:] = ops.buffer(5000), values, values[:, :4]

        def operations(ops=ops, x=x, gate=gate, inner=inner, out=out, placed=placed):
            ops.gate(inner, gate, x, "silu")
            ops.gate(inner, x, inner, "gelu")
            ops.linear(inner, [(out, placed)])

        step = ops.record(operations)
        for _ in range(200):
            out[:] = 0
            step.run([Chunk(2)])
            rows.append(out.tobytes())
    assert len(set(rows)) == 1


def test_an_arm_cpu_without_dot_products_is_not_offered_neon(for_arm):
    assert subprocess.run(["qemu-aarch64", "-cpu", "cortex-a53", for_arm, "neon"], input=b"").returncode == 3
