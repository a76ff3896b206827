"""Choosing a file and a format for the open chat."""

from collections.abc import Callable
from pathlib import Path

from textual.widgets import Input

from chatui.app.store import Store
from chatui.app.store.chat import Chat
from chatui.app.transcripts.files import FORMATS, FileExists, file_stem, format_of, transcript, write_file
from chatui.app.tui.toolkit.input_dialog import TextDialog
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.paths import user_path

_ABOUT = "The extension chooses the format: .md, .html, or .json with every branch."


class ExportDialog(TextDialog):
    field: Input

    def __init__(self, store: Store, chat: Chat, on_written: Callable[[Path], None], name: str = "") -> None:
        hints = [("enter", "export", "enter"), ("tab", "format", "tab")]
        super().__init__("Export", name or f"{file_stem(chat)}.md", self._export, about=_ABOUT, hints=hints)
        self._store = store
        self._chat = chat
        self._on_written = on_written
        self._may_replace: Path | None = None

    def take_action(self, action: str) -> bool:
        if action != "tab":
            return super().take_action(action)
        name, extensions = self.field.value.strip(), list(FORMATS)
        if extension := format_of(Path(name)):
            name = name.rpartition(".")[0]
        self.field.value = f"{name}.{extensions[(extensions.index(extension or 'json') + 1) % len(extensions)]}"
        self.field.cursor_position = len(self.field.value)
        self.say(_ABOUT, is_error=False)
        return True

    def _export(self, name: str) -> None:
        path = user_path(name).absolute()
        if not (format_name := format_of(path)):
            raise ChatuiError("End the name in .md, .html or .json.")
        text = transcript(self._store, self._chat, format_name)
        try:
            write_file(path, text, overwrite=path == self._may_replace)
        except FileExists as error:
            self._may_replace = path
            raise ChatuiError(f"{path} exists. Change the name, or press Enter again to replace it.") from error
        self._on_written(path)
