"""Joining the pieces in which a server streams its tool calls."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from chatui.engines.backends.remote.chunks import CallPiece
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.events import Text
from chatui.engines.core.tools import ToolCall, as_tool_call


def joined_calls(pieces: Iterable[CallPiece]) -> Iterator[ToolCall | Text]:
    """One that is cut short or is not JSON comes as text. Some servers give every call the same index, or none."""
    calls: list[CallPiece] = []
    for piece in pieces:
        at = next((at for at in reversed(range(len(calls))) if piece.index in (None, calls[at].index)), None)
        if at is None or (piece.name and calls[at].name and (piece.id != calls[at].id or not piece.id)):
            calls.append(piece)
        else:
            calls[at] = replace(
                calls[at], name=calls[at].name or piece.name, arguments=calls[at].arguments + piece.arguments
            )
    for call in calls:
        arguments = call.arguments.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        try:
            yield as_tool_call({"id": call.id, "name": call.name, "arguments": arguments})
        except ChatuiError:
            yield Text(f"\n{call.name}({arguments}")
