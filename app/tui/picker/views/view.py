"""What each of the picker's lists provides."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from chatui.app.tui.picker.items import Item
from chatui.app.tui.toolkit import fuzzy

if TYPE_CHECKING:
    from chatui.app.tui.picker.dialog import ModelPicker


class View:
    placeholder = "Type to filter"

    def __init__(self, picker: ModelPicker, title: str) -> None:
        self.picker, self.knowledge, self.title = picker, picker.knowledge, title
        self.status = ""
        """What is under way or missing, as of the last `find`."""
        self.query = ""
        self.start: Sequence[str | None] = ()
        """The names of the rows to open on, the best first."""

    def find(self, query: str) -> list[Item]:
        raise NotImplementedError


def matching(items: Iterable[Item], query: str) -> list[Item]:
    return fuzzy.matches(items, query, lambda item: (item.label, f"{item.group} {item.format}"))


def is_path(text: str) -> bool:
    return text.startswith((".", "/", "~"))
