"""Tells local disks from network file systems, where SQLite's write-ahead log is unsafe."""

from pathlib import Path

import psutil

_NETWORK_KINDS = (
    *("nfs", "cifs", "smb", "afp", "afs", "webdav", "davfs", "9p", "virtiofs", "vboxsf"),
    *("lustre", "gpfs", "ceph", "gluster", "beegfs", "panfs", "weka", "fuse.", "macfuse", "osxfuse"),
)


def is_networked(folder: Path) -> bool:
    folder = folder.resolve()
    try:
        mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    except OSError:
        return True
    # Of two mounts at one place, the later hides the earlier.
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype.lower().startswith(_NETWORK_KINDS)
