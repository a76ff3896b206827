"""Going back in an outside library's cache, where a recurrent state or a sliding window cannot simply be cut."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np

from chatui.engines.backends.native.paged_cache import PROMPT_TAIL
from chatui.engines.core.contract import EngineInfo, Wanted
from chatui.kernels.layouts import Floats

Snapshot = TypeVar("Snapshot")
_SNAPSHOTS = 2


class RewindingEngine(ABC, Generic[Snapshot]):
    """An `Engine` that keeps a snapshot near the end of the latest prompts, which is where a chat goes back to."""

    info: EngineInfo
    chunk_tokens = 512
    # These libraries round a batch differently from single tokens, so checking drafts could change a reply.
    draft_tokens = 0

    def __init__(self, needs_snapshots: bool) -> None:
        self._needs_snapshots, self.length = needs_snapshots, 0
        self._snapshots: deque[tuple[int, Snapshot]] = deque(maxlen=_SNAPSHOTS)

    def feed(self, ids: Sequence[int], wanted: Wanted) -> Floats:
        ids = list(ids)
        try:
            if self._needs_snapshots and wanted == "last" and len(ids) > 1:
                self._append(ids[:-PROMPT_TAIL], "none")
                self._snapshots.append((self.length, self.snapshot()))
                ids = ids[-PROMPT_TAIL:]
            return self._append(ids, wanted)
        except BaseException:
            self._start_again()  # The cache may be half written.
            raise

    def rewind(self, length: int) -> int:
        if length >= self.length:
            return self.length
        while self._snapshots and self._snapshots[-1][0] > length:
            self._snapshots.pop()
        if length and self.cut(length):
            self.length = length
        elif self._snapshots and self._snapshots[-1][0]:
            self.restore(*self._snapshots[-1])
            self.length = self._snapshots[-1][0]
        else:
            self._start_again()
        return self.length

    def close(self) -> None:
        self._snapshots.clear()

    @abstractmethod
    def run(self, ids: list[int], wanted: Wanted) -> Floats:
        """As `feed`, for at most `chunk_tokens`."""

    @abstractmethod
    def cut(self, length: int) -> bool:
        """False, with nothing changed, if the cache cannot go back so."""

    @abstractmethod
    def snapshot(self) -> Snapshot:
        """Of the layers that cannot be cut."""

    @abstractmethod
    def restore(self, length: int, snapshot: Snapshot) -> None: ...

    @abstractmethod
    def clear(self) -> None: ...

    def _append(self, ids: list[int], wanted: Wanted) -> Floats:
        rows = [np.empty((0, self.info.vocab_size), np.float32)]
        for start in range(0, len(ids), self.chunk_tokens):
            chunk, is_last = ids[start : start + self.chunk_tokens], start + self.chunk_tokens >= len(ids)
            rows.append(self.run(chunk, wanted if is_last or wanted == "all" else "none"))
            self.length += len(chunk)
        return np.concatenate(rows)

    def _start_again(self) -> None:
        self.clear()
        self._snapshots.clear()
        self.length = 0
