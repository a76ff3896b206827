"""Which pages and state slots each sequence holds. Sequences share them, and copy one before they write to it.

A full-attention layer can go back to any length. A sliding-window layer has dropped its old pages and a recurrent layer
has overwritten its state, so those go back to a snapshot: more references to the blocks that they had at some length.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from chatui.engines.backends.native.cache_memory import STATE, CacheMemory, Tables
from chatui.engines.core.contract import CachedSequence
from chatui.engines.planning.plan import MAX_STATE_SNAPSHOTS
from chatui.kernels.cache_spec import NO_PAGE, PAGE_TOKENS, WINDOW_SLACK, first_visible_page, pages_for

PROMPT_TAIL = 12
"""The next prompt may render this many tokens at a prompt's end differently, so a snapshot must reach before them."""
MAX_WINDOW_SNAPSHOTS = 2
"""Each may hold a whole window. Two cover a retry, and an edit of the last message."""


@dataclass(eq=False)
class PagedSequence(CachedSequence):
    tables: Tables = field(default_factory=dict)
    snapshots: dict[int, Tables] = field(default_factory=dict)
    """By length, in rising order. They leave out the full-attention pages, which `tables` has."""
    draft_slots: list[int] = field(default_factory=list)
    """The recurrent state from before each of its last tokens, while those are drafts."""

    def all_tables(self) -> Iterator[Tables]:
        yield self.tables
        if self.draft_slots:
            yield {STATE: self.draft_slots}
        yield from self.snapshots.values()


