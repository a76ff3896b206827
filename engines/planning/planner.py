"""Fits a model's precision and context to the memory at hand."""

import math
import re
from dataclasses import dataclass

from chatui.engines.backends.native.state_snapshots import MAX_COPIES
from chatui.engines.core.options import DEFAULT_CONTEXT, SMALLEST_CONTEXT, LoadOptions
from chatui.engines.core.progress import Monitor
from chatui.engines.core.units import size
from chatui.engines.hardware import Device
from chatui.engines.models.allocator import Inventory
from chatui.engines.models.architecture import Architecture
from chatui.engines.models.decoder import EMBEDDING, HEAD

WORKING_BYTES = 200_000_000  # The interpreter, the tokenizer and the buffers of a step.
BUFFER_BYTES_PER_HIDDEN = 40  # A GPU's chunks are long enough for their buffers to count.
BITS_PER_WEIGHT = {"int8": 8.5, "int4": 4.5}
_SENSITIVE = (".mlp.gate.weight", ".in_proj_a.weight", ".in_proj_b.weight")


@dataclass(frozen=True)
class Plan:
    quant: str
    context: int
    chunk_tokens: int
    gpu_layers: int | None = None  # Only if the model is not wholly on its card; 0 asks for a plan for the CPU.


def precision_of(name: str, quant: str) -> str:
    """Of one matrix, in a model that chatui quantizes. Routers and gates are small and sensitive: they stay floats."""
    if quant == "none" or name.endswith(_SENSITIVE):
        return "none"
    return "int8" if ".layers." not in name else quant


def matrix_bytes(inventory: Inventory, name: str, quant: str, sixteen_bits: bool) -> int:
    is_as_stored = quant == inventory.stored_quant
    if is_as_stored and name in inventory.packed_bytes:
        return inventory.packed_bytes[name]
    bits = BITS_PER_WEIGHT.get("none" if is_as_stored else precision_of(name, quant), 16 if sixteen_bits else 32)
    return int(math.prod(inventory.matrices[name]) * bits / 8)


def weight_bytes(inventory: Inventory, quant: str, sixteen_bits: bool) -> int:
    return sum(matrix_bytes(inventory, name, quant, sixteen_bits) for name in inventory.matrices)


def cache_bytes(inventory: Inventory, context: int, sixteen_bits: bool) -> int:
    states = inventory.state_values * 4 * (1 + MAX_COPIES)
    return inventory.cache_values_per_token * context * (2 if sixteen_bits else 4) + states


def layer_of(name: str) -> int | None:
    found = re.search(r"\.layers\.(\d+)\.", name)
    return int(found[1]) if found else None


def is_on_card(model: Architecture, name: str, gpu_layers: int) -> bool:
    """In a split, the card has the last layers and the head. A table that is only looked up needs no room there."""
    if (layer := layer_of(name)) is not None:
        return layer >= model.layers - gpu_layers
    return name == (EMBEDDING if model.tied else HEAD)


def needed_bytes(model: Architecture, inventory: Inventory, device: Device, plan: Plan) -> int:
    """On the device itself: in a split, on the card."""
    names, cache = list(inventory.matrices), cache_bytes(inventory, plan.context, device.sixteen_bits)
    if plan.gpu_layers is not None:
        names = [name for name in names if is_on_card(model, name, plan.gpu_layers)]
        cache = cache * plan.gpu_layers // model.layers
    buffers = 0 if device.name == "cpu" else plan.chunk_tokens * model.hidden * BUFFER_BYTES_PER_HIDDEN
    weights = sum(matrix_bytes(inventory, name, plan.quant, device.sixteen_bits) for name in names)
    return weights + cache + buffers + WORKING_BYTES


def make_plan(
    model: Architecture, inventory: Inventory, device: Device, options: LoadOptions, monitor: Monitor
) -> Plan:
    """Precision gives way first, then context, and last the wish to have the whole model on a card."""
    gpu_layers = _asked_layers(model, device, options, monitor)

    def planned(quant: str, context: int, layers: int | None = gpu_layers) -> Plan:
        return Plan(quant, context, _chunk_tokens(inventory, device if layers is None else None, context), layers)

    def fits(plan: Plan) -> bool:
        return needed_bytes(model, inventory, device, plan) <= device.free_bytes

    free = f"{size(device.free_bytes)} of free memory{'' if device.name == 'cpu' else ' on ' + device.name}"
    wanted = context = options.context or min(DEFAULT_CONTEXT, model.max_context)
    least = options.context or min(SMALLEST_CONTEXT, wanted)
    quant = _as_stored(inventory, options.quant, monitor)
    if quant == "auto":
        ladder = ["int8", "int4"] if device.runs_c_kernels or gpu_layers is not None else ["none", "int8", "int4"]
        quant = next((step for step in ladder if fits(planned(step, least))), ladder[-1])
    else:
        ladder = [quant]
    must_split = device.is_card and options.gpu_layers is None and not fits(planned(quant, least))
    if must_split:
        gpu_layers = next((count for count in range(model.layers, 0, -1) if fits(planned(quant, wanted, count))), 0)
    if gpu_layers == 0:
        if must_split:
            monitor.notice(f"Not one layer fits in {free}, so the CPU runs the model.")
        return planned(quant, context, 0)
    if quant != ladder[0]:
        monitor.notice(f"Using {quant}, because the model does not fit in {free} at a higher precision.")
    if must_split:
        monitor.notice(
            f"The model does not fit in {free}, so {gpu_layers} of its {model.layers} layers run there and the rest "
            "on the CPU, which is slower. --gpu-layers changes the share."
        )
    while context > least and not fits(planned(quant, context, gpu_layers)):
        context = max(least, context // 2)
    if context < wanted:
        monitor.notice(f"The context is {context:,} tokens instead of {wanted:,}, to fit in {free}.")
    if context > model.max_context:
        monitor.notice(f"The model was trained on {model.max_context:,} tokens, and may ramble beyond them.")
    return planned(quant, context, gpu_layers)


def _asked_layers(model: Architecture, device: Device, options: LoadOptions, monitor: Monitor) -> int | None:
    if device.is_card:
        return options.gpu_layers if options.gpu_layers is not None and options.gpu_layers < model.layers else None
    if options.gpu_layers and options.device != "cpu":
        monitor.notice(f"--gpu-layers applies only to a CUDA card, so the whole model runs on {device.name}.")
    return None


def _as_stored(inventory: Inventory, asked: str, monitor: Monitor) -> str:
    stored = inventory.stored_quant
    if stored is None or asked in ("auto", stored):
        return stored or asked
    if stored == "ternary":
        monitor.notice(f"A BitNet model runs only as ternary, so --quant {asked} does not apply.")
        return stored
    change = "expands it to floats, which is slower and no more exact" if asked == "none" else "rounds it a second time"
    monitor.notice(f"This model is already quantized ({stored}); --quant {asked} {change}.")
    return asked


def _chunk_tokens(inventory: Inventory, sole_device: Device | None, context: int) -> int:
    """Whole tiles of the kernels; fewer for large models on a CPU, whose chunks would keep a cancel waiting."""
    if sole_device and sole_device.name != "cpu":
        return min(context, 2048 if sole_device.kernels == "triton" else 512)
    return 264 if inventory.parameters < 2.5e9 else 132 if inventory.parameters < 6e9 else 72
