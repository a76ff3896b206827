"""What each of the picker's lists provides, and what it may ask of the picker."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from chatui.app.store.records import Value
from chatui.app.tui.picker.items import Item
from chatui.app.tui.toolkit import fuzzy
from chatui.app.tui.toolkit.dialog import Dialog

FIRST_SCAN_WAIT_S = 0.4
"""A view waits this long for its first scan. On a slower disk it opens empty, and fills later."""


class PickerView:
    placeholder = "Type to filter"

    def __init__(self, title: str) -> None:
        self.title = title
        self.status = ""
        """What is under way or missing, as of the last `find`."""
        self.query = ""
        self.start: Sequence[str | None] = ()
        """The names of the rows to open on, the best first."""

    def find(self, query: str) -> list[Item]:
        raise NotImplementedError


class Navigator(Protocol):
    """Where a row can lead."""

    def enter(self, view: PickerView) -> None: ...

    def go_home(self, query: str = "") -> None:
        """Rescan, and show the first list with this filter."""

    def rescan(self) -> None:
        """Read the disk and the config file again, and stay on the same row."""

    def open_dialog(self, dialog: Dialog) -> None: ...

    def choose_setting(self, model: str, key: str, value: Value) -> None:
        """The setting is saved only if the model is then loaded or downloaded."""

    def load(self, model: str) -> None:
        """Close the picker with this model as its result."""


def matching(items: Iterable[Item], query: str) -> list[Item]:
    return fuzzy.matches(items, query, lambda item: (item.label, f"{item.group} {item.format}"))


def is_path(text: str) -> bool:
    return text.startswith((".", "/", "~"))
