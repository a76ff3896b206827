"""Drafts from a small model with the same tokenizer."""

from collections.abc import Iterator, Sequence
from itertools import count

from chatui.engines.core.contract import BatchEngine, Feed
from chatui.engines.generation.drafters.protocol import Choose, Draft
from chatui.engines.generation.saved_states import common_length
from chatui.engines.generation.top_k import Floats
from chatui.kernels.ops import MAX_DECODE_TOKENS

DRAFT_CONTEXT = 1024
"""It sees only the end of a long chat, which bounds its time and its memory. Prompt lookup covers the rest."""
CATCH_UP_TOKENS = 192
"""The most that it reads at once. Further behind than that, or when its context is full, it starts afresh."""
SINK_TOKENS = 4  # Attention leans on a text's first tokens, so those always stay.


class DraftModel:
    is_free = False

    def __init__(self, engine: BatchEngine) -> None:
        self._engine, self._sequence = engine, engine.new_sequence()
        self._skipped = 0  # The tokens that it leaves out after the first few.

    def drafts(self, ids: Sequence[int], choose: Choose) -> Iterator[Draft]:
        pending = self._rewind_for(ids)
        for ahead in count():
            logits = self._feed(pending)
            if logits is None:
                return
            draft = choose(logits, ahead)
            yield draft
            pending = [draft.token]

    def close(self) -> None:
        self._engine.free(self._sequence)

    def _rewind_for(self, ids: Sequence[int]) -> list[int]:
        """Forgets the rejected drafts, and returns what it has yet to read."""
        engine, length = self._engine, len(ids) - self._skipped
        is_far_behind = length - len(self._sequence.ids) > CATCH_UP_TOKENS + SINK_TOKENS
        if is_far_behind or length + MAX_DECODE_TOKENS > engine.info.context:
            self._skipped = max(0, len(ids) - SINK_TOKENS - min(CATCH_UP_TOKENS, engine.info.context // 2))
        last_known = engine.info.vocab_size - 1
        seen = [min(token, last_known) for token in (*ids[:SINK_TOKENS], *ids[SINK_TOKENS + self._skipped :])]
        engine.truncate(self._sequence, common_length(self._sequence.ids, seen[:-1]))
        # With this length, a recurrent model keeps a snapshot to return to.
        self._sequence.prompt_length = len(seen) + engine.prompt_tail
        return seen[len(self._sequence.ids) :]

    def _feed(self, ids: list[int]) -> Floats | None:
        engine, logits = self._engine, None
        for start in range(0, len(ids), engine.chunk_tokens):
            chunk = ids[start : start + engine.chunk_tokens]
            while not engine.reserve(self._sequence, len(chunk)):
                if not engine.drop_snapshot(self._sequence):
                    return None
            logits = engine.step([Feed(self._sequence, chunk, outputs=1)])[0][0]
        return logits
