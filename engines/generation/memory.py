"""An engine together with the tokens that it holds, so that a new prompt costs only what differs."""

from collections.abc import Sequence

from chatui.engines.contract import Engine, Wanted
from chatui.engines.generation.selection import Floats


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))


class Memory:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.ids: list[int] = []

    def keep_prefix(self, ids: Sequence[int]) -> int:
        """Forget all but the start of `ids`, and return its length. Ids are compared: templates rewrite old turns."""
        self.rewind(common_length(self.ids, ids))
        return len(self.ids)

    def rewind(self, length: int) -> None:
        held, self.ids = self.ids, []  # If the engine fails, nothing that it holds is trusted.
        del held[self.engine.rewind(length) :]
        self.ids = held

    def feed(self, ids: Sequence[int], wanted: Wanted) -> Floats:
        held, self.ids = self.ids, []
        logits = self.engine.feed(ids, wanted)
        held.extend(ids)
        self.ids = held
        return logits
