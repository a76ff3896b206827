"""A plan in torch's terms: the device, the dtype and the threads of a module."""

from dataclasses import dataclass, replace

import torch

from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor
from chatui.engines.hardware import Device, cpu_device
from chatui.engines.planning.plan import Plan
from chatui.engines.planning.planner import context_limit_notice

FEW_PARAMETERS = 2_000_000  # So little work for each operation that threads would mostly wait for each other.


@dataclass(frozen=True, kw_only=True)
class Placement:
    compute_device: Device
    quant: str
    bf16: bool
    spreads: bool
    """Whether accelerate lays the model out over all the GPUs, and over RAM if they are full."""

    @property
    def device(self) -> str:
        return self.compute_device.name

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.bf16 else torch.float32


def place(plan: Plan, parameters: int, options: LoadOptions, monitor: Monitor) -> Placement:
    """Also sets torch's thread count."""
    compute_device = plan.gpu or cpu_device(options, monitor)
    if parameters < FEW_PARAMETERS and not options.threads:
        compute_device = replace(compute_device, threads=1)
    torch.set_num_threads(compute_device.threads)
    return Placement(compute_device=compute_device, quant=plan.quant, bf16=plan.bf16, spreads=plan.place == "spread")


def limit_context(context: int, trained: int | None, options: LoadOptions, monitor: Monitor) -> int:
    """The built module may know a trained length that its config file, and so the planner, did not."""
    if not trained or trained < 0 or context <= trained:
        return context
    if options.context:
        monitor.notice(context_limit_notice(options.context, trained))
    return trained
