"""Fits a model's precision and context to the memory at hand."""

from dataclasses import dataclass

from chatui.engines.monitor import Monitor
from chatui.engines.native.architecture import Architecture
from chatui.engines.native.decoder import EMBEDDING, HEAD
from chatui.engines.native.devices import Device
from chatui.engines.native.parts import Inventory
from chatui.engines.options import LoadOptions

DEFAULT_CONTEXT = 8192
SMALLEST_CONTEXT = 1024
WORKING_BYTES = 200_000_000  # The interpreter, the tokenizer and the buffers of a step.
BITS_PER_WEIGHT = {"int8": 8.5, "int4": 4.5}


@dataclass(frozen=True)
class Plan:
    quant: str
    context: int
    chunk_tokens: int


def weight_bytes(inventory: Inventory, quant: str, sixteen_bits: bool) -> int:
    def bits(name: str) -> float:
        if quant == "none":
            return 16 if sixteen_bits else 32
        return BITS_PER_WEIGHT["int8" if name in (EMBEDDING, HEAD) else quant]

    return int(sum(rows * columns * bits(name) for name, (rows, columns) in inventory.matrices.items()) / 8)


def cache_bytes(inventory: Inventory, context: int, sixteen_bits: bool) -> int:
    return inventory.cache_values_per_token * context * (2 if sixteen_bits else 4)


def make_plan(model: Architecture, inventory: Inventory, device: Device, options: LoadOptions, monitor: Monitor) -> Plan:
    def fits(quant: str, context: int) -> bool:
        weights = weight_bytes(inventory, quant, device.sixteen_bits)
        return weights + cache_bytes(inventory, context, device.sixteen_bits) + WORKING_BYTES <= device.free_bytes

    free = f"{device.free_bytes / 1e9:.1f} GB of free memory"
    wanted = context = options.context or min(DEFAULT_CONTEXT, model.max_context)
    least = options.context or min(SMALLEST_CONTEXT, wanted)
    quant = options.quant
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


def _chunk_tokens(inventory: Inventory) -> int:
    """Whole tiles of the kernels; fewer for large models, whose chunks would keep a cancel waiting."""
    return 264 if inventory.parameters < 2.5e9 else 132 if inventory.parameters < 6e9 else 72
