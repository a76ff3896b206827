"""Compiles Triton kernels for GPUs that are not here. Run as a program: Triton cannot both interpret and compile.

Prints a JSON line for each kernel. With --all it compiles every variant, which takes minutes.
"""

import itertools
import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from chatui.kernels.cuda.launch import Launch
from chatui.kernels.cuda.ops import TritonOps
from chatui.kernels.selftest.trials import every_kernel


class AbsentGpu:
    """As much of a Triton driver as compiling asks for."""

    def __init__(self, architecture):
        self.target = GPUTarget("cuda", architecture, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.target.arch

    def get_current_stream(self, device):
        return 0


def launches_by_kernel(dtype):
    launches = {}
    Launch.__call__ = lambda launch: launches.setdefault(launch.kernel.fn.__name__, []).append(launch)
    for trial in every_kernel():
        ops = TritonOps(trial.capacity, "cpu", getattr(torch, dtype))
        ops.sm_count = 132
        trial.run(ops)
    return launches


def main(every_variant):
    """Otherwise one variant of each kernel for each target: a different one each time."""
    targets = itertools.product(("bfloat16", "float16", "float32"), (80, 86, 90, 120))
    for turn, (dtype, architecture) in enumerate(targets):
        triton.runtime.driver.set_active(AbsentGpu(architecture))
        for name, alike in launches_by_kernel(dtype).items():
            for launch in alike if every_variant else [alike[(2 + 3 * turn) % len(alike)]]:
                compiled = launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.constants)
                instructions = sorted(set(re.findall(r"^\s+(?:@\S+ )?([a-z][\w.:]+)[ \t;]", compiled.asm["ptx"], re.M)))
                about = {"name": name, "dtype": dtype, "architecture": architecture, "instructions": instructions}
                about["barriers"] = len(re.findall(r"\bbar(?:rier)?\.sync", compiled.asm["ptx"]))
                print(json.dumps({**about, "shared": compiled.metadata.shared, "cubin": len(compiled.asm["cubin"])}))


if __name__ == "__main__":
    main("--all" in sys.argv)
