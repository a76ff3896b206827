"""What this machine has free, and how fast it reads its memory."""

import platform
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace

import msgspec

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import replacing
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.paths import cache_folder
from chatui.engines.core.progress import Monitor
from chatui.engines.hardware.cores_and_memory import available_memory, compute_threads
from chatui.kernels.cpu import instruction_sets

VERSION = 1
_PROBE_BYTES = 256 << 20
_KEPT_MEASUREMENTS = 8
_MEASURE_AGAIN_AFTER_S = 600


@dataclass(frozen=True)
class Machine:
    """Bandwidths are bytes a second, or 0 if unknown. `card_bytes` is free on the card that a load would take."""

    free_bytes: int
    runs_c_kernels: bool = True
    bandwidth: float = 0.0
    card_bytes: int = 0
    all_cards_bytes: int = 0
    card_bandwidth: float = 0.0


def this_machine(options: LoadOptions) -> Machine:
    """Without the CPU's bandwidth, which `measured` adds."""
    from chatui.engines.hardware import choose_device, cuda

    free = available_memory()
    # A Mac's GPU shares the CPU's memory, and choosing between the two would take a timing.
    if sys.platform != "darwin":
        with suppress(ChatuiError):  # A load says what is wrong with the chosen device.
            device = choose_device(options, Monitor())
            if not device.is_card:
                return Machine(free, device.runs_c_kernels)
            found = cuda.visible_cards()
            return Machine(
                free,
                bool(instruction_sets()),
                card_bytes=max(device.free_bytes, 1),
                all_cards_bytes=sum(
                    card.free_bytes for card in found if options.device in ("auto", "cuda", card.device)
                ),
                card_bandwidth=next(card.bandwidth for card in found if card.device == device.name),
            )
    return Machine(free, bool(instruction_sets()))


def measured(machine: Machine, options: LoadOptions, *, is_busy: bool = False) -> Machine:
    """A measurement takes a fifth of a second. The best of the last few counts, as other work can only slow it."""
    threads = compute_threads(options.threads)
    record = cache_folder(options.cache_dir) / "profiles" / f"bandwidth-{platform.node()}-{threads}.v{VERSION}.json"
    results: list[float] = []
    is_due = True
    with suppress(OSError, ValueError):
        results = msgspec.json.decode(record.read_bytes(), type=list[float])
        is_due = not results or time.time() - record.stat().st_mtime > _MEASURE_AGAIN_AFTER_S
    if is_due and not is_busy and machine.runs_c_kernels and machine.free_bytes > 2 * _PROBE_BYTES:
        from chatui.kernels.cpu.bandwidth import BandwidthProbe

        with suppress(OSError, MemoryError):
            probe = BandwidthProbe(threads, _PROBE_BYTES)
            results.append(max(probe.bytes_per_second(2) for _ in range(6)))
            with replacing(record) as file:
                file.write(msgspec.json.encode(results[-_KEPT_MEASUREMENTS:]))
    return replace(machine, bandwidth=max(results, default=0.0))
