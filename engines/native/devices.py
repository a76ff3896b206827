"""Which kernels run a model on this machine."""

import os
from dataclasses import dataclass

from chatui.engines.errors import ChatuiError
from chatui.engines.monitor import Monitor
from chatui.engines.options import LoadOptions
from chatui.engines.resources import available_memory, compute_threads
from chatui.kernels.cpu import instruction_sets
from chatui.kernels.ops import Ops


@dataclass(frozen=True, kw_only=True)
class Device:
    name: str
    kernels: str
    threads: int
    sixteen_bits: bool
    free_bytes: int

    @property
    def runs_c_kernels(self) -> bool:
        return self.kernels in instruction_sets()

    def open(self, capacity: int) -> Ops:
        if self.runs_c_kernels:
            from chatui.kernels.cpu.ops import CpuOps
            from chatui.kernels.cpu.runtime import Runtime

            try:
                return CpuOps(capacity, Runtime(self.threads, self.kernels), half_cache=self.sixteen_bits)
            except OSError as error:
                raise ChatuiError(f"The system refused {self.threads} threads. Choose fewer with --threads.") from error

        import torch

        from chatui.kernels.reference.ops import TorchOps

        torch.set_num_threads(self.threads)
        return TorchOps(capacity, self.name, torch.bfloat16 if self.sixteen_bits else torch.float32)


def choose_device(options: LoadOptions, monitor: Monitor) -> Device:
    if options.device not in ("auto", "cpu"):
        raise ChatuiError(f"The native engine does not run on {options.device}. Use --engine transformers.")
    kernels = _cpu_kernels(monitor)
    return Device(
        name="cpu",
        kernels=kernels,
        threads=compute_threads(options.threads),
        # Few CPUs multiply bfloat16 quickly; our kernels only store it.
        sixteen_bits=kernels != "torch" if options.bf16 is None else options.bf16,
        free_bytes=available_memory(),
    )


def _cpu_kernels(monitor: Monitor) -> str:
    choices = (*instruction_sets(), "torch")
    if asked := os.environ.get("CHATUI_KERNELS"):
        if asked not in choices:
            raise ChatuiError(f"CHATUI_KERNELS is {asked!r}, but this machine runs only {', '.join(choices)}.")
        return asked
    if choices[0] == "torch":
        monitor.notice(
            "chatui was installed without its C kernels, so it runs on torch, several times slower. "
            "Install a C compiler (gcc or clang), then install chatui again."
        )
    elif choices[0] == "portable":
        monitor.notice("This CPU has neither AVX2 nor NEON dot products, so the slower portable kernels run.")
    return choices[0]
