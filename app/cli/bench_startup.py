"""Times a fresh `chatui run` from the start of its process to its first token, and watches its memory."""

import subprocess
import sys
import time
from dataclasses import dataclass, fields
from pathlib import Path

import psutil

from chatui.app.benchmark.terminal import CHATUI
from chatui.engines.bench.rounds import Spread
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor, Progress

REPLY_TOKENS = 32


@dataclass(frozen=True)
class Startup:
    first_token_s: Spread
    peak_memory_bytes: int


def peak_memory(process: psutil.Process) -> int:
    """The most that a running process has had resident; outside Linux, what it has now."""
    try:
        if sys.platform != "linux":
            return int(process.memory_info().rss)
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    except (OSError, psutil.Error):  # It has ended.
        return 0
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM:")), 0)


def measure_startup(model: str, options: LoadOptions, rounds: int, monitor: Monitor) -> Startup:
    command = [*CHATUI, "run", model, *as_flags(options)]
    command += ["-p", "Tell me a story.", "--max-tokens", str(REPLY_TOKENS), "--ignore-eos", "--temperature", "0"]
    waits, peak = [], 0
    for number in range(rounds):
        monitor.report(Progress("Timing the start", number, rounds))
        began, arrivals = time.perf_counter(), []
        with psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
            while child.stdout.read1():
                arrivals.append(time.perf_counter())
                peak = max(peak, peak_memory(child))
            complaint = child.stderr.read().decode(errors="replace").strip()
            if child.wait() or not arrivals:
                raise ChatuiError(f"`chatui run` gave no text, so its start cannot be timed: {complaint}")
        waits.append(arrivals[0] - began)
    return Startup(Spread.of(waits), peak)


def as_flags(options: LoadOptions) -> list[str]:
    flags = []
    for field in fields(options):
        value, flag = getattr(options, field.name), field.name.replace("_", "-")
        if value == field.default:
            continue
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            flags.append(f"--{flag}={value}")
    return flags
