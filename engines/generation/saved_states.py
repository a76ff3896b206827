"""The prefix cache's disk tier: KV caches keyed by the engine and the token ids. Any may be deleted."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from chatui.engines.core.contract import Resumable
from chatui.engines.core.disk_cache import DiskCache, digest
from chatui.engines.core.paths import cache_folder

VERSION = 1
MAX_BYTES = 4_000_000_000
MAX_FILES = 64
MIN_SAVED_TOKENS = 64
"""Fewer tokens than this are quicker to prefill again than to save or to read."""
_IDS = "token_ids"


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))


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

    def find(self, ids: Sequence[int], shared: int, context: int) -> Path | None:
        """The state with the longest prefix of `ids`, if it clearly beats the `shared` tokens already in the engine."""
        best, to_beat = None, shared + MIN_SAVED_TOKENS
        if len(ids) <= to_beat:
            return None
        for path, saved in self._entries():
            if len(saved) > context:
                continue
            length = common_length(saved, ids)
            if length > to_beat:
                best, to_beat = path, length
        return best

    def covered(self, ids: Sequence[int], context: int) -> int:
        """The length of the longest prefix of `ids` that a saved state holds."""
        return max((common_length(saved, ids) for _, saved in self._entries() if len(saved) <= context), default=0)

    def restore(self, path: Path) -> list[int]:
        """Put a state into the engine and return its tokens; none if it is damaged."""
        try:
            with path.open("rb") as file, np.load(file) as archive:
                state = dict(archive)
            ids: list[int] = state.pop(_IDS).tolist()
            self._engine.load_state(state, len(ids))
        except Exception:
            _discard(path)
            return []
        self._cache.mark_used(path)
        return ids

    def save(self, ids: Sequence[int], owner: str) -> None:
        if len(ids) <= MIN_SAVED_TOKENS:
            return
        overlaps = [(path, len(saved), common_length(saved, ids)) for path, saved in self._entries()]
        if any(shared == len(ids) for _, _, shared in overlaps):
            return
        state = self._engine.save_state()
        if sum(array.nbytes for array in state.values()) > MAX_BYTES:
            return
        tokens = np.array(ids, np.int32)
        name = f"{self._prefix()}-{digest(tokens.tobytes())}-{_owner_tag(owner)}.npz"
        try:
            with self._cache.writing(name) as file:
                np.savez(file, allow_pickle=False, **state, **{_IDS: tokens})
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


def _owner_tag(owner: str) -> str:
    """Must never change: deleting a chat finds its states by this, also those that an older release saved."""
    return hashlib.sha256(owner.encode()).hexdigest()[:20]


def _discard(path: Path) -> None:
    logging.getLogger(__name__).exception("Discarding the unreadable KV cache %s", path)
    with suppress(OSError):
        path.unlink()
