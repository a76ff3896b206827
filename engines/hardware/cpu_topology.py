"""Which cores are worth a compute thread: the fast ones, of one socket."""

import os
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from chatui.engines.hardware.system_files import read

FEWEST_FAST_CORES = 4
"""With fewer, as in thin laptops and phones, the efficiency cores do most of the work, so they count too."""
FAST_CORE_CAPACITY = 0.6  # Of the fastest's. Arm's middle cores reach that, and its little ones do not.


def usable_cores() -> int:
    if sys.platform == "darwin":
        return _mac_cores() or os.cpu_count() or 1
    if not hasattr(os, "sched_getaffinity"):
        import psutil

        return psutil.cpu_count(logical=False) or 1
    return _physical_cores(_compute_cpus())


@contextmanager
def on_compute_cores(threads: int) -> Iterator[None]:
    """Threads that start in here stay on those cores, and memory that is first read in here lies beside them."""
    if sys.platform != "linux":
        yield
        return
    allowed, chosen = os.sched_getaffinity(0), _compute_cpus()
    is_confined = chosen != allowed and threads <= _physical_cores(chosen)
    if is_confined:
        with suppress(OSError):  # A sandbox may forbid it.
            os.sched_setaffinity(0, chosen)
    try:
        yield
    finally:
        if is_confined:
            with suppress(OSError):
                os.sched_setaffinity(0, allowed)


def _compute_cpus() -> set[int]:
    """A second socket reads the weights over a slow link, and every barrier would wait for that."""
    assert sys.platform == "linux"
    allowed = os.sched_getaffinity(0)
    sockets = {cpu: _of_cpu(cpu, "topology/physical_package_id") for cpu in sorted(allowed)}
    # Some boards and virtual machines call every core or cluster a socket, and they all share one memory.
    if len(_cpu_list(read("sys/devices/system/node/has_cpu"))) > 1:
        largest, _ = Counter(sockets.values()).most_common(1)[0]
        one_socket = {cpu for cpu in allowed if sockets[cpu] == largest}
        if _physical_cores(one_socket) >= FEWEST_FAST_CORES:
            allowed = one_socket
    fast = allowed - _efficiency_cpus(allowed)
    return fast if _physical_cores(fast) >= FEWEST_FAST_CORES else allowed


def _efficiency_cpus(cpus: set[int]) -> set[int]:
    if intel := _cpu_list(read("sys/devices/cpu_atom/cpus")):
        return intel
    capacities = {cpu: int(_of_cpu(cpu, "cpu_capacity") or 0) for cpu in cpus}
    return {cpu for cpu in cpus if capacities[cpu] < FAST_CORE_CAPACITY * max(capacities.values())}


def _physical_cores(cpus: set[int]) -> int:
    return len({_of_cpu(cpu, "topology/thread_siblings_list") or str(cpu) for cpu in cpus})


def _of_cpu(cpu: int, name: str) -> str:
    return read(f"sys/devices/system/cpu/cpu{cpu}/{name}")


def _cpu_list(text: str) -> set[int]:
    """From the kernel's notation, such as `0-3,8`."""
    ranges = [part.split("-") for part in text.split(",") if part]
    return {cpu for bounds in ranges for cpu in range(int(bounds[0]), int(bounds[-1]) + 1)}


def _mac_cores() -> int:
    """Every tier but the efficiency cores. New chips have "Super" above "Performance"."""
    listing = subprocess.run(["/usr/sbin/sysctl", "hw"], capture_output=True, text=True, check=False).stdout
    values = dict(line.split(": ", 1) for line in listing.splitlines() if ": " in line)
    tiers = [f"hw.perflevel{level}" for level in range(int(values.get("hw.nperflevels", 0)))]
    fast = [tier for tier in tiers if values.get(f"{tier}.name", "Efficiency") != "Efficiency"] or tiers[:1]
    return sum(int(values[f"{tier}.physicalcpu"]) for tier in fast) or int(values.get("hw.physicalcpu", 0))
