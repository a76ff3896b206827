"""A GPU made of the CPU: Triton compiles and launches as it does for a real one, and the PTX then runs as C.

Unlike Triton's interpreter, this has bfloat16, threads, barriers, shared memory and tensor cores, and it refuses an
access that is misaligned or outside the kernel's tensors. It leaves out ptxas, and says nothing about speed.
"""

import ctypes
import functools
import hashlib
import os
import subprocess
from pathlib import Path

import torch
import triton
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from chatui.kernels.cuda import ops
from chatui.kernels.cuda.launch import Launch
from support.emulated_gpu.translation import Kernel

HERE = Path(__file__).parent
SHARED_BYTES = {80: 163 << 10, 90: 227 << 10}
PROCESSORS = {80: 108, 90: 132}
GRID_LIMITS = (2**31 - 1, 65535, 65535)
LAUNCH_FAILED = 719
OPTIMIZATION = "-O0"  # The tests' kernels take longer to compile than to run.
POINTER = ctypes.POINTER
OnLaunch = ctypes.CFUNCTYPE(ctypes.c_int, POINTER(ctypes.c_uint), ctypes.c_size_t, POINTER(ctypes.c_void_p))


class MachineLaunch(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        *((name, ctypes.c_uint) for name in ("threads", "shared_bytes", "range_count")),
        *((name, POINTER(ctypes.c_uint64)) for name in ("ranges", "parameters")),
    )


def build(source, name, *flags):
    """Kept beside Triton's own cache."""
    key = hashlib.sha256((source + str(flags) + (HERE / "machine.h").read_text()).encode()).hexdigest()
    library = Path(triton.knobs.cache.dir) / "emulated" / key / name
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        draft = library.with_name(f"draft-{os.getpid()}")
        command = ["cc", "-shared", "-fPIC", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", f"-I{HERE}"]
        subprocess.run([*command, *flags, "-o", draft, "-xc", "-", "-lm"], input=source.encode(), check=True)
        draft.rename(library)
    return library


@functools.cache
def translated(ptx):
    kernel = Kernel(ptx)
    run = ctypes.CDLL(build(kernel.source, "kernel.so", OPTIMIZATION)).run
    run.restype = ctypes.c_char_p
    return run, kernel.parameter_sizes


def words(values):
    return (ctypes.c_uint64 * len(values))(*values)


class EmulatedGpu:
    """There is one for the rest of the process. `TritonOps` on the device `cpu` then run on it."""

    def __init__(self, architecture):
        path = build((HERE / "driver.c").read_text(), "libcuda.so.1", "-Wl,-soname,libcuda.so.1")
        self._driver, self._ptx, self._storages = ctypes.CDLL(path), {}, []
        self._on_launch = OnLaunch(self._launch)
        ctypes.c_void_p.in_dll(self._driver, "on_launch").value = ctypes.cast(self._on_launch, ctypes.c_void_p).value
        ctypes.c_int.in_dll(self._driver, "shared_limit").value = SHARED_BYTES[architecture]
        ops.INTERPRETER_SM_COUNT = PROCESSORS[architecture]
        torch.use_deterministic_algorithms(True, warn_only=True)  # Which fills what `torch.empty` gives with NaN.
        triton.knobs.nvidia.libcuda_path = str(path.parent)
        driver = triton.backends.backends["nvidia"].driver()
        driver.get_current_target = lambda: GPUTarget("cuda", architecture, 32)
        driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device: 0
        triton.runtime.driver.set_active(driver)
        self._watch()

    def _watch(self):
        """The driver sees only machine code and addresses, so the PTX and the tensors are noted on the way."""
        load, start = CompiledKernel._init_handles, Launch.__call__

        def loading(kernel):
            load(kernel)
            self._ptx[kernel.function] = kernel.asm["ptx"]

        def starting(launch):
            self._storages = [each.untyped_storage() for each in tree_leaves(launch.arguments) if torch.is_tensor(each)]
            start(launch)
            self._storages = []

        CompiledKernel._init_handles, Launch.__call__ = loading, starting

    def _launch(self, config, function, parameters):
        try:
            fault = self._run(config[:3], config[3], config[6], self._ptx[function], parameters)
        except Exception as error:  # It could not pass through the C that called this.
            fault = repr(error).encode()
        if fault:
            (ctypes.c_char * 400).in_dll(self._driver, "last_error").value = fault[:399]
        return LAUNCH_FAILED if fault else 0

    def _run(self, grid, threads, shared_bytes, ptx, parameters):
        if any(size > limit for size, limit in zip(grid, GRID_LIMITS, strict=True)):
            return b"the grid is too large"
        run, sizes = translated(ptx)
        values = [int.from_bytes(ctypes.string_at(parameters[i], size), "little") for i, size in enumerate(sizes)]
        ranges = [edge for each in self._storages for edge in (each.data_ptr(), each.data_ptr() + each.nbytes())]
        launch = MachineLaunch(tuple(grid), threads, shared_bytes, len(self._storages), words(ranges), words(values))
        return run(ctypes.byref(launch))
