"""Compiles Triton kernels for cards that are not here. Run as a program: Triton cannot both interpret and compile.

Usage: ahead_of_time.py ARCHITECTURE DTYPE STRIDE. Prints a JSON line for each distinct kernel.
"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from chatui.kernels.cases.trials import every_kernel
from chatui.kernels.cuda.launch import Launch
from chatui.kernels.cuda.ops import TritonOps


class AbsentCard:
    """As much of a Triton driver as compiling asks for."""

    def __init__(self, architecture):
        self.target = GPUTarget("cuda", architecture, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def main(architecture, dtype, stride):
    triton.runtime.driver.set_active(AbsentCard(architecture))
    launches, seen = [], set()
    Launch.__call__ = lambda launch: launches.append(launch)
    for trial in every_kernel():
        ops = TritonOps(trial.capacity, "cpu", dtype)
        ops.processors = 132
        trial.run(ops)
    by_kernel = {}
    for launch in launches:
        by_kernel.setdefault(launch.kernel.fn.__name__, []).append(launch)
    for name, alike in by_kernel.items():
        for launch in alike[::stride]:
            compiled = launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.constants)
            if compiled.hash not in seen:
                seen.add(compiled.hash)
                instructions = sorted(set(re.findall(r"^\s+(?:@\S+ )?([a-z][\w.:]+)[ \t;]", compiled.asm["ptx"], re.M)))
                report = {"name": name, "shared": compiled.metadata.shared, "cubin": len(compiled.asm["cubin"])}
                print(json.dumps({**report, "instructions": instructions}), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), getattr(torch, sys.argv[2]), int(sys.argv[3]))
