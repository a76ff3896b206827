"""How many cores and how much memory this process may really use."""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

SYSTEM_ROOT = Path("/")


def compute_threads(requested: int | None = None) -> int:
    """The user's choice, or one thread per physical core within the CPU affinity and the container's quota."""
    if requested:
        return requested
    return max(1, min([_physical_cores(), *_core_quotas()]))


def available_memory() -> int:
    """Bytes that can still be taken without swapping, and within the container's limit."""
    import psutil

    return max(0, min([psutil.virtual_memory().available, *_memory_headrooms()]))


def _physical_cores() -> int:
    if sys.platform == "darwin":
        return _performance_cores() or os.cpu_count() or 1
    if not hasattr(os, "sched_getaffinity"):
        import psutil

        return psutil.cpu_count(logical=False) or 1
    cpus = SYSTEM_ROOT / "sys/devices/system/cpu"
    allowed = os.sched_getaffinity(0)
    return len({_read(cpus / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu) for cpu in allowed})


def _performance_cores() -> int:
    """A Mac's efficiency cores would hold the others up."""
    command = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu", "hw.physicalcpu"]
    counts = subprocess.run(command, capture_output=True, text=True, check=False).stdout.split()
    return int(counts[0]) if counts else 0


def _core_quotas() -> Iterator[int]:
    for folder in _control_groups("cpu"):
        fields = _read(folder / "cpu.max").split()
        quota, period = fields or (_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us"))
        if quota.isdigit() and period.isdigit():
            yield int(quota) // int(period)


def _memory_headrooms() -> Iterator[int]:
    for folder in _control_groups("memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        used = _read(folder / "memory.current") or _read(folder / "memory.usage_in_bytes")
        if limit.isdigit() and used.isdigit():
            stats = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
            # The page cache counts as used, but the kernel gives it back.
            reclaimable = sum(int(stats.get(kind, 0)) for kind in ("inactive_file", "active_file"))
            yield int(limit) - int(used) + reclaimable


def _control_groups(controller: str) -> Iterator[Path]:
    """This process's control group and all its ancestors, since a limit on any of them binds."""
    for line in _read(SYSTEM_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = SYSTEM_ROOT / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
