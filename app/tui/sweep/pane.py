"""One reply of a sweep as rows: a heading with its settings and its state, and as much of its text as fits."""

from chatui.app import formatting
from chatui.app.session.running_reply import RunningReply
from chatui.app.session.sweep import Entry
from chatui.app.tui.chatlog import marks
from chatui.app.tui.chatlog.message import MessageRows, MessageState
from chatui.app.tui.toolkit.rows import BLANK, Row, Span, joined, spread, styled, width_of, wrap

_WIDEST_TEXT = 100
_MARGINS = 3


class Pane:
    def __init__(self, entry: Entry, number: int) -> None:
        self.reply = entry.reply
        self._entry, self._number = entry, number
        self._width = self._room = 0
        self._layout = MessageRows(self.reply.message, _WIDEST_TEXT)
        self._text: list[Row] = []
        self._top: int | None = None  # With None, it follows the end.

    def lay_out(self, width: int, *, is_unfolded: bool) -> int:
        """Returns the height that would show all of it."""
        reply, text_width = self.reply, max(min(width - _MARGINS, _WIDEST_TEXT), 8)
        if width != self._width:
            self._width, self._layout = width, MessageRows(reply.message, text_width)
        state = MessageState(
            running=not reply.ended, thinking=reply.is_thinking, unfolded=is_unfolded or reply.is_thinking
        )
        self._text = self._layout.rows(state)[1:]
        if untried := self._entry.untried:
            change = Span(f"Next try: {formatting.settings(untried)}", "second")
            self._text += wrap(joined([change, Span("retry", "accent", "retry")]), text_width)
        return len(self._text) + 1

    def rows(self, height: int, *, is_focused: bool) -> list[Row]:
        """Exactly `height` rows of the width that it was laid out for."""
        self._room = height - 1
        self.scroll(0)
        top = self._last_top if self._top is None else self._top
        shown = [*self._text[top : top + self._room], *[BLANK] * self._room][: self._room]
        edge = Span("▌ ", "accent") if is_focused else Span("▏ ", "faint")
        more = {0: "↑" * (top > 0)} | ({self._room - 1: "↓"} if top < self._last_top else {})
        body = [
            (*spread((edge, *marks.with_symbols(row)), BLANK, self._width - 1), Span(more.get(at) or " ", "muted"))
            for at, row in enumerate(shown)
        ]
        return [self._heading(is_focused), *body]

    def scroll(self, rows: int) -> None:
        top = max((self._last_top if self._top is None else self._top) + rows, 0)
        self._top = top if top < self._last_top else None

    def page(self, direction: int) -> None:
        self.scroll(direction * max(self._room - 1, 1))

    def follow(self) -> None:
        self._top = None

    @property
    def _last_top(self) -> int:
        return max(len(self._text) - self._room, 0)

    def _heading(self, is_focused: bool) -> Row:
        left = (
            Span("▌" if is_focused else " ", "accent"),
            Span(f" {self._number} ", "accent bold" if is_focused else "muted bold"),
            Span(self._entry.label, "bold" if is_focused else ""),
        )
        *longer, shortest = _states(self.reply)
        state = next((row for row in longer if width_of((*left, *row)) + 3 <= self._width), shortest)
        return styled(spread(left, (*state, Span(" ")), self._width), "on-choice" if is_focused else "on-tint")


def _states(reply: RunningReply) -> list[Row]:
    """Ways to show its state, from the longest to the shortest."""
    generation = reply.generation
    length, *speed = generation.figures or [""]
    if reply.ended:
        symbol, style = ("✓", "muted") if generation.ending == "stop" else ("■", "warn")
        words = f"{symbol} {length}".strip()
    elif reply.job.is_waiting:
        symbol, style, words = "…", "muted italic", "waits its turn"
    elif not reply.job.first_token_at:
        symbol, style, words = "…", "muted italic", reply.progress.stage.lower() if reply.progress else "starting"
    else:
        symbol, style, words = "●", "accent", f"{'thinking' if reply.is_thinking else '●'} {length}"
    with_speed = joined([Span(words, style), *(Span(text, "muted") for text in speed)])
    counted = f"{symbol} {generation.tokens:,}" if generation.tokens else symbol
    return [with_speed, *((Span(text, style),) for text in (words, counted, symbol))]
