"""Prompt lookup decoding: draft the tokens that followed the last n-gram where it occurred before."""

from collections.abc import Iterator, Sequence
from itertools import count, cycle

from chatui.engines.generation.drafters.protocol import Choose, Draft
from chatui.kernels.ops import MAX_DECODE_TOKENS

_NGRAMS = (3, 4, 6, 12, 24)


class PromptLookup:
    """The longer the match, the more it trusts what followed."""

    is_free = True

    def __init__(self) -> None:
        self._history = ""  # One character per token, so that `str` does the searching.

    def drafts(self, ids: Sequence[int], choose: Choose) -> Iterator[Draft]:
        self._history += "".join(map(chr, ids[len(self._history) :]))
        history, matched, end = self._history, 0, len(self._history) - 1
        for length in _NGRAMS:
            start = history.rfind(history[-length:], 0, end)
            if start < 0:
                break
            matched, end = length, start + length
        if matched:
            # Near the end, the text is repeating itself with a short period.
            for symbol, length in zip(cycle(history[end : end + MAX_DECODE_TOKENS]), count(matched)):
                yield Draft(ord(symbol), 1 - 2.4 / length)

    def close(self) -> None:
        """It holds no memory of an engine's."""
