"""The prefix cache's disk tier: KV caches keyed by the engine and the token ids. Any may be deleted."""

import hashlib
import logging
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from chatui.engines.core.contract import CachedSequence, Resumable
from chatui.engines.core.disk_cache import DiskCache, digest
from chatui.engines.core.paths import cache_folder

VERSION = 2
MAX_BYTES = 4_000_000_000
MAX_FILES = 64
MIN_SAVED_TOKENS = 64
"""Fewer tokens than this are quicker to prefill again than to save or to read."""
_IDS = "token_ids"


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Whole blocks are compared first, which is many times faster than a loop in Python."""
    end, length = min(len(first), len(second)), 0
    for size in (256, 16, 1):
        while length + size <= end and list(first[length : length + size]) == list(second[length : length + size]):
            length += size
    return length


def states_folder(cache_dir: str | None) -> Path:
    return cache_folder(cache_dir) / "states"


def erase_states(folder: Path, owner: str) -> None:
    """Delete a chat's states for every model, including any that a crash left half written."""
    for path in folder.glob(f"*-{_owner_tag(owner)}.npz*"):
        path.unlink(missing_ok=True)


class SavedStates:
    """Each state is an .npz file, whose checksums reveal damage. A failure here only costs a prefill."""

    def __init__(self, folder: Path, engine: Resumable) -> None:
        self._cache = DiskCache(folder)
        self._engine = engine

    def find(self, ids: Sequence[int], shared: int) -> Path | None:
        """The state with the longest prefix of `ids`, if it clearly beats the `shared` tokens already in the engine."""
        best, to_beat = None, shared + MIN_SAVED_TOKENS
        if len(ids) <= to_beat:
            return None
        for path, saved in self._entries():
            if len(saved) > self._engine.info.context:
                continue
            length = common_length(saved, ids)
            if length > to_beat:
                best, to_beat = path, length
        return best

    def covered(self, ids: Sequence[int]) -> int:
        """The length of the longest prefix of `ids` that a saved state holds."""
        context = self._engine.info.context
        return max((common_length(saved, ids) for _, saved in self._entries() if len(saved) <= context), default=0)

    def restore(self, path: Path, make_room: Callable[[], bool]) -> CachedSequence | None:
        """None if the state is damaged, or if memory stays short although `make_room` was called until it gave up."""
        try:
            with path.open("rb") as file, np.load(file) as archive:
                ids: list[int] = archive[_IDS].tolist()
                while (sequence := self._engine.load_state(archive, ids)) is None:
                    if not make_room():
                        return None
        except Exception:
            _discard(path)
            return None
        self._cache.mark_used(path)
        return sequence

    def save(self, sequence: CachedSequence, owner: str) -> None:
        ids = sequence.ids
        if len(ids) <= MIN_SAVED_TOKENS or self._engine.held_bytes([sequence]) > MAX_BYTES:
            return
        overlaps = [(path, len(saved), common_length(saved, ids)) for path, saved in self._entries()]
        if any(shared == len(ids) for _, _, shared in overlaps):
            return
        tokens = np.array(ids, np.int64)
        name = f"{self._prefix()}-{digest(tokens.tobytes())}-{_owner_tag(owner)}.npz"
        try:
            with self._cache.writing(name) as file:
                _write_npz(file, chain(self._engine.save_state(sequence), [(_IDS, tokens)]))
            for path, length, shared in overlaps:
                if length - shared < MIN_SAVED_TOKENS:  # The new state supersedes it.
                    path.unlink(missing_ok=True)
            self._cache.trim(MAX_BYTES, MAX_FILES)
        except OSError:
            logging.getLogger(__name__).exception("Could not save the KV cache")

    def _prefix(self) -> str:
        return digest((VERSION, self._engine.state_key))

    def _entries(self) -> Iterator[tuple[Path, list[int]]]:
        for path in self._cache.folder.glob(f"{self._prefix()}-*.npz"):
            try:
                with path.open("rb") as file, np.load(file) as archive:
                    ids = archive[_IDS].tolist()
            except FileNotFoundError:
                continue
            except Exception:
                _discard(path)
            else:
                yield path, ids


def _write_npz(file: IO[bytes], arrays: Iterable[tuple[str, NDArray[Any]]]) -> None:
    """`np.savez` would need all the arrays at once."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _owner_tag(owner: str) -> str:
    """Must never change: deleting a chat finds its states by this, also those that an older release saved."""
    return hashlib.sha256(owner.encode()).hexdigest()[:20]


def _discard(path: Path) -> None:
    logging.getLogger(__name__).exception("Discarding the unreadable KV cache %s", path)
    with suppress(OSError):
        path.unlink()
