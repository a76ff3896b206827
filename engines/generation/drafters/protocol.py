"""What a drafter does. It only guesses: the model checks every draft, so no drafter can change a reply."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from chatui.engines.generation.top_k import Floats


class Draft(NamedTuple):
    token: int
    confidence: float
    """From 0 to 1. It need only rank the drafter's own guesses, since the chance of acceptance is learned from it."""


Choose = Callable[[Floats, int], Draft]
"""Draws from logits as the reply itself would, after so many earlier drafts."""


class Drafter(Protocol):
    """Serves one reply."""

    @property
    def is_free(self) -> bool:
        """Whether drafting takes next to no time."""

    def drafts(self, ids: Sequence[int], choose: Choose) -> Iterator[Draft]:
        """Guesses for what follows `ids`, each made only when it is asked for. Between calls, `ids` only grows."""

    def close(self) -> None: ...
