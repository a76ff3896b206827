"""Fits a model's precision and context to the memory at hand."""

import math
from dataclasses import dataclass

from chatui.engines.monitor import Monitor
from chatui.engines.native.architecture import Architecture
from chatui.engines.native.devices import Device
from chatui.engines.native.parts import Inventory
from chatui.engines.native.state_copies import MAX_COPIES
from chatui.engines.options import LoadOptions

DEFAULT_CONTEXT = 8192
SMALLEST_CONTEXT = 1024
WORKING_BYTES = 200_000_000  # The interpreter, the tokenizer and the buffers of a step.
BITS_PER_WEIGHT = {"int8": 8.5, "int4": 4.5}
_SENSITIVE = (".mlp.gate.weight", ".in_proj_a.weight", ".in_proj_b.weight")


@dataclass(frozen=True)
class Plan:
    quant: str
    context: int
    chunk_tokens: int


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


def make_plan(
    model: Architecture, inventory: Inventory, device: Device, options: LoadOptions, monitor: Monitor
) -> Plan:
    def fits(quant: str, context: int) -> bool:
        weights = weight_bytes(inventory, quant, device.sixteen_bits)
        return weights + cache_bytes(inventory, context, device.sixteen_bits) + WORKING_BYTES <= device.free_bytes

    free = f"{device.free_bytes / 1e9:.1f} GB of free memory"
    wanted = context = options.context or min(DEFAULT_CONTEXT, model.max_context)
    least = options.context or min(SMALLEST_CONTEXT, wanted)
    quant = _as_stored(inventory, options.quant, monitor)
    if quant == "auto":
        ladder = ["int8", "int4"] if device.runs_c_kernels else ["none", "int8", "int4"]
        quant = next((step for step in ladder if fits(step, least)), ladder[-1])
        if quant != ladder[0]:
            monitor.notice(f"Using {quant}, because the model does not fit in {free} at a higher precision.")
    while context > least and not fits(quant, context):
        context = max(least, context // 2)
    if context < wanted:
        monitor.notice(f"The context is {context:,} tokens instead of {wanted:,}, to fit in {free}.")
    if context > model.max_context:
        monitor.notice(f"The model was trained on {model.max_context:,} tokens, and may ramble beyond them.")
    return Plan(quant, context, _chunk_tokens(inventory))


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


def _chunk_tokens(inventory: Inventory) -> int:
    """Whole tiles of the kernels; fewer for large models, whose chunks would keep a cancel waiting."""
    return 264 if inventory.parameters < 2.5e9 else 132 if inventory.parameters < 6e9 else 72
