"""Keeps quantized models on disk, so that only a model's first load pays for the quantizing."""

import errno
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from chatui.engines.core.disk_cache import DiskCache, files_key
from chatui.engines.core.files import SHARED
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.quantization.packed_file import VERSION, DamagedEntry, read_about, read_packed, write_packed
from chatui.kernels.layouts import Affine, Matrix, Table

MAX_BYTES = 50_000_000_000
SPARE_DISK_BYTES = 1_000_000_000
QUANTIZER_VERSION = 2  # Raise it when a change to the quantizers outdates what users have cached.
_PATTERN = "*.packed"

Packer = Callable[[], Iterable[tuple[str, Affine | Table]]]


class PackedModel(Struct, frozen=True):
    path: Path
    model: str
    quant: str
    size: int


def source_key(files: Iterable[Path], *settings: object) -> str:
    """Changes when a source file, a setting, the quantizers or the file layout do."""
    return files_key(files, VERSION, QUANTIZER_VERSION, *settings)


class PackedCache:
    def __init__(self, cache_dir: str | None = None, max_bytes: int = MAX_BYTES) -> None:
        self._cache = DiskCache.named("packed", cache_dir, SHARED)
        self.folder = self._cache.folder
        self.max_bytes = max_bytes

    def fetch(self, key: str, about: dict[str, str], size: int, pack: Packer, monitor: Monitor) -> dict[str, Matrix]:
        """The matrices under `key`, which `pack` makes on a miss; they take about `size` bytes."""
        path = self.folder / f"{key}.packed"
        with suppress(OSError, DamagedEntry):
            return self._open(path, monitor)

        def report_waiting() -> None:
            monitor.report(Progress("Waiting for another chatui to quantize this model"))

        try:
            with self._cache.locked(path.name, report_waiting):
                try:
                    return self._open(path, monitor)  # Another process may have built it while this one waited.
                except DamagedEntry:
                    monitor.notice("The cached copy of this model was damaged, so it is being rebuilt.")
                    path.unlink(missing_ok=True)
                except FileNotFoundError:
                    pass
                self._make_room(size)
                with self._cache.writing(path.name) as file:
                    write_packed(file, about, pack())
                return self._open(path, monitor)
        except (OSError, DamagedEntry) as error:
            cause = getattr(error, "strerror", None) or "what was written did not read back"
            monitor.notice(f"Cannot cache the model in {self.folder} ({cause}), so each load will quantize it again.")
            return dict(pack())

    def entries(self) -> list[PackedModel]:
        """The most recently used first."""
        entries = []
        for file in self._cache.files(_PATTERN):
            try:
                about = read_about(file.path)
            except FileNotFoundError:
                continue
            except (DamagedEntry, PermissionError):
                about = {"model": "(unreadable)", "quant": ""}
            entries.append(PackedModel(file.path, about["model"], about["quant"], file.size))
        return entries

    def remove_leftovers(self) -> None:
        self._cache.remove_leftovers()

    def _open(self, path: Path, monitor: Monitor) -> dict[str, Matrix]:
        matrices = read_packed(path, monitor)
        self._cache.mark_used(path)
        return matrices

    def _make_room(self, size: int) -> None:
        self._cache.remove_leftovers()
        evictable = sum(file.size for file in self._cache.files(_PATTERN))
        room = shutil.disk_usage(self.folder).free - SPARE_DISK_BYTES + evictable
        if size > room:
            raise OSError(errno.ENOSPC, "the disk is nearly full")
        self._cache.trim(min(room, self.max_bytes) - size, pattern=_PATTERN)
