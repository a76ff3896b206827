"""Keeps quantized models on disk, so that only a model's first load pays for the quantizing."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from chatui.engines.core.files import file_stamp
from chatui.engines.core.paths import cache_folder
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.quantization.packed_file import VERSION, DamagedEntry, read_about, read_packed, write_packed
from chatui.kernels.layouts import Affine, Matrix, Table

MAX_BYTES = 50_000_000_000
SPARE_DISK_BYTES = 1_000_000_000

Packer = Callable[[], Iterable[tuple[str, Affine | Table]]]


@dataclass(frozen=True)
class Entry:
    path: Path
    model: str
    quant: str
    size: int
    last_used: float


def source_key(files: Iterable[Path], *settings: object) -> str:
    """Changes when a source file, a setting or the layout does."""
    stamps = [(str(path.resolve()), file_stamp(path)) for path in files]
    return hashlib.sha256(repr((VERSION, stamps, settings)).encode()).hexdigest()[:32]


class PackedCache:
    def __init__(self, cache_dir: str | None = None, max_bytes: int = MAX_BYTES) -> None:
        self.folder, self.max_bytes = cache_folder(cache_dir) / "packed", max_bytes

    def fetch(self, key: str, about: dict[str, str], size: int, pack: Packer, monitor: Monitor) -> dict[str, Matrix]:
        """The matrices under `key`, which `pack` makes if need be; they take about `size` bytes."""
        path = self.folder / f"{key}.packed"
        with contextlib.suppress(OSError, DamagedEntry):
            return _open(path)
        try:
            with self._sole_writer(path, monitor):
                try:
                    return _open(path)  # Another process may have built it while this one waited.
                except DamagedEntry:
                    monitor.notice("The cached copy of this model was damaged, so it is being rebuilt.")
                    path.unlink(missing_ok=True)
                except FileNotFoundError:
                    pass
                self._make_room(size)
                _write(path, about, pack)
                return _open(path)
        except (OSError, DamagedEntry) as error:
            cause = getattr(error, "strerror", None) or "what was written did not read back"
            monitor.notice(f"Cannot cache the model in {self.folder} ({cause}), so each load will quantize it again.")
            return dict(pack())

    def entries(self) -> list[Entry]:
        """The most recently used first."""
        entries = []
        for path in self.folder.glob("*.packed"):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                try:
                    about = read_about(path)
                except (DamagedEntry, PermissionError):
                    about = {"model": "(unreadable)", "quant": ""}
                entries.append(Entry(path, about["model"], about["quant"], status.st_size, status.st_mtime))
        return sorted(entries, key=lambda entry: -entry.last_used)

    def remove_leftovers(self) -> None:
        """Deletes what killed processes left half written."""
        from filelock import FileLock, Timeout

        for partial in self.folder.glob("*.partial"):
            with contextlib.suppress(Timeout), FileLock(partial.with_suffix(".lock"), timeout=0):
                partial.unlink(missing_ok=True)

    def _make_room(self, size: int) -> None:
        self.remove_leftovers()
        entries = self.entries()
        used = sum(entry.size for entry in entries)
        room = shutil.disk_usage(self.folder).free - SPARE_DISK_BYTES + used
        if size > room:
            raise OSError(0, "the disk is nearly full")
        # A process that has an entry open keeps its contents after the file is gone.
        while entries and used + size > min(room, self.max_bytes):
            oldest = entries.pop()
            oldest.path.unlink(missing_ok=True)
            used -= oldest.size

    @contextlib.contextmanager
    def _sole_writer(self, path: Path, monitor: Monitor) -> Iterator[None]:
        from filelock import FileLock, Timeout

        self.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.with_suffix(".lock"))
        while not lock.is_locked:
            try:
                lock.acquire(timeout=0.2)
            except Timeout:
                monitor.report(Progress("Waiting for another chatui to quantize this model"))
        try:
            yield
        finally:
            lock.release()


def _open(path: Path) -> dict[str, Matrix]:
    matrices = read_packed(path)
    with contextlib.suppress(OSError):  # A read-only cache still serves.
        os.utime(path)
    return matrices


def _write(path: Path, about: dict[str, str], pack: Packer) -> None:
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            write_packed(file, about, pack())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
