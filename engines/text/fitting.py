"""Choosing which of the oldest turns to leave out when a chat outgrows the context."""

from collections.abc import Callable, Sequence

from chatui.engines.conversation import Message

_BYTES_PER_TOKEN = 4
_TOKENS_PER_MESSAGE = 5
_STEPS_PER_CONTEXT = 3


def first_kept(messages: Sequence[Message], context: int, fits: Callable[[int], bool]) -> int:
    """The index of the oldest message to keep. The newest turn is always kept, whether or not it `fits`.

    Moving the cut makes the engine process the whole prompt again. So cuts lie a third of a context apart, at
    places that depend only on the messages before them: they stay put as the chat grows, and across restarts.
    """
    turns = [0, *(index for index, message in enumerate(messages) if index and message.role == "user")]
    cut = None
    for candidate in reversed(_steps(messages, set(turns), context)):
        if not fits(candidate):
            break
        cut = candidate
    if cut is not None:
        return cut
    # Even the last step is too far back, as happens before a long message: go turn by turn.
    cut = turns.pop()
    while turns and fits(turns[-1]):
        cut = turns.pop()
    return cut


def _steps(messages: Sequence[Message], turns: set[int], context: int) -> list[int]:
    steps, tokens = [0], 0.0
    for index, message in enumerate(messages):
        if index in turns and tokens >= context / _STEPS_PER_CONTEXT:
            steps.append(index)
            tokens = 0
        tokens += len(message.content.encode(errors="replace")) / _BYTES_PER_TOKEN + _TOKENS_PER_MESSAGE
    return steps
