"""A place where a model can run."""

from dataclasses import dataclass, replace

from chatui.engines.core.errors import ChatuiError, summary
from chatui.engines.core.progress import Monitor, Progress
from chatui.kernels.cpu import instruction_sets
from chatui.kernels.cuda import KernelFailure
from chatui.kernels.ops import Ops


@dataclass(frozen=True, kw_only=True)
class Device:
    name: str
    kernels: str
    threads: int
    sixteen_bits: bool
    free_bytes: int
    has_bfloat16: bool = True

    @property
    def runs_c_kernels(self) -> bool:
        return self.kernels in instruction_sets()

    @property
    def is_card(self) -> bool:
        return self.name.startswith("cuda")

    @property
    def precision(self) -> str:
        """Of torch's and Triton's buffers."""
        return "float32" if not self.sixteen_bits else "bfloat16" if self.has_bfloat16 else "float16"

    def start(self, monitor: Monitor) -> "Device":
        """Makes sure that torch can compute on this GPU, and learns how much is really free."""
        monitor.report(Progress("Starting the GPU"))
        import torch

        try:
            torch.ones(1, device=self.name).add(1).item()
            if self.is_card:
                torch.cuda.empty_cache()
                return replace(self, free_bytes=torch.cuda.mem_get_info(self.name)[0])
        except (RuntimeError, AssertionError) as error:  # A torch without CUDA asserts.
            raise ChatuiError(f"torch cannot use {self.name}: {summary(error)}.") from error
        return self

    def open(self, capacity: int, monitor: Monitor | None = None) -> Ops:
        if self.runs_c_kernels:
            from chatui.kernels.cpu.ops import CpuOps
            from chatui.kernels.cpu.runtime import Runtime

            try:
                return CpuOps(capacity, Runtime(self.threads, self.kernels), half_cache=self.sixteen_bits)
            except OSError as error:
                raise ChatuiError(f"The system refused {self.threads} threads. Choose fewer with --threads.") from error

        import torch

        torch.set_num_threads(self.threads)
        dtype = getattr(torch, self.precision)
        if self.kernels == "triton":
            try:
                from chatui.kernels.cuda.ops import TritonOps
            except Exception as error:
                raise KernelFailure(f"Triton did not start: {summary(error)}") from error
            return TritonOps(capacity, self.name, dtype, (monitor or Monitor()).notice)
        if self.name == "mps":
            from chatui.kernels.mps.ops import MpsOps

            return MpsOps(capacity, self.name, dtype, (monitor or Monitor()).notice)
        from chatui.kernels.reference.ops import TorchOps

        return TorchOps(capacity, self.name, dtype)
