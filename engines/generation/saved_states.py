"""KV caches on disk, keyed by the engine and the token ids. Any of them may be deleted at any time."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from chatui.engines.core.contract import Resumable
from chatui.engines.core.files import replacing
from chatui.engines.core.paths import cache_folder

VERSION = 1
MAX_BYTES = 4_000_000_000
MAX_FILES = 64
WORTH_TOKENS = 64
"""Fewer tokens than this are quicker to process again than to save or to read."""
_IDS = "token_ids"


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))


def states_folder(cache_dir: str | None) -> Path:
    return cache_folder(cache_dir) / "states"


def erase_states(folder: Path, owner: str) -> None:
    """Those of every model, and any that a crash left half written."""
    for path in folder.glob(f"*-{_digest(owner.encode())}.npz*"):
        path.unlink(missing_ok=True)


class SavedStates:
    """Each state is an .npz file, whose checksums reveal damage. A failure here only costs a prefill."""

    def __init__(self, folder: Path, engine: Resumable) -> None:
        self._folder = folder
        self._engine = engine

    def find(self, ids: Sequence[int], shared: int, context: int) -> Path | None:
        """The state that covers most of `ids`, if that is clearly more than the `shared` tokens at hand."""
        best, to_beat = None, shared + WORTH_TOKENS
        for path, saved in self._entries() if len(ids) > to_beat else ():
            if len(saved) <= context and (length := common_length(saved, ids)) > to_beat:
                best, to_beat = path, length
        return best

    def covered(self, ids: Sequence[int], context: int) -> int:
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
        with suppress(OSError):
            path.touch(mode=0o600)
        return ids

    def save(self, ids: Sequence[int], owner: str) -> None:
        if len(ids) <= WORTH_TOKENS:
            return
        overlaps = [(path, len(saved), common_length(saved, ids)) for path, saved in self._entries()]
        if any(shared == len(ids) for _, _, shared in overlaps):
            return
        state = self._engine.save_state()
        if sum(array.nbytes for array in state.values()) > MAX_BYTES:
            return
        tokens = np.array(ids, np.int32)
        name = f"{self._prefix()}-{_digest(tokens.tobytes())}-{_digest(owner.encode())}.npz"
        try:
            with replacing(self._folder / name) as file:
                np.savez(file, allow_pickle=False, **state, **{_IDS: tokens})
            for path, length, shared in overlaps:
                if length - shared < WORTH_TOKENS:
                    path.unlink(missing_ok=True)
            self._trim()
        except OSError:
            logging.getLogger(__name__).exception("Could not save the KV cache")

    def _prefix(self) -> str:
        return _digest(f"{VERSION} {self._engine.state_key}".encode())

    def _entries(self) -> Iterator[tuple[Path, list[int]]]:
        for path in self._folder.glob(f"{self._prefix()}-*.npz"):
            try:
                with path.open("rb") as file, np.load(file) as archive:
                    ids = archive[_IDS].tolist()
            except FileNotFoundError:
                continue
            except Exception:
                _discard(path)
            else:
                yield path, ids

    def _trim(self) -> None:
        """Drop the least recently used."""
        files = sorted(((path.stat(), path) for path in self._folder.iterdir()), key=lambda file: -file[0].st_mtime)
        total = 0
        for count, (status, path) in enumerate(files):
            total += status.st_size
            if total > MAX_BYTES or count >= MAX_FILES:
                path.unlink(missing_ok=True)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]


def _discard(path: Path) -> None:
    logging.getLogger(__name__).exception("Discarding the unreadable KV cache %s", path)
    with suppress(OSError):
        path.unlink()
