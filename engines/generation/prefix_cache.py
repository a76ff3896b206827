"""The prefix cache: the ids that are in an engine's KV cache, so that a new prompt costs only what differs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from chatui.engines.core.contract import Engine, Resumable, Wanted
from chatui.engines.generation.saved_states import SavedStates, common_length
from chatui.engines.generation.top_k import Floats


class PrefixCache:
    """With a `states_folder`, an engine that can save its state also resumes from there."""

    def __init__(self, engine: Engine, states_folder: Path | None = None) -> None:
        self.engine = engine
        self.ids: list[int] = []
        self._saved = SavedStates(states_folder, engine) if states_folder and isinstance(engine, Resumable) else None

    def keep_prefix(self, ids: Sequence[int]) -> int:
        """Forget all but the start of `ids`, and return its length. Ids are compared: templates rewrite old turns."""
        self.recall(ids)
        self.rewind(common_length(self.ids, ids))
        return len(self.ids)

    def recall(self, ids: Sequence[int]) -> None:
        """Restore a saved state, if one covers clearly more of `ids` than the KV cache does."""
        if self._saved and (better := self._saved.find(ids, common_length(self.ids, ids), self.engine.info.context)):
            self.ids = []  # In case the restore fails.
            self.ids = self._saved.restore(better)

    def covered(self, ids: Sequence[int]) -> int:
        """How many of `ids` would not have to be processed. Any thread may ask."""
        on_disk = self._saved.covered(ids, self.engine.info.context) if self._saved else 0
        return max(common_length(self.ids, ids), on_disk)

    def save(self, owner: str = "") -> None:
        if self._saved:
            self._saved.save(self.ids, owner)

    def rewind(self, length: int) -> None:
        with self._invalidate_on_failure():
            del self.ids[self.engine.rewind(length) :]

    def feed(self, ids: Sequence[int], wanted: Wanted) -> Floats:
        with self._invalidate_on_failure():
            logits = self.engine.feed(ids, wanted)
            self.ids.extend(ids)
        return logits

    @contextmanager
    def _invalidate_on_failure(self) -> Iterator[None]:
        """If the engine fails, its KV cache is no longer trusted."""
        try:
            yield
        except BaseException:
            self.ids = []
            raise
