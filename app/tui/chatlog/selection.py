"""Text that is selected with the mouse. It is held by the rows' places in the log, so it stays while that scrolls."""

from collections.abc import Iterable
from dataclasses import dataclass

from rich.cells import cell_len

from chatui.app.tui.chatlog.marks import without_marks
from chatui.app.tui.chatlog.viewport import Position
from chatui.app.tui.toolkit.markdown import CODE_MARGIN, WRAP_MARK
from chatui.app.tui.toolkit.rows import Row, Span

Point = tuple[Position, int]
"""A row, and a cell of it."""
_PAST_ANY_ROW = 1 << 30


@dataclass
class Selection:
    anchor: Point
    cursor: Point

    @property
    def ends(self) -> list[Point]:
        return sorted((self.anchor, self.cursor))

    def highlighted(self, position: Position, row: Row) -> Row:
        return tuple(
            span._replace(style=f"{span.style} on-choice") if is_selected else span
            for span, is_selected in self._pieces(position, row)
        )

    def text(self, rows: Iterable[tuple[Position, Row]]) -> str:
        """Without the margins of code and prompts. A line of code that was wrapped is one line again."""
        lines: list[str] = []
        for position, row in rows:
            pieces = self._pieces(position, row)
            margins = [at for at, (span, _) in enumerate(pieces) if span.style == CODE_MARGIN]
            if margins:
                pieces = pieces[margins[0] + 1 : margins[1]]
            elif row and row[0].text in ("❯ ", "  ") and "on-tint" in row[0].style:
                pieces = pieces[1:] if pieces[0][0] == row[0] else pieces[2:]
            line = without_marks("".join(span.text for span, is_selected in pieces if is_selected))
            if lines and Span(WRAP_MARK, CODE_MARGIN) in row:
                lines[-1] += line
            else:
                lines.append(line if margins else line.rstrip())
        return "\n".join(lines).strip("\n")

    def _pieces(self, position: Position, row: Row) -> list[tuple[Span, bool]]:
        """The row's spans, cut where the selection begins and ends."""
        (top, first), (bottom, last) = self.ends
        if not top <= position <= bottom:
            return [(span, False) for span in row]
        first, last = first if position == top else 0, last if position == bottom else _PAST_ANY_ROW
        pieces, cell = [], 0
        for span in row:
            parts = ["", "", ""]
            for character in span.text:
                start, cell = cell, cell + cell_len(character)
                parts[0 if cell <= first else 2 if start > last else 1] += character
            pieces += [(span._replace(text=part), at == 1) for at, part in enumerate(parts) if part]
        return pieces
