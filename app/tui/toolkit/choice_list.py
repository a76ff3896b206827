"""A list to choose from, of any length."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from chatui.app.safe_text import one_line
from chatui.app.tui.toolkit import fuzzy
from chatui.app.tui.toolkit.canvas import Canvas
from chatui.app.tui.toolkit.rows import BLANK, Row, Span, clipped, paragraph, spread, styled, width_of

T = TypeVar("T")
_CURSOR = "❯ "
_PAGE = 8
_TALLEST = 50


@dataclass(frozen=True)
class Choice(Generic[T]):
    value: T
    label: str
    detail: str = ""
    group: str = ""
    below: Row = BLANK


def matching(choices: Iterable[Choice[T]], query: str) -> list[Choice[T]]:
    return fuzzy.matches(choices, query, lambda choice: (choice.label, choice.detail))


class ChoiceList(Canvas, Generic[T]):
    """Draws only the rows in view.

    Textual's `OptionList` measures every option whenever its contents change, as they do for each key in a filter.
    Even with options that draw lazily, such a key took it 29 ms of CPU for 5,000 chats against 7 ms here, 26 against
    17 ms for 500 models, and 12 against 7 ms for the palette, where a key in the composer takes 8 ms (Textual 8.2).
    """

    def __init__(self, empty: str = "", *, id: str | None = None) -> None:
        super().__init__(id=id)
        self.choices: Sequence[Choice[T]] = ()
        self.index = 0
        self.empty = empty
        self.on_redraw: Callable[[], None] = lambda: None
        self._top = 0

    @property
    def current(self) -> Choice[T] | None:
        return self.choices[self.index] if self.choices else None

    @property
    def wanted_height(self) -> int:
        return self._height_of(0, min(len(self.choices), _TALLEST))

    def show(self, choices: Sequence[Choice[T]], index: int = 0) -> None:
        self.choices = choices
        self.index = max(min(index, len(choices) - 1), 0)
        self._top = 0
        self.redraw()

    def redraw(self) -> None:
        super().redraw()
        self.on_redraw()

    def move(self, key: str) -> bool:
        """Returns whether `key` is one that moves."""
        last = len(self.choices) - 1
        if key in ("up", "down"):
            self.index = (self.index + (1 if key == "down" else -1)) % max(last + 1, 1)
        elif key in ("pageup", "pagedown"):
            self.index = max(min(self.index + (_PAGE if key == "pagedown" else -_PAGE), last), 0)
        else:
            return False
        self.redraw()
        return True

    def draw(self, width: int, height: int) -> list[Row]:
        if not self.choices:
            return [(Span("  "), *row) for row in paragraph(self.empty, width - 3, "muted")]
        self._top = max(min(self._top, self.index), self.index - height)
        while self._top < self.index and self._height_of(self._top, self.index + 1) > height:
            self._top += 1
        rows: list[Row] = []
        for index in range(self._top, len(self.choices)):
            if len(rows) >= height:
                break
            rows += self._rows_of(index, width)
        return rows

    def label(self, choice: Choice[T], is_current: bool) -> Span:
        return Span(choice.label, "bold" if is_current else "")

    def detail(self, choice: Choice[T], width: int) -> Row:
        """The right end of a row that is `width` cells wide."""
        room = width - len(_CURSOR) - width_of([Span(choice.label)]) - 2
        return clipped([Span(f"{choice.detail} ", "muted")], max(room, width // 3))

    def _rows_of(self, index: int, width: int) -> list[Row]:
        choice, is_current = self.choices[index], index == self.index
        left = Span(_CURSOR if is_current else "  ", "accent bold"), self.label(choice, is_current)
        rows = [spread(left, self.detail(choice, width), width)]
        if choice.below:
            rows.append(spread((Span("  "), *choice.below), BLANK, width))
        style = "on-choice" if is_current else ""
        return [*self._heading(index), *(styled(row, style, f"choose {index}") for row in rows)]

    def _heading(self, index: int) -> list[Row]:
        """The rows above the first choice of a group."""
        group = self.choices[index].group
        if not group or (index > 0 and self.choices[index - 1].group == group):
            return []
        title = (Span(f"  {one_line(group)}", "muted bold"),)
        return [title] if index == self._top else [BLANK, title]

    def _height_of(self, start: int, stop: int) -> int:
        return sum(len(self._heading(index)) + (2 if self.choices[index].below else 1) for index in range(start, stop))

    def on_mouse_scroll_up(self) -> None:
        if self.index > 0:
            self.move("up")

    def on_mouse_scroll_down(self) -> None:
        if self.index < len(self.choices) - 1:
            self.move("down")
