"""A list with a filter above it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

from textual.widget import Widget
from textual.widgets import Input

from chatui.app.tui.toolkit.choice_list import Choice, ChoiceList, matching
from chatui.app.tui.toolkit.dialog import Dialog
from chatui.app.tui.toolkit.editor import line_input
from chatui.app.tui.toolkit.line import Hint

T = TypeVar("T")
_FRAME_ROWS = 6


class ListDialog(Dialog, Generic[T]):
    field: Input

    def __init__(
        self,
        title: str,
        on_choose: Callable[[T], None],
        choices: Sequence[Choice[T]] = (),
        *,
        start: int = 0,
        placeholder: str = "Type to filter",
        empty: str = "Nothing matches.",
        hints: Sequence[Hint] = (("enter", "choose", "enter"),),
    ) -> None:
        super().__init__(title, hints)
        self._on_choose = on_choose
        self._choices = choices
        self._start = start
        self._filter = ""
        self.field = line_input(placeholder=placeholder)
        self.list: ChoiceList[T] = ChoiceList(empty)

    def find(self, query: str) -> Sequence[Choice[T]]:
        return matching(self._choices, query)

    def body(self) -> Iterable[Widget]:
        self.list.show(self.find(""), self._start)
        return self.field, self.list

    def on_mount(self) -> None:
        if self._choices:
            self.query_one("#box").styles.max_height = min(self.list.wanted_height + _FRAME_ROWS, 30)

    def refill(self) -> None:
        """Ask `find` again, and stay at the same place in the list."""
        self.list.show(self.find(self._filter), self.list.index)

    def edited(self) -> None:
        if self.field.value != self._filter:
            self._filter = self.field.value
            self.list.show(self.find(self._filter))

    def take_action(self, action: str) -> bool:
        if action.startswith("choose "):
            self.list.index, action = int(action.split()[1]), "enter"
        if action != "enter":
            return self.list.move(action) or super().take_action(action)
        if choice := self.list.current:
            self.choose(choice.value)
        return True

    def choose(self, value: T) -> None:
        self.close()
        self._on_choose(value)
