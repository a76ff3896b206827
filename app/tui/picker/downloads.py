"""Downloads that go on while the user chats, and the rows above the composer that show them."""

from collections.abc import Callable
from concurrent import futures

from textual.timer import Timer

from chatui.app import formatting
from chatui.app.logs import explain
from chatui.app.session.notes import Notes
from chatui.app.transfer import Transfer
from chatui.app.tui.toolkit.canvas import Canvas
from chatui.app.tui.toolkit.rows import Row, Span, gauge, spread
from chatui.engines.core.background import run_in_background
from chatui.engines.core.errors import Cancelled
from chatui.engines.core.progress import Monitor, Notice, Progress

_REDRAW_S = 0.5
_CLEAN_UP_S = 1.5


class Download:
    def __init__(self, model: str) -> None:
        self.model = model
        self.progress = Progress("Starting")
        self.monitor = Monitor(self._on_event)
        self._transfer = Transfer()
        self.future = run_in_background(self._fetch, "chatui-download")
        """Its result is the name that loads the model."""

    @property
    def share(self) -> float:
        return self.progress.done / self.progress.total if self.progress.total else 0

    def figures(self) -> str:
        return self._transfer.figures(self.progress) if self.progress.unit == "bytes" else "starting"

    def _fetch(self) -> str:
        from chatui.engines.sources.names import find_named

        return find_named(self.model, self.monitor).name

    def _on_event(self, event: Progress | Notice) -> None:
        if isinstance(event, Progress):
            self.progress = event


class DownloadBar(Canvas):
    DEFAULT_CSS = "DownloadBar { height: 0; }"

    def __init__(self, notes: Notes, on_ended: Callable[[], None]) -> None:
        """`on_ended` is called once a download's outcome is among the `notes`."""
        super().__init__()
        self._notes = notes
        self._on_ended = on_ended
        self.running: dict[str, Download] = {}
        self.just_finished: str | None = None
        """The picker opens on this one next."""
        self.watcher: Callable[[bool], None] | None = None
        """Called for each step of progress, and with `True` when a download has ended."""
        self._timer: Timer | None = None

    def start(self, model: str) -> None:
        if model not in self.running:
            self.running[model] = Download(model)
            self._timer = self._timer or self.set_interval(_REDRAW_S, self._poll)
            self._poll()

    def cancel(self, model: str) -> None:
        if download := self.running.get(model):
            download.monitor.cancel()

    def _poll(self) -> None:
        ended = [name for name, download in self.running.items() if download.future.done()]
        for name in ended:
            self._report(self.running.pop(name))
        if self._timer and not self.running:
            self._timer.stop()
            self._timer = None
        self.styles.height = len(self.running)
        self.redraw()
        if ended:
            self._on_ended()
        if self.watcher:
            self.watcher(bool(ended))

    def _report(self, download: Download) -> None:
        try:
            self.just_finished = download.future.result()
        except Cancelled:
            self._notes.tell(f"The download of {download.model} is cancelled. Finished files are kept.")
        except Exception as error:
            self._notes.fail(explain(error))
        else:
            self._notes.tell(f"{self.just_finished} is downloaded. Open the model picker to load it.")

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
        """Waits a moment, so that each download can remove its partial file."""
        for download in self.running.values():
            download.monitor.cancel()
        futures.wait([download.future for download in self.running.values()], _CLEAN_UP_S)
