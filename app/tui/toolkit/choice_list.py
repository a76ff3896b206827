"""A list to choose from, of any length."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from chatui.app.tui.toolkit import fuzzy
from chatui.app.tui.toolkit.canvas import Canvas
from chatui.app.tui.toolkit.rows import BLANK, Row, Span, clipped, inked, paragraph, spread, width_of

T = TypeVar("T")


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
    def __init__(self, empty: str = "", *, id: str | None = None) -> None:
        super().__init__(id=id)
        self.choices: Sequence[Choice[T]] = ()
        self.index = 0
        self._empty = empty
        self._top = 0

    @property
    def current(self) -> Choice[T] | None:
        return self.choices[self.index] if self.choices else None

    @property
    def wanted_height(self) -> int:
        return sum(len(self._rows_of(index, 0)) for index in range(min(len(self.choices), 50)))

    def show(self, choices: Sequence[Choice[T]], index: int = 0) -> None:
        self.choices, self.index, self._top = choices, max(min(index, len(choices) - 1), 0), 0
        self.redraw()

    def move(self, key: str) -> bool:
        """Answers whether `key` is one that moves."""
        last = len(self.choices) - 1
        if key in ("up", "down"):
            self.index = (self.index + (1 if key == "down" else -1)) % max(last + 1, 1)
        elif key in ("pageup", "pagedown"):
            self.index = max(min(self.index + (8 if key == "pagedown" else -8), last), 0)
        else:
            return False
        self.redraw()
        return True

    def draw(self, width: int, height: int) -> list[Row]:
        if not self.choices:
            return [(Span("  "), *row) for row in paragraph(self._empty, width - 3, "muted")]
        self._top = max(min(self._top, self.index), self.index - height)
        while (
            self._top < self.index
            and sum(len(self._rows_of(at, 0)) for at in range(self._top, self.index + 1)) > height
        ):
            self._top += 1
        shown = range(self._top, min(self._top + height, len(self.choices)))
        return [row for index in shown for row in self._rows_of(index, width)]

    def _rows_of(self, index: int, width: int) -> list[Row]:
        choice, chosen = self.choices[index], index == self.index
        label = (Span("❯ " if chosen else "  ", "accent bold"), Span(choice.label, "bold" if chosen else ""))
        detail = clipped([Span(f"{choice.detail} ", "muted")], max(width - width_of(label) - 2, width // 3))
        rows = [spread(label, detail, width)]
        if choice.below:
            rows.append(spread((Span("  "), *choice.below), BLANK, width))
        rows = [inked(row, "on-choice" if chosen else "", f"choose {index}") for row in rows]
        if choice.group and (index == 0 or self.choices[index - 1].group != choice.group):
            return [*[BLANK] * (index != self._top), (Span(f"  {choice.group}", "muted bold"),), *rows]
        return rows

    def on_mouse_scroll_up(self) -> None:
        if self.index > 0:
            self.move("up")

    def on_mouse_scroll_down(self) -> None:
        if self.index < len(self.choices) - 1:
            self.move("down")
