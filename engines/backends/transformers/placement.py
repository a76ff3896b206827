"""Where a torch module runs, at what precision and with how long a context."""

from dataclasses import dataclass, replace

import torch

from chatui.engines.core.options import DEFAULT_CONTEXT, LoadOptions
from chatui.engines.core.progress import Monitor
from chatui.engines.core.units import size
from chatui.engines.hardware import Device, apple, choose_device, cuda
from chatui.engines.planning.planner import BITS_PER_WEIGHT

USABLE_SHARE = 0.8  # The rest is for the cache and the activations.
FEW_PARAMETERS = 2_000_000  # So little work for each operation that threads would mostly wait for each other.


@dataclass(frozen=True, kw_only=True)
class Placement:
    home: Device
    quant: str
    bf16: bool
    spreads: bool
    """Whether accelerate lays the model out over all the cards, and over the host's memory if they are full."""

    @property
    def device(self) -> str:
        return self.home.name

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.bf16 else torch.float32


def choose_placement(options: LoadOptions, parameters: int, monitor: Monitor, *, can_spread: bool) -> Placement:
    """`can_spread` says that the engine can use several cards, which packed layers cannot."""
    is_mac = options.device == "auto" and apple.has_gpu()  # Only our C kernels can beat a Mac's GPU.
    threads = options.threads or (1 if parameters < FEW_PARAMETERS else None)
    home = choose_device(replace(options, device="mps" if is_mac else options.device, threads=threads), monitor)
    can_spread = can_spread and home.is_card and ":" not in options.device
    own_room = USABLE_SHARE * home.free_bytes
    room = USABLE_SHARE * sum(card.free_bytes for card in cuda.visible_cards()) if can_spread else own_room
    bf16, quant = True if options.bf16 is None and home.name != "cpu" else options.bf16, options.quant
    if quant == "auto":
        quant = "none"
        if parameters * (4 if bf16 is False else 2) > room:
            fitting = (name for name, bits in BITS_PER_WEIGHT.items() if parameters * bits / 8 < own_room)
            quant = next(fitting, "none" if can_spread else "int4")
        if quant != "none":
            monitor.notice(f"Using {quant}, because the model does not fit in {size(home.free_bytes)} as floats.")
    if bf16 is None:  # Most CPUs compute float32 faster.
        bf16 = quant == "none" and parameters * 4 > room
        if bf16:
            monitor.notice("The weights do not fit in memory as float32, so they are kept as bfloat16.")
    torch.set_num_threads(home.threads)
    # One card is faster than several, which take turns.
    spreads = can_spread and quant == "none" and parameters * (2 if bf16 else 4) > own_room
    return Placement(home=home, quant=quant, bf16=bf16, spreads=spreads)


def choose_context(requested: int | None, trained: int | None, monitor: Monitor) -> int:
    context = requested or DEFAULT_CONTEXT
    if not trained or not 0 < trained < context:
        return context
    if requested:
        monitor.notice(f"This model's context holds at most {trained:,} tokens, so {requested:,} was lowered to that.")
    return trained
