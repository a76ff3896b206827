"""The kernels compile for Ampere, Hopper and Blackwell, which takes no GPU. CI compiles every variant of each."""

import importlib
import json
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

from chatui.kernels import cuda

triton = pytest.importorskip("triton", reason="Triton installs on Linux only")
pytestmark = pytest.mark.timeout(2400)  # With an empty Triton cache, all the variants take 15 minutes on an older CPU.

SHARED_KIB = {80: 163, 86: 99, 90: 227, 120: 99}  # The most that one block may have.


@pytest.fixture(scope="module")
def compiled():
    program = Path(__file__).parents[2] / "support" / "ahead_of_time.py"
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-P", program, *["--all"] * bool(os.environ.get("CI"))]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr[-3000:]
    return [json.loads(line) for line in result.stdout.splitlines()]


def is_kernel(name, value):
    return name.endswith("_kernel") and isinstance(value, triton.KernelInterface)


def test_every_kernel_compiles_for_each_gpu_in_every_precision(compiled):
    modules = [importlib.import_module(f"{cuda.__name__}.{each.name}") for each in pkgutil.iter_modules(cuda.__path__)]
    names = {name for module in modules for name, value in vars(module).items() if is_kernel(name, value)}
    assert {(kernel["name"], kernel["architecture"], kernel["dtype"]) for kernel in compiled if kernel["cubin"]} == {
        (name, architecture, dtype)
        for name in names
        for architecture in SHARED_KIB
        for dtype in ("bfloat16", "float16", "float32")
    }


def test_every_kernel_fits_the_shared_memory_of_its_gpu(compiled):
    too_large = [kernel for kernel in compiled if kernel["shared"] > 1024 * SHARED_KIB[kernel["architecture"]]]
    assert not [(kernel["name"], kernel["architecture"], kernel["dtype"], kernel["shared"]) for kernel in too_large]


def test_products_in_16_bits_use_the_tensor_cores(compiled):
    for kernel in compiled:
        if kernel["name"] in ("matmul_kernel", "expert_matmul_kernel", "attend_kernel", "window_kernel"):
            uses_them = any("mma" in instruction for instruction in kernel["instructions"])
            assert uses_them == (kernel["dtype"] != "float32")


def test_unpacking_takes_no_barrier_for_each_weight(compiled):
    unpacking = [kernel for kernel in compiled if kernel["name"] in ("matvec_kernel", "expand_kernel")]
    assert 0 < max(kernel["barriers"] for kernel in unpacking) < 16


def test_the_matrix_vector_kernels_keep_subnormals(compiled):
    for kernel in compiled:
        if "matvec" in kernel["name"]:
            assert any(instruction.startswith("fma.rn.f32") for instruction in kernel["instructions"])
            assert not [instruction for instruction in kernel["instructions"] if "ftz" in instruction]
