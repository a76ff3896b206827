"""Puts a model on the device that suits it, and falls back or explains when that fails."""

from collections.abc import Callable
from dataclasses import replace

from chatui.engines.backends.native.builder import build_engine
from chatui.engines.backends.native.engine import NativeEngine
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import SMALLEST_CONTEXT, LoadOptions
from chatui.engines.core.progress import Monitor
from chatui.engines.core.units import size
from chatui.engines.hardware import Device, choose_device, cpu_device
from chatui.engines.hardware.out_of_memory import is_out_of_memory, let_go, release
from chatui.engines.models.allocator import Inventory
from chatui.engines.models.architecture import Architecture
from chatui.engines.models.weights import Weights
from chatui.engines.planning.planner import Plan, make_plan, needed_bytes
from chatui.kernels.cuda import KernelFailure

# From a precision, and whether floats take 16 bits, to the weights and a key that names them.
ReadWeights = Callable[[str, bool], tuple[Weights, str]]


def start_engine(
    name: str, model: Architecture, inventory: Inventory, read: ReadWeights, options: LoadOptions, monitor: Monitor
) -> NativeEngine:
    device = _started_device(options, inventory, monitor)
    plan = make_plan(model, inventory, device, options, monitor)
    if plan.gpu_layers == 0:
        device = cpu_device(options, monitor)
        plan = make_plan(model, inventory, device, options, monitor)
    host = cpu_device(options, monitor) if plan.gpu_layers else None
    while True:
        try:
            return build_engine(model, *read(plan.quant, device.sixteen_bits), device, plan, monitor, host)
        except BaseException as error:
            let_go(error)
            release(device.name)
            if is_out_of_memory(error):
                raise _shortage(name, model, inventory, device, plan) from error
            if not isinstance(error, KernelFailure) or device.kernels != "triton":
                raise
            monitor.notice(f"A Triton kernel failed ({error}), so torch's operations run, which are slower.")
        device = replace(device, kernels="torch")


def _started_device(options: LoadOptions, inventory: Inventory, monitor: Monitor) -> Device:
    device = choose_device(options, monitor, inventory.stored_quant)
    try:
        return device if device.name == "cpu" else device.start(monitor)
    except ChatuiError as error:
        if options.device != "auto":
            raise ChatuiError(f"{error} Run chatui doctor, or use --device cpu.") from error
        monitor.notice(f"{error} The CPU runs the model.")
        return cpu_device(options, monitor)


def _shortage(name: str, model: Architecture, inventory: Inventory, device: Device, plan: Plan) -> ChatuiError:
    needed = needed_bytes(model, inventory, device, plan)
    room = min(device.free_bytes, 0.85 * needed)  # If the plan seemed to fit, there was less room than it seemed.
    shorter = (plan.context >> halvings for halvings in range(1, (plan.context // SMALLEST_CONTEXT).bit_length()))
    fewer = range((plan.gpu_layers or model.layers) - 1, 0, -1) if device.is_card else ()
    families = (
        {f"--context {context}": replace(plan, context=context) for context in shorter},
        {f"--quant {quant}": replace(plan, quant=quant) for quant in ("int8", "int4") if not inventory.stored_quant},
        {f"--gpu-layers {count}": replace(plan, gpu_layers=count) for count in fewer},
    )
    fitting = [
        [flag for flag, other in family.items() if needed_bytes(model, inventory, device, other) <= room]
        for family in families
    ]
    ways = [flags[0] for flags in fitting if flags] + ["--device cpu"] * (device.name != "cpu")
    return ChatuiError(
        f"There is not enough memory{'' if device.name == 'cpu' else ' on ' + device.name} for {name}, which needs "
        f"about {size(needed)} with {plan.context:,} tokens of context. "
        + (f"It should fit with {' or '.join(ways)}." if ways else "Close other programs, or choose a smaller model.")
    )
