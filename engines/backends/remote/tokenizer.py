"""The tokens of a model whose tokenizer is on the server."""

import re
import threading
from collections.abc import Sequence
from itertools import pairwise

# About a token each: the start of a word, a digit, a sign, a line end with its indentation.
_PIECE = re.compile(r"[A-Za-z]{1,6}|[\u0080-\u07ff]{1,2}|\n\s*|\S")


def estimated_tokens(text: str) -> int:
    return _PIECE.subn("", text)[1]


class ServerVocabulary:
    """The tokens seen so far. One whose id the server has not told gets a negative id, good only for this object."""

    control_ids: frozenset[int] = frozenset()

    def __init__(self) -> None:
        self._texts: dict[int, str] = {}
        self._local_ids: dict[str, int] = {}
        self._lock = threading.Lock()

    def add(self, text: str, token: int | None = None) -> int:
        with self._lock:
            if token is None:
                token = self._local_ids.setdefault(text, -1 - len(self._local_ids))
            self._texts[token] = text
        return token

    def piece(self, token: int) -> str:
        return self._texts.get(token, "")

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(map(self.piece, ids))

    def encode(self, text: str) -> list[int]:
        """Splits where `estimated_tokens` counts, so the length estimates the server's and `decode` reverses it."""
        if not text:
            return []
        cuts = [match.end() for match in _PIECE.finditer(text)][:-1]
        return [self.add(text[start:end]) for start, end in pairwise([0, *cuts, len(text)])]
