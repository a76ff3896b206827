"""What Linux says about the machine in /proc and /sys. Elsewhere, every file reads as empty."""

from collections.abc import Iterator
from pathlib import Path

SYSTEM_ROOT = Path("/")


def read(path: str | Path) -> str:
    try:
        return (SYSTEM_ROOT / path).read_text().strip()
    except OSError:
        return ""


def control_groups(controller: str) -> Iterator[Path]:
    """This process's control group and all its ancestors, since a limit on any of them binds."""
    for line in read("proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = SYSTEM_ROOT / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))
