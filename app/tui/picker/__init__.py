"""Choosing a model. The rest of the app knows only `open_picker`, which yields a model's name, and the download bar."""

from collections.abc import Callable
from typing import Protocol

from chatui.app.session.session import Session
from chatui.app.tui.picker.downloads import DownloadBar

__all__ = ["DownloadBar", "OpenPicker", "open_picker"]


class OpenPicker(Protocol):
    """`open_picker` with its first arguments filled in."""

    def __call__(self, on_choose: Callable[[str], None], *, title: str = ..., warning: str = ...) -> None: ...


def open_picker(
    session: Session,
    downloads: DownloadBar,
    on_choose: Callable[[str], None],
    *,
    title: str = "Choose a model",
    warning: str = "",
) -> None:
    from chatui.app.tui.picker.dialog import ModelPicker  # The first frame does not wait for all that this imports.

    downloads.app.push_screen(ModelPicker(session, downloads, on_choose, title, warning))
