"""The prefix cache: the sequences that an engine holds, running or finished, so that only new tokens cost time."""

from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from chatui.engines.core.contract import BatchEngine, CachedSequence, Resumable
from chatui.engines.core.messages import GUEST, ONE_OFF
from chatui.engines.generation.saved_states import SavedStates, common_length

MAX_FINISHED = 32
"""Every prompt is compared with them all, and even a short one holds a whole page."""


class _Entry(Struct, eq=False):
    sequence: CachedSequence
    owner: str | None
    """The saved chat that it belongs to: empty for none, and None if it was read from disk."""
    is_running: bool


def may_share(owner: str | None, other: str | None) -> bool:
    return (owner == GUEST) == (other == GUEST)


class PrefixCache:
    """Ids are compared, since templates rewrite old turns. With a `states_folder`, it also resumes from there."""

    def __init__(self, engine: BatchEngine, states_folder: Path | None = None) -> None:
        self._engine = engine
        self._entries: list[_Entry] = []  # The least recently used first.
        self._saved = SavedStates(states_folder, engine) if states_folder and isinstance(engine, Resumable) else None

    def acquire(self, ids: Sequence[int], long_rope: bool, owner: str) -> CachedSequence:
        """A new sequence that holds as much of the start of `ids` as any other can share."""
        source, length = self._best(ids, long_rope, owner)
        if source is None:
            sequence = self._engine.new_sequence(long_rope)
        else:
            sequence = self._engine.fork(source.sequence, length)
            # Sharing only a system prompt does not make a chat recent.
            if 2 * length > len(source.sequence.ids):
                self._touch(source)
        self._entries.append(_Entry(sequence, owner, is_running=True))
        return sequence

    def release(self, sequence: CachedSequence) -> None:
        """It has finished, and stays for as long as the budget allows."""
        entry = self._entry_of(sequence)
        if entry.owner == ONE_OFF:
            self._remove(entry)
            return
        entry.is_running = False
        self._touch(entry)
        for other in self._finished():
            if not other.sequence.ids or self._supersedes(entry, other):
                self._remove(other)
        self._trim()

    def discard(self, sequence: CachedSequence) -> None:
        self._remove(self._entry_of(sequence))

    def evict(self) -> bool:
        """Free the least recently used of the finished sequences, or else a snapshot. False if there is neither."""
        if finished := self._finished():
            self._remove(finished[0])
            return True
        return any(self._engine.drop_snapshot(entry.sequence) for entry in self._entries)

    def clear(self) -> None:
        for entry in self._finished():
            self._remove(entry)

    def reusable(self, ids: Sequence[int], long_rope: bool, owner: str = "") -> int:
        return self._best(ids, long_rope, owner)[1]

    def covered(self, ids: Sequence[int]) -> int:
        """About how many of `ids` would not have to be processed. Any thread may ask."""
        on_disk = self._saved.covered(ids) if self._saved else 0
        return max(self._longest_match(ids), on_disk)

    def recall(self, ids: Sequence[int]) -> None:
        """Read a saved state, if one covers clearly more of `ids` than memory does."""
        if not self._saved or not (path := self._saved.find(ids, self._longest_match(ids))):
            return
        if sequence := self._saved.restore(path, self._evict_finished):
            self._entries.append(_Entry(sequence, None, is_running=False))
            self._trim()

    def save(self, owner: str = "") -> None:
        """Save the owner's latest sequence, or else the latest without an owner. Never another chat's."""
        for wanted in (owner, ""):
            entries = [entry for entry in self._entries if entry.owner == wanted]
            if entries and self._saved:
                self._saved.save(entries[-1].sequence, owner)
                return

    def _best(self, ids: Sequence[int], long_rope: bool, owner: str) -> tuple[_Entry | None, int]:
        best, longest = None, 0
        for entry in reversed(self._entries):
            if entry.sequence.long_rope == long_rope and may_share(entry.owner, owner):
                length = self._engine.reusable(entry.sequence, common_length(entry.sequence.ids, ids))
                if length > longest:
                    best, longest = entry, length
        return best, longest

    def _longest_match(self, ids: Sequence[int]) -> int:
        own = [entry for entry in tuple(self._entries) if entry.owner != GUEST]
        return max((common_length(entry.sequence.ids, ids) for entry in own), default=0)

    def _supersedes(self, new: _Entry, old: _Entry) -> bool:
        if old is new or old.owner not in (new.owner, None) or old.sequence.long_rope != new.sequence.long_rope:
            return False
        if not may_share(old.owner, new.owner):
            return False
        shared = common_length(old.sequence.ids, new.sequence.ids)
        return self._engine.reusable(new.sequence, shared) == len(old.sequence.ids)

    def _trim(self) -> None:
        """The latest sequence stays whatever its size, since its chat is the likeliest to go on."""
        finished, held_bytes = self._finished(), self._engine.held_bytes
        allowed = self._engine.prefix_budget + held_bytes(entry.sequence for entry in finished[-1:])
        while len(finished) > MAX_FINISHED or held_bytes(entry.sequence for entry in finished) > allowed:
            self._remove(finished.pop(0))

    def _evict_finished(self) -> bool:
        return bool(self._finished()) and self.evict()

    def _finished(self) -> list[_Entry]:
        return [entry for entry in self._entries if not entry.is_running]

    def _entry_of(self, sequence: CachedSequence) -> _Entry:
        return next(entry for entry in self._entries if entry.sequence is sequence)

    def _touch(self, entry: _Entry) -> None:
        self._entries = [*(other for other in self._entries if other is not entry), entry]

    def _remove(self, entry: _Entry) -> None:
        self._entries.remove(entry)
        self._engine.free(entry.sequence)
