"""How many cores and how much memory this process may really use."""

from collections.abc import Iterator

from chatui.engines.hardware.cpu_topology import usable_cores
from chatui.engines.hardware.system_files import control_groups, read

MOST_THREADS = 64  # A small model's products have about this many tasks.


def compute_threads(requested: int | None = None) -> int:
    """The user's choice, or one thread per usable core within the CPU affinity and the container's quota."""
    if requested:
        return requested
    return max(1, min([usable_cores(), MOST_THREADS, *_core_quotas()]))


def available_memory() -> int:
    """Bytes that can still be taken without swapping, and within the container's limit."""
    import psutil

    return max(0, min([psutil.virtual_memory().available, *_memory_headrooms()]))


def _core_quotas() -> Iterator[int]:
    for folder in control_groups("cpu"):
        fields = read(folder / "cpu.max").split()
        quota, period = fields or (read(folder / "cpu.cfs_quota_us"), read(folder / "cpu.cfs_period_us"))
        if quota.isdigit() and period.isdigit():
            yield int(quota) // int(period)


def _memory_headrooms() -> Iterator[int]:
    for folder in control_groups("memory"):
        limit = read(folder / "memory.max") or read(folder / "memory.limit_in_bytes")
        used = read(folder / "memory.current") or read(folder / "memory.usage_in_bytes")
        if limit.isdigit() and used.isdigit():
            stats = dict(line.split() for line in read(folder / "memory.stat").splitlines())
            # The page cache counts as used, but the kernel gives it back.
            reclaimable = sum(int(stats.get(kind, 0)) for kind in ("inactive_file", "active_file"))
            yield int(limit) - int(used) + reclaimable
