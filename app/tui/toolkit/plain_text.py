"""Anybody's text in a dialog: wrapped, and never read as markup."""

from textual.content import Content
from textual.widgets import Static

from chatui.app.safe_text import visible


class PlainText(Static):
    def __init__(self, text: str, *, id: str) -> None:
        super().__init__(Content(visible(text)), id=id)  # The symbols take room, so they are needed before wrapping.

    def show(self, text: str) -> None:
        self.update(Content(visible(text)))
