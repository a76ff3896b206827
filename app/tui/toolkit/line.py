"""A one-row widget that a function draws, and a row of key hints."""

from collections.abc import Callable, Iterable

from chatui.app.tui.toolkit.canvas import Canvas
from chatui.app.tui.toolkit.rows import BLANK, Row, Span, width_of

Hint = tuple[str, str, str]
"""A key's label, what it does, and the action for a click."""


class Line(Canvas):
    def __init__(self, row: Callable[[int], Row], *, id: str | None = None) -> None:
        super().__init__(id=id)
        self._row = row

    def draw(self, width: int, height: int) -> list[Row]:
        return [self._row(width)]


def hint_row(hints: Iterable[Hint], width: int) -> Row:
    """As many whole hints as fit."""
    row = BLANK
    for key, text, action in hints:
        longer = (*row, Span("  " if row else ""), Span(key, "accent", action), Span(f" {text}", "muted", action))
        if width_of(longer) > width:
            break
        row = longer
    return row