class PagedCache:
    """A reference is counted before it is stored and forgotten before it is released, so Ctrl+C frees nothing twice."""

    def __init__(self, memory: CacheMemory) -> None:
        self.memory, self.pools = memory, memory.pools
        self.is_recurrent = STATE in self.pools
        self._windows = [key for key in self.pools if key > 0]
        self._sequences: set[PagedSequence] = set()

    def new_sequence(self, long_rope: bool = False) -> PagedSequence:
        sequence = PagedSequence(long_rope=long_rope, tables={key: [] for key in self.pools})
        self._sequences.add(sequence)
        return sequence

    def reusable(self, sequence: PagedSequence, length: int) -> int:
        return self._resume_point(sequence, length)[0]

    def fork(self, sequence: PagedSequence, length: int) -> PagedSequence:
        forked = self.new_sequence(sequence.long_rope)
        reached, tables = self._resume_point(sequence, length)
        if reached:
            whole = sequence.tables | tables
            forked.tables = self.retained({key: table[: pages_for(reached)] for key, table in whole.items()})
            forked.snapshots = {end: self.retained(kept) for end, kept in sequence.snapshots.items() if end <= reached}
            forked.ids = sequence.ids[:reached]
            if self.is_recurrent:
                self._take_snapshot(forked)
        return forked

    def truncate(self, sequence: PagedSequence, length: int) -> None:
        if 0 < len(sequence.ids) - length <= len(sequence.draft_slots):
            self._reject_drafts(sequence, length)
        self._release_draft_slots(sequence)
        if length >= len(sequence.ids):
            return
        other = self.fork(sequence, length)
        sequence.ids, other.ids = other.ids, sequence.ids
        sequence.tables, other.tables = other.tables, sequence.tables
        sequence.snapshots, other.snapshots = other.snapshots, sequence.snapshots
        self.free(other)

    def free(self, sequence: PagedSequence) -> None:
        held = list(sequence.all_tables())
        sequence.ids, sequence.tables, sequence.snapshots, sequence.draft_slots = [], {}, {}, []
        self._sequences.discard(sequence)
        for tables in held:
            self.release(tables)

    def drop_snapshot(self, sequence: PagedSequence) -> bool:
        if not sequence.snapshots:
            return False
        self.release(sequence.snapshots.pop(min(sequence.snapshots)))
        return True

    def held_bytes(self, sequences: Iterable[PagedSequence]) -> int:
        held = blocks_of([tables for sequence in sequences for tables in sequence.all_tables()])
        return sum(len(blocks) * self.pools[key].block_bytes for key, blocks in held.items())

    def reserve(self, sequence: PagedSequence, tokens: int, drafts: int = 0) -> bool:
        """Give it blocks of its own for all that its next `tokens` write, or none at all. The last may be `drafts`."""
        self._release_draft_slots(sequence)
        self._slide_windows(sequence)
        start = len(sequence.ids)
        missing: Tables = {}
        for key, table in sequence.tables.items():
            written = range(1) if key == STATE else range(start // PAGE_TOKENS, pages_for(start + tokens))
            if indices := [at for at in written if at >= len(table) or self.pools[key].is_shared(table[at])]:
                missing[key] = indices
        counts = Counter({key: len(indices) for key, indices in missing.items()})
        draft_states = drafts if self.is_recurrent else 0
        if draft_states:
            counts[STATE] += draft_states
        if counts and not self.make_room(counts):
            return False
        for key, indices in missing.items():
            for index in indices:
                self._own(key, sequence.tables[key], index)
        sequence.draft_slots += (self.pools[STATE].take() for _ in range(draft_states))
        return True

    def advance(self, sequence: PagedSequence, ids: Iterable[int]) -> None:
        """These tokens have been computed."""
        sequence.ids += ids
        if self.is_recurrent:
            if len(sequence.ids) <= sequence.prompt_length - PROMPT_TAIL:
                self._take_snapshot(sequence)
        elif self._windows and len(sequence.ids) == sequence.prompt_length:
            self._take_snapshot(sequence)

    def make_room(self, counts: Mapping[int, int]) -> bool:
        return self.memory.make_room(counts, self._all_tables)

    def retained(self, tables: Tables) -> Tables:
        for key, table in tables.items():
            self.pools[key].retain(table)
        return {key: list(table) for key, table in tables.items()}

    def release(self, tables: Tables) -> None:
        for key, table in tables.items():
            self.pools[key].release(table)

    def _all_tables(self) -> Iterator[Tables]:
        for sequence in self._sequences:
            yield from sequence.all_tables()

    def _own(self, key: int, table: list[int], index: int) -> None:
        pool = self.pools[key]
        block = pool.take()
        if index < len(table):
            pool.copy(table[index], block)
            shared, table[index] = table[index], block
            pool.release([shared])
            return
        if key == STATE:
            pool.clear(block)
        table.append(block)

    def _reject_drafts(self, sequence: PagedSequence, length: int) -> None:
        state, slots, index = sequence.tables[STATE], sequence.draft_slots, length - len(sequence.ids)
        state[0], slots[index] = slots[index], state[0]
        del sequence.ids[length:]
        for key, table in sequence.tables.items():
            unused, table[pages_for(length) :] = table[pages_for(length) :], []
            self.pools[key].release(unused)

    def _release_draft_slots(self, sequence: PagedSequence) -> None:
        slots, sequence.draft_slots = sequence.draft_slots, []
        if slots:
            self.pools[STATE].release(slots)

    def _slide_windows(self, sequence: PagedSequence) -> None:
        for window in self._windows:
            table = sequence.tables[window]
            for index in reversed(range(first_visible_page(len(sequence.ids) - WINDOW_SLACK, window))):
                if table[index] == NO_PAGE:
                    break
                page, table[index] = table[index], NO_PAGE
                self.pools[window].release([page])

    def _resume_point(self, sequence: PagedSequence, length: int) -> tuple[int, Tables]:
        """The greatest length up to `length` that it can go on from, and the tables that allow it."""
        best: tuple[int, Tables] = 0, {}
        for end, tables in (*sequence.snapshots.items(), (len(sequence.ids), sequence.tables)):
            reached = min(length, end)
            has_state = reached == end or not self.is_recurrent
            has_windows = all(
                NO_PAGE not in tables[window][first_visible_page(reached, window) : pages_for(reached)]
                for window in self._windows
            )
            if has_state and has_windows and reached >= best[0]:
                best = reached, tables
        return best

    def _take_snapshot(self, sequence: PagedSequence) -> None:
        length, snapshots = len(sequence.ids), sequence.snapshots
        if length in snapshots:
            return
        self._slide_windows(sequence)
        snapshots[length] = self.retained({key: table for key, table in sequence.tables.items() if key != 0})
        if self.is_recurrent and len(snapshots) > MAX_STATE_SNAPSHOTS:
            self.release(snapshots.pop(_least_useful(list(snapshots))))
        elif not self.is_recurrent and len(snapshots) > MAX_WINDOW_SNAPSHOTS:
            self.drop_snapshot(sequence)


def blocks_of(all_tables: Iterable[Tables]) -> dict[int, set[int]]:
    blocks: dict[int, set[int]] = {}
    for tables in all_tables:
        for key, table in tables.items():
            blocks.setdefault(key, set()).update(table)
    return {key: found - {NO_PAGE} for key, found in blocks.items()}


def _least_useful(lengths: list[int]) -> int:
    """Edits are mostly near the end, so the gaps between snapshots may be wider the further back they lie."""
    neighbours = zip([0, *lengths], lengths, lengths[1:], strict=False)
    costs = {length: (after - before) / (lengths[-1] - before) for before, length, after in neighbours}
    return min(costs, key=costs.__getitem__)
