"""Choosing which of the oldest turns to leave out when a chat outgrows the context."""

from collections.abc import Callable, Sequence

from chatui.engines.core.messages import Message

MAX_REPLY_ROOM = 1024
TOKENS_PER_MESSAGE = 5
_CUTS_PER_CONTEXT = 3


def prompt_budget(context: int) -> int:
    """The most tokens that a prompt may take, which leaves room for the reply."""
    return context - min(context // 4, MAX_REPLY_ROOM)


def split_system(messages: Sequence[Message]) -> tuple[Sequence[Message], Sequence[Message]]:
    """The system prompt, if there is one, and the turns after it."""
    if messages and messages[0].role == "system":
        return messages[:1], messages[1:]
    return (), messages


def without_empty(messages: Sequence[Message]) -> list[Message]:
    """Drop an empty system prompt, and replies that were stopped before their first token."""
    return [
        message for message in messages if message.content or message.tool_calls or message.role in ("user", "tool")
    ]


def first_kept(
    messages: Sequence[Message], context: int, tokens_in: Callable[[Message], float], fits: Callable[[int], bool]
) -> int:
    """The index of the oldest message to keep. The newest turn is always kept, whether or not it `fits`.

    Moving the cut makes the engine process the whole prompt again. So cuts lie a third of a context apart, by the
    estimate `tokens_in`, at places that depend only on the messages before them: they stay put as the chat grows,
    and across restarts.
    """
    turns = turn_starts(messages)
    cut = None
    for candidate in reversed(_cut_points([tokens_in(message) for message in messages], set(turns), context)):
        if not fits(candidate):
            break
        cut = candidate
    if cut is not None:
        return cut
    # Even the last cut point is too far back, as happens before a long message: go turn by turn.
    cut = turns.pop()
    while turns and fits(turns[-1]):
        cut = turns.pop()
    return cut


def turn_starts(messages: Sequence[Message]) -> list[int]:
    return [0, *(index for index, message in enumerate(messages) if index and message.role == "user")]


def _cut_points(sizes: Sequence[float], turns: set[int], context: int) -> list[int]:
    points, tokens = [0], 0.0
    for index, size in enumerate(sizes):
        if index in turns and tokens >= context / _CUTS_PER_CONTEXT:
            points.append(index)
            tokens = 0
        tokens += size + TOKENS_PER_MESSAGE
    return points
