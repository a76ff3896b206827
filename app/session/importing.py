"""An import that runs beside the screen."""

from pathlib import Path

from chatui.app.importing.importer import Imported, import_chats
from chatui.app.store import Store
from chatui.engines.core.background import run_in_background
from chatui.engines.core.progress import Monitor, Notice, Progress


class RunningImport:
    def __init__(self, path: Path) -> None:
        self.progress = Progress("Reading the chats")
        self.monitor = Monitor(self._hear)
        self.outcome = run_in_background(lambda: self._run(path), "chatui-import")

    def _run(self, path: Path) -> Imported:
        with Store.open() as store:  # A connection belongs to its thread.
            return import_chats(store, path, self.monitor)

    def _hear(self, event: Progress | Notice) -> None:
        if isinstance(event, Progress):
            self.progress = event
