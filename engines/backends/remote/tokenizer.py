"""What stands in for the tokenizer of a model that has its own on the server."""

from collections.abc import Sequence

import tokenizers

from chatui.engines.backends.remote.budget import estimated_tokens
from chatui.engines.text.tokenizer import Tokenizer


class ServerPieces(Tokenizer):
    """Knows the tokens that the server has sent. Those that came without an id get negative ones."""

    def __init__(self) -> None:
        super().__init__(tokenizers.Tokenizer(tokenizers.models.BPE()), {})
        self._texts: dict[int, str] = {}
        self._stand_ins: dict[str, int] = {}

    def learn(self, text: str, token: int | None = None) -> int:
        if token is None:
            token = self._stand_ins.setdefault(text, -1 - len(self._stand_ins))
        self._texts[token] = text
        return token

    def piece(self, token: int) -> str:
        return self._texts.get(token, "")

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(map(self.piece, ids))

    def encode(self, text: str) -> list[int]:
        """Good only for its length, which is an estimate."""
        return [0] * estimated_tokens(text)
