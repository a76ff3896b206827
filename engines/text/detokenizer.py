"""Incremental detokenization: turning tokens into whole characters as they arrive.

The tokenizers library has `DecodeStream` for this, but it takes only that library's own tokenizers. This must also
work with a user's tokenizer class, which has nothing but `decode`. It also releases the whole characters in front of an
unfinished one at once, and reports a reply that ends inside a character; `DecodeStream` does neither.
"""

from collections.abc import Sequence

from chatui.engines.text.tokenizer import Tokenizer

REPLACEMENT = "\ufffd"
_MAX_STALLED_TOKENS = 128  # Then the bytes are taken to be invalid rather than unfinished.


class Detokenizer:
    """Decodes new tokens together with the last finished ones, because a token's text depends on what precedes it.

    `before` holds tokens that the text continues, and that are not shown themselves.
    """

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        self._decode = tokenizer.decode
        self._window: list[int] = []
        self._finished = 0
        self._shown = 0
        self._stalled = 0
        self._restart(list(before))

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        # An unfinished character decodes as U+FFFD, so trailing ones are held back until more tokens come.
        whole = text.rstrip(REPLACEMENT)
        self._stalled = self._stalled + 1 if len(whole) <= self._shown else 0
        if self._stalled > _MAX_STALLED_TOKENS:
            whole = text
        piece = whole[self._shown :]
        if whole != text:
            self._shown = max(self._shown, len(whole))
        elif piece:
            self._restart(self._window[self._finished :])
        return piece

    def finish(self) -> str:
        """One replacement character, if the text ends inside a character."""
        return REPLACEMENT if self._decode(self._window)[self._shown :].endswith(REPLACEMENT) else ""

    def _restart(self, window: list[int]) -> None:
        self._window, self._finished, self._stalled = window, len(window), 0
        self._shown = len(self._decode(window))
