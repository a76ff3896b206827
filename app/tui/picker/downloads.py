"""Downloads that go on while the user chats, and the rows above the composer that show them."""

import threading
from collections.abc import Callable

from textual.timer import Timer

from chatui.app import formatting
from chatui.app.session.session import Session
from chatui.app.transfer import Transfer
from chatui.app.tui.toolkit.canvas import Canvas
from chatui.app.tui.toolkit.rows import Row, Span, gauge, spread
from chatui.engines.core.errors import Cancelled
from chatui.engines.core.progress import Monitor, Notice, Progress
from chatui.engines.worker import explain

_REDRAW_S = 0.5
_CLEAN_UP_S = 1.5


class Download(threading.Thread):
    def __init__(self, model: str) -> None:
        super().__init__(name="chatui-download", daemon=True)
        self.model = model
        self.monitor = Monitor(self._take)
        self.progress = Progress("Starting")
        self.fault = ""
        self.is_whole = False
        self._transfer = Transfer()

    def run(self) -> None:
        from chatui.engines.sources.names import find_named

        try:
            self.model = find_named(self.model, self.monitor).name
            self.is_whole = True
        except Cancelled:
            pass
        except Exception as error:
            self.fault = explain(error)

    @property
    def share(self) -> float:
        return self.progress.done / self.progress.total if self.progress.total else 0

    def figures(self) -> str:
        return self._transfer.figures(self.progress) if self.progress.unit == "bytes" else "starting"

    def _take(self, event: Progress | Notice) -> None:
        if isinstance(event, Progress):
            self.progress = event


class DownloadBar(Canvas):
    DEFAULT_CSS = "DownloadBar { height: 0; }"

    def __init__(self, session: Session, on_change: Callable[[], None]) -> None:
        super().__init__()
        self.session = session
        self.running: dict[str, Download] = {}
        self.just_finished: str | None = None
        """The picker opens on this one next."""
        self.watcher: Callable[[bool], None] | None = None
        """Called for each step of progress, and with `True` when a download has ended."""
        self.on_change = on_change
        """Brings the chat screen up to date with the session."""
        self._timer: Timer | None = None

    def start(self, model: str) -> None:
        if model not in self.running:
            self.running[model] = Download(model)
            self.running[model].start()
            self._timer = self._timer or self.set_interval(_REDRAW_S, self._follow)
            self._follow()

    def cancel(self, model: str) -> None:
        if download := self.running.get(model):
            download.monitor.cancel()

    def _follow(self) -> None:
        ended = [self.running.pop(name) for name, download in list(self.running.items()) if not download.is_alive()]
        for download in ended:
            if download.is_whole:
                self.just_finished = download.model
                self.session.notes.tell(f"{download.model} is downloaded. Open the model picker to load it.")
            elif download.fault:
                self.session.notes.fail(download.fault)
            else:
                self.session.notes.tell(f"The download of {download.model} is cancelled. Finished files are kept.")
        if self._timer and not self.running:
            self._timer.stop()
            self._timer = None
        self.styles.height = len(self.running)
        self.redraw()
        if ended:
            self.on_change()
        if self.watcher:
            self.watcher(bool(ended))

    def draw(self, width: int, height: int) -> list[Row]:
        rows: list[Row] = []
        for name, download in self.running.items():
            figures = Span(f" {download.figures()} ", "muted"), Span("✕", "accent", name)
            left = Span("↓ ", "accent"), Span(formatting.model_label(name), "muted")
            rows.append((Span(" "), *spread(left, (*gauge(download.share, width // 9), *figures), width - 2)))
        return rows

    def clicked(self, action: str) -> None:
        self.cancel(action)

    def on_unmount(self) -> None:
        """Gives each the time to remove its partial file."""
        for download in self.running.values():
            download.monitor.cancel()
        for download in self.running.values():
            download.join(_CLEAN_UP_S)
