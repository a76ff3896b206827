"""The streaming parser that splits an answer into text and tool calls."""

from collections.abc import Iterable

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.events import Text
from chatui.engines.core.tools import Tool, ToolCall
from chatui.engines.text.stops import partial_match
from chatui.engines.text.tools.formats import ToolFormat


class CallSplitter:
    """The whitespace around a call is part of its markup. A call that does not parse stays in the text."""

    def __init__(self, tool_format: ToolFormat, tools: Iterable[Tool]) -> None:
        self.format, self._tools = tool_format, {tool.name: tool for tool in tools}
        self.bare_openings = tuple(f'{start}{name}"' for start in tool_format.bare_openings for name in self._tools)
        self.has_broken_call = False
        self._opening: str | None = None  # With the whitespace before it, while a call is open.
        self._held = ""
        self._searched = 0
        self._has_text = self._follows_call = False

    @property
    def open_call(self) -> str | None:
        """The body so far."""
        return None if self._opening is None else self._held

    def push(self, text: str) -> list[Text | ToolCall]:
        self._held += text
        pieces: list[Text | ToolCall] = []
        while self._find_opening(pieces) if self._opening is None else self._find_end(pieces):
            pass
        return pieces

    def finish(self) -> list[Text | ToolCall]:
        calls = None if self._opening is None else self._parse(self._held)
        opening, held, self._opening, self._held = self._opening, self._held, None, ""
        if opening is None:
            return [] if self._follows_call and held.isspace() else [Text(held)]
        if calls is not None:
            return [*calls]
        self.has_broken_call = True
        return [Text(opening + held)]

    def _find_opening(self, pieces: list[Text | ToolCall]) -> bool:
        held, known = self._held, self.format
        bare = () if self._has_text else self.bare_openings
        if held.lstrip().startswith(bare):
            self._opening, self._searched = "", 0
            return True
        if any(opening.startswith(held.lstrip()) for opening in bare):
            return False
        markers = (*known.openings, *known.skipped)
        found = [(at, marker) for marker in markers if (at := held.find(marker)) >= 0]
        start, marker = min(found, default=(len(held) - max(partial_match(held, one) for one in markers), ""))
        text = held[:start].rstrip()
        if text:
            pieces.append(Text(text if self._has_text or not self._follows_call else text.lstrip()))
            self._has_text, self._follows_call = True, False
        self._held = held[start + len(marker) :] if marker else held[len(text) :]
        if marker in known.openings:
            self._opening, self._searched = held[len(text) : start] + marker, 0
        elif marker and self._has_text:
            self._held = "\n" + self._held
        return bool(marker)

    def _find_end(self, pieces: list[Text | ToolCall]) -> bool:
        """An argument may quote the closing tag, so that counts only after a whole call."""
        marker = self.format.closing or self.format.openings[0]
        while (at := self._held.find(marker, self._searched)) >= 0:
            if (calls := self._parse(self._held[:at])) is not None:
                pieces += calls
                self._opening, self._follows_call = None, True
                self._held = self._held[at + len(self.format.closing) :]
                return True
            self._searched = at + 1
        self._searched = max(self._searched, len(self._held) - len(marker))
        return False

    def _parse(self, body: str) -> list[ToolCall] | None:
        try:
            return [ToolCall(name, arguments) for name, arguments in self.format.syntax.parse(body, self._tools)]
        except (ValueError, RecursionError, ChatuiError):
            return None
