"""Whether a Mac's GPU or its CPU should run a model. Either can be the faster, so they are timed, once."""

import contextlib
import json
import platform
import sys
import time
from pathlib import Path

from chatui.engines.core.errors import Cancelled, ChatuiError, summary
from chatui.engines.core.files import read_json_object, replacing
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.paths import cache_folder
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.hardware.cores_and_memory import available_memory

VERSION = 1
PACKED_ON_GPU = ("int8", "int4", "Q8_0", "Q4_0", "Q4_1")
GPU_SHARE = 2 / 3  # Of all memory: about what macOS lets the GPU hold.
RACE_SHAPE, RACE_PROMPT, RACE_REPLY = "smollm2-360m", 64, 32


def has_gpu() -> bool:
    return (sys.platform, platform.machine()) == ("darwin", "arm64")


def free_bytes() -> int:
    """The GPU has no memory of its own."""
    import psutil

    return min(available_memory(), int(psutil.virtual_memory().total * GPU_SHARE))


def prefers_gpu(stored_quant: str | None, options: LoadOptions, monitor: Monitor) -> bool:
    path = cache_folder(options.cache_dir) / "faster-device.json"
    if (_remembered(path) or _race(path, options, monitor)) != "mps":
        return False
    if stored_quant and stored_quant not in PACKED_ON_GPU:
        monitor.notice(f"The CPU runs this model, because the Apple GPU has no packed kernel for {stored_quant}.")
        return False
    return True


def _conditions() -> dict[str, object]:
    from importlib.metadata import version

    return {"version": VERSION, "system": platform.platform(), "chatui": version("chatui"), "torch": version("torch")}


def _remembered(path: Path) -> str | None:
    try:
        record = read_json_object(path)
    except (ChatuiError, OSError):
        return None
    is_current = all(record.get(key) == value for key, value in _conditions().items())
    return record["faster"] if is_current and record.get("faster") in ("cpu", "mps") else None


def _race(path: Path, options: LoadOptions, monitor: Monitor) -> str:
    monitor.report(Progress("Timing the GPU and the CPU (first time only)"))
    seconds = {"cpu": turn_seconds("cpu", options, monitor)}
    try:
        seconds["mps"] = turn_seconds("mps", options, monitor)
    except Cancelled:
        raise
    except Exception as error:  # Not remembered: the cause may pass.
        monitor.notice(f"The Apple GPU could not be timed ({summary(error)}), so the CPU runs the model.")
        return "cpu"
    faster = min(seconds, key=seconds.__getitem__)
    monitor.notice(
        f"A short test took {seconds['mps']:.2f} s on the GPU and {seconds['cpu']:.2f} s on the CPU, "
        f"so --device auto means {faster} from now on."
    )
    with contextlib.suppress(OSError):  # A cache that cannot be written costs only this timing again.
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(json.dumps({**_conditions(), "faster": faster, "seconds": seconds}).encode())
    return faster


def turn_seconds(device: str, options: LoadOptions, monitor: Monitor) -> float:
    """The better of two short turns, each device at the precision that it would choose."""
    from chatui.engines.bench.shapes import random_engine

    def turn() -> float:
        engine.rewind(0)
        start = time.perf_counter()
        engine.feed(range(RACE_PROMPT), "last")
        for token in range(RACE_REPLY):
            monitor.check()
            engine.feed([token], "last")
        return time.perf_counter() - start

    chosen = LoadOptions(device=device, threads=options.threads, context=RACE_PROMPT + RACE_REPLY)
    with contextlib.closing(random_engine(RACE_SHAPE, chosen)) as engine:
        return min(turn(), turn())
