"""Scrolling over items whose heights are unknown until they are drawn."""

from collections.abc import Callable

from chatui.app.tui.toolkit.rows import Row

Position = tuple[int, int]
"""An item, and a row within it."""


class Viewport:
    def __init__(self, count: Callable[[], int], rows_of: Callable[[int], list[Row]]) -> None:
        self._count = count
        self._rows_of = rows_of
        self.height = 0
        self.top: Position | None = None
        """The first row in view. With `None`, the view follows the end."""

    def visible(self) -> list[tuple[Position, Row]]:
        shown = self._rows_from(self._first())
        if self.top and len(shown) < self.height:
            self.top = None
            return self.visible()
        return shown[: self.height]

    def scroll(self, rows: int) -> None:
        item, row = self._first()
        self.move_to((item, row + rows))

    def move_to(self, position: Position) -> None:
        position = self._normalized(position)
        self.top = position if len(self._rows_from(position)) > self.height else None

    def reveal(self, item: int, first_row: int = 0, rows: int | None = None) -> None:
        """Scroll as little as it takes to show these rows, or as many of them as fit."""
        rows = min(len(self._rows_of(item)) if rows is None else rows, self.height)
        latest = self._normalized((item, first_row))
        earliest = self._normalized((item, first_row + rows - self.height))
        self.move_to(min(max(self._first(), earliest), latest))

    def _first(self) -> Position:
        return self._normalized(self.top or (self._count(), -self.height))

    def _normalized(self, position: Position) -> Position:
        """The same position, with its row inside its item."""
        item, row = min(position[0], self._count()), position[1]
        while row < 0 and item > 0:
            item -= 1
            row += len(self._rows_of(item))
        while item < self._count() and row >= (height := len(self._rows_of(item))):
            item, row = item + 1, row - height
        return item, max(row, 0)

    def _rows_from(self, position: Position) -> list[tuple[Position, Row]]:
        """One row more than fits, if there are that many."""
        shown: list[tuple[Position, Row]] = []
        item, start = position
        while item < self._count() and len(shown) <= self.height:
            rows = self._rows_of(item)[start : start + self.height + 1 - len(shown)]
            shown += [((item, number), row) for number, row in enumerate(rows, start)]
            item, start = item + 1, 0
        return shown
