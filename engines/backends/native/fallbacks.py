"""Building an engine on a GPU that may be wrong, lack its kernels or be fuller than it seemed."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from chatui.engines.backends.native import gpu_check
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor
from chatui.engines.hardware import Device
from chatui.engines.hardware.out_of_memory import clear_tracebacks, is_out_of_memory, release
from chatui.engines.planning.guard import out_of_memory_error, replan
from chatui.engines.planning.plan import Plan
from chatui.kernels.ops import KernelFailure

T = TypeVar("T")
_SMALLER_SPLITS = 2
_SHARE_AFTER_FAILURE = 0.85


def build_with_fallbacks(
    name: str, plan: Plan, options: LoadOptions, monitor: Monitor, build: Callable[[Plan], T]
) -> T:
    """After a failure, the planner chooses again from what is left: torch's operations, less memory, or the CPU."""
    is_split_ours = options.gpu_layers is None and not options.cpu_experts
    smaller_splits = _SMALLER_SPLITS if is_split_ours else 0
    while True:
        try:
            if plan.gpu and (plan.is_native or plan.quant != "none"):  # Otherwise none of our kernels runs.
                gpu_check.check_gpu(plan.gpu, plan.quant, options.cache_dir, monitor)
            return build(plan)
        except BaseException as error:
            clear_tracebacks(error)
            release(plan.gpu.name if plan.gpu else "cpu")
            gpu: Device | None
            if plan.gpu and is_out_of_memory(error) and plan.place == "split" and smaller_splits:
                smaller_splits -= 1
                monitor.notice(f"{plan.gpu.name} ran out of memory, so less of the model goes there.")
                gpu = replace(plan.gpu, free_bytes=int(_SHARE_AFTER_FAILURE * plan.gpu_bytes))
            elif plan.is_native and is_out_of_memory(error):
                raise out_of_memory_error(name, plan) from error
            elif plan.gpu and isinstance(error, KernelFailure | gpu_check.GpuMismatch):
                gpu = _without_what_failed(plan.gpu, error, options, monitor)
            else:
                raise
        plan = replan(name, plan, replace(plan.machine, gpu=gpu), options, monitor)


def _without_what_failed(gpu: Device, error: Exception, options: LoadOptions, monitor: Monitor) -> Device | None:
    problem = f"A Triton kernel failed ({error})"
    if isinstance(error, gpu_check.GpuMismatch):
        problem = f"{gpu.name} gave wrong results with the {gpu.kernels} kernels: {error}"
    advice = "`chatui doctor --report FILE` writes what we need to mend that."
    if gpu.kernels == "triton":
        monitor.notice(f"{problem}, so the GPU has only torch's operations, which are slower. {advice}")
        return replace(gpu, kernels="torch")
    if options.device != "auto":
        raise ChatuiError(f"{problem}. Use --device cpu. {advice}") from error
    monitor.notice(f"{problem}, so the CPU runs the model. {advice}")
    return None
