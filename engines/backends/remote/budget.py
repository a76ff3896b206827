"""How much of a chat fits on a server. Only the server can count tokens, so its counts correct an estimate."""

from collections.abc import Sequence

from chatui.engines.backends.remote.errors import TooLong
from chatui.engines.backends.remote.tokenizer import estimated_tokens
from chatui.engines.core.messages import Message
from chatui.engines.text.truncation import (
    TOKENS_PER_MESSAGE,
    first_kept,
    prompt_budget,
    split_system,
    turn_starts,
    without_empty,
)

_MIN_TOKENS_TO_CALIBRATE = 200
"""In a shorter prompt, the template's own text outweighs the chat's."""
_MIN_SCALE, _MAX_SCALE = 0.4, 8.0


class ContextBudget:
    """`context` is 0 for as long as it is unknown."""

    def __init__(self, context: int) -> None:
        self.context = context
        self._scale = 1.0

    def tokens(self, messages: Sequence[Message]) -> int:
        return round(self._scale * _estimate(messages))

    def truncate(self, messages: Sequence[Message], min_left_out: int = 0) -> tuple[list[Message], int]:
        """The messages to send, and how many old ones are left out."""
        system, turns = split_system(messages)
        start = 0
        if self.context:
            sizes = {id(message): self._scale * estimated_tokens(message.content) for message in turns}
            room = prompt_budget(self.context) - self.tokens(system)

            def fits(at: int) -> bool:
                return at >= min_left_out and sum(sizes[id(one)] + TOKENS_PER_MESSAGE for one in turns[at:]) <= room

            start = first_kept(turns, self.context, lambda message: sizes[id(message)], fits)
        return without_empty((*system, *turns[start:])), start

    def calibrate(self, sent: Sequence[Message], counted: int) -> None:
        """A small difference changes nothing: a new scale may move the cut, which costs the server its cache."""
        scale = min(max(counted / max(_estimate(sent), 1), _MIN_SCALE), _MAX_SCALE)
        is_close = 0.85 < scale / self._scale < 1.05
        if counted >= _MIN_TOKENS_TO_CALIBRATE and not is_close:
            self._scale = scale

    def learn_from(self, refusal: TooLong, sent: Sequence[Message]) -> None:
        self.calibrate(sent, refusal.prompt_tokens)
        self.limit_to(refusal.context or self.tokens(sent))

    def limit_to(self, context: int) -> None:
        self.context = min(self.context or context, context)


def can_leave_out_more(messages: Sequence[Message], left_out: int) -> bool:
    _, turns = split_system(messages)
    return turn_starts(turns)[-1] > left_out


def _estimate(messages: Sequence[Message]) -> int:
    return sum(estimated_tokens(message.content) + TOKENS_PER_MESSAGE for message in messages)
