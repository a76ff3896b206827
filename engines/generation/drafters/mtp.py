"""Drafts from the model's own multi-token prediction head."""

from collections.abc import Iterator, Sequence
from itertools import count

from chatui.engines.core.contract import MultiTokenPredictor
from chatui.engines.generation.drafters.protocol import Choose, Draft
from chatui.engines.generation.scheduler import ScheduledSequence


class MtpDrafter:
    is_free = False

    def __init__(self, engine: MultiTokenPredictor, sequence: ScheduledSequence) -> None:
        self._engine, self._sequence = engine, sequence

    def drafts(self, ids: Sequence[int], choose: Choose) -> Iterator[Draft]:
        cached, token = self._sequence.cached, ids[-1]
        if cached is None or len(cached.ids) != len(ids) - 1:  # The scheduler has taken its cache away.
            return
        for ahead in count():
            logits = self._engine.predict(cached, token, ahead)
            if logits is None:
                return
            draft = choose(logits, ahead)
            yield draft
            token = draft.token

    def close(self) -> None:
        """Its KV cache is part of the sequence's."""
