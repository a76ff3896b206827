"""Choosing a model. The rest of the app knows only `open_picker`, which answers with a name, and the download bar."""

from collections.abc import Callable

from chatui.app.tui.picker.downloads import DownloadBar

__all__ = ["DownloadBar", "open_picker"]


def open_picker(
    downloads: DownloadBar, on_choose: Callable[[str], None], title: str = "Choose a model", warning: str = ""
) -> None:
    from chatui.app.tui.picker.dialog import ModelPicker  # The first frame does not wait for all that this imports.

    downloads.app.push_screen(ModelPicker(downloads, on_choose, title, warning))
