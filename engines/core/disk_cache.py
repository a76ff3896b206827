"""What the disk caches share: keys, atomic writes, locks and least-recently-used eviction.

Entries are plain files, because their readers map them into memory and `chatui cache` deletes them at will.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from chatui.engines.core.files import PARTIAL_SUFFIX, PRIVATE, file_stamp, replacing
from chatui.engines.core.paths import cache_folder

_LOCK_POLL_SECONDS = 0.2


def digest(value: object) -> str:
    """A file name for a value whose `repr` is the same in every process."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def files_key(files: Iterable[Path], *settings: object) -> str:
    """A key that changes when one of the files or the settings does. Raises `OSError` for a missing file."""
    stamps = [(str(path.resolve()), file_stamp(path)) for path in files]
    return digest((stamps, settings))


@dataclass(frozen=True)
class CachedFile:
    path: Path
    size: int
    last_used: float


class DiskCache:
    """One folder of entries. A file's modification time is the time of its last use."""

    def __init__(self, folder: Path, mode: int = PRIVATE) -> None:
        self.folder = folder
        self._mode = mode

    @classmethod
    def named(cls, name: str, cache_dir: str | None, mode: int = PRIVATE) -> "DiskCache":
        """The cache in the subfolder `name`; `cache_dir` is the user's option."""
        return cls(cache_folder(cache_dir) / name, mode)

    def read(self, name: str) -> bytes | None:
        """A small entry, or None if it is missing or unreadable."""
        try:
            return (self.folder / name).read_bytes()
        except OSError:
            return None

    def write(self, name: str, data: bytes) -> None:
        """Store a small entry. A failure is ignored, since it only makes the next run slower."""
        with suppress(OSError), self.writing(name) as file:
            file.write(data)

    def writing(self, name: str) -> AbstractContextManager[BinaryIO]:
        """A file that becomes the entry once it is fully written. Raises `OSError`."""
        return replacing(self.folder / name, self._mode)

    def mark_used(self, path: Path) -> None:
        with suppress(OSError):  # A read-only cache still serves.
            os.utime(path)

    def files(self, pattern: str = "*") -> list[CachedFile]:
        """The most recently used first."""
        found = []
        for path in self.folder.glob(pattern):
            with suppress(FileNotFoundError):  # Another process may evict it meanwhile.
                status = path.stat()
                found.append(CachedFile(path, status.st_size, status.st_mtime))
        return sorted(found, key=lambda file: file.last_used, reverse=True)

    def trim(self, max_bytes: int, max_files: int | None = None, pattern: str = "*") -> None:
        """Evict the least recently used. A process that has a file open keeps its contents."""
        total = 0
        for count, file in enumerate(self.files(pattern), start=1):
            total += file.size
            too_many = max_files is not None and count > max_files
            if total > max_bytes or too_many:
                file.path.unlink(missing_ok=True)

    @contextmanager
    def locked(self, name: str, on_wait: Callable[[], None]) -> Iterator[None]:
        """Be the only process that builds this entry. `on_wait` is called while another does, and may raise."""
        from filelock import FileLock, Timeout  # It imports asyncio, which a cache hit should not pay for.

        self.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._lock_path(name))
        while not lock.is_locked:
            try:
                lock.acquire(timeout=_LOCK_POLL_SECONDS)
            except Timeout:
                on_wait()
        try:
            yield
        finally:
            lock.release()

    def remove_leftovers(self) -> None:
        """Delete what killed processes left half written. Only for caches whose writers hold `locked`."""
        from filelock import FileLock, Timeout

        for partial in self.folder.glob(f"*{PARTIAL_SUFFIX}"):
            with suppress(Timeout), FileLock(self._lock_path(partial.name), timeout=0):
                partial.unlink(missing_ok=True)

    def _lock_path(self, name: str) -> Path:
        """The same for an entry and its partial files, whose names differ only after the first dot."""
        return self.folder / f"{name.partition('.')[0]}.lock"
