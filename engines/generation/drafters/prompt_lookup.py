"""Prompt lookup decoding: draft the tokens that followed the last n-gram where it occurred before."""

from collections.abc import Iterable

_MIN_NGRAM = 3
_MAX_NGRAM = 12
_MIN_DRAFT = 2


class PromptLookup:
    """Drafts grow while they are right. Each miss shrinks them and demands a longer match, so prose costs little."""

    def __init__(self, ids: Iterable[int], limit: int) -> None:
        self._history = "".join(map(chr, ids))  # One character per token, so that `str` does the searching.
        self._limit = limit
        self._size = _MIN_DRAFT
        self._ngram = _MIN_NGRAM

    def add(self, token: int) -> None:
        self._history += chr(token)

    def propose(self, room: int) -> list[int]:
        size = min(self._size, self._limit, room)
        start = self._after_last(self._ngram) if size > 0 else None
        if start is None:
            return []
        start = self._after_last(_MAX_NGRAM) or start
        # Near the end, the text is repeating itself with a short period.
        return [ord(symbol) for symbol in (self._history[start : start + size] * size)[:size]]

    def learn(self, drafted: int, accepted: int) -> None:
        if accepted == drafted:
            self._size = min(2 * self._size, self._limit)
            self._ngram = max(self._ngram - 1, _MIN_NGRAM)
        elif 2 * accepted < drafted:
            self._size = max(self._size // 2, _MIN_DRAFT)
            if accepted == 0:
                self._ngram = min(self._ngram + 1, _MAX_NGRAM)

    def _after_last(self, length: int) -> int | None:
        """The position after the latest earlier occurrence of the last `length` tokens."""
        start = self._history.rfind(self._history[-length:], 0, -1)
        return start + length if start >= 0 else None
