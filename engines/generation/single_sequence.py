"""An engine that runs one sequence, behind the protocol of those that batch."""

import sys
from collections.abc import Iterable, Sequence

from chatui.engines.core.contract import CachedSequence, Engine, EngineInfo, Feed, Wanted
from chatui.engines.generation.top_k import Floats


class SingleSequence:
    """The newest sequence takes over the engine's KV cache, and leaves the one before it empty."""

    long_rope_after = sys.maxsize
    prompt_tail = 0
    prefix_budget = 0

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._current = CachedSequence()

    @property
    def info(self) -> EngineInfo:
        return self._engine.info

    @property
    def chunk_tokens(self) -> int:
        return self._engine.chunk_tokens

    @property
    def draft_tokens(self) -> int:
        return self._engine.draft_tokens

    def new_sequence(self, long_rope: bool = False) -> CachedSequence:
        return self.fork(self._current, 0)

    def reusable(self, sequence: CachedSequence, length: int) -> int:
        """At best: only a rewind tells."""
        return length

    def fork(self, sequence: CachedSequence, length: int) -> CachedSequence:
        ids, sequence.ids = sequence.ids, []
        self._current = CachedSequence(ids[: self._engine.rewind(length)])
        return self._current

    def truncate(self, sequence: CachedSequence, length: int) -> None:
        del sequence.ids[self._engine.rewind(length) :]

    def free(self, sequence: CachedSequence) -> None:
        sequence.ids = []

    def drop_snapshot(self, sequence: CachedSequence) -> bool:
        return False

    def held_bytes(self, sequences: Iterable[CachedSequence]) -> int:
        return 0

    def reserve(self, sequence: CachedSequence, tokens: int, drafts: int = 0) -> bool:
        return True

    def step(self, feeds: Sequence[Feed]) -> list[Floats]:
        ((sequence, ids, outputs),) = feeds
        wanted: Wanted = "none" if outputs == 0 else "last" if outputs == 1 else "all"
        logits = self._engine.feed(ids, wanted)
        sequence.ids += ids
        return [logits[len(logits) - outputs :]]

    def close(self) -> None:
        self._engine.close()
