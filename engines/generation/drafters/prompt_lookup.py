"""Guessing the next tokens by prompt lookup: what followed the same words before may follow again."""

from collections.abc import Iterable

_SHORTEST_MATCH = 3
_LONGEST_MATCH = 12
_FIRST_SIZE = 2


class Drafter:
    """Drafts grow while they are right. Each miss shrinks them and demands a longer match, so prose costs little."""

    def __init__(self, ids: Iterable[int], limit: int) -> None:
        self._history = "".join(map(chr, ids))  # One character per token, so that `str` does the searching.
        self._limit = limit
        self._size = _FIRST_SIZE
        self._match = _SHORTEST_MATCH

    def add(self, token: int) -> None:
        self._history += chr(token)

    def propose(self, room: int) -> list[int]:
        size = min(self._size, self._limit, room)
        follower = self._after_last(self._match) if size > 0 else None
        if follower is None:
            return []
        follower = self._after_last(_LONGEST_MATCH) or follower
        # Near the end, the text is repeating itself with a short period.
        return [ord(symbol) for symbol in (self._history[follower : follower + size] * size)[:size]]

    def learn(self, drafted: int, accepted: int) -> None:
        if accepted == drafted:
            self._size = min(2 * self._size, self._limit)
            self._match = max(self._match - 1, _SHORTEST_MATCH)
        elif 2 * accepted < drafted:
            self._size = max(self._size // 2, _FIRST_SIZE)
            self._match = min(self._match + (accepted == 0), _LONGEST_MATCH)

    def _after_last(self, length: int) -> int | None:
        """The place after the latest earlier occurrence of the last `length` tokens."""
        start = self._history.rfind(self._history[-length:], 0, -1)
        return start + length if start >= 0 else None
