"""A command's progress and notices, on stderr."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

from chatui.app.safe_text import SafeStream, one_line
from chatui.app.transfer import Transfer
from chatui.engines.core.progress import Notice, Progress

_QUIET_START_S = 0.5
_REDRAW_S = 0.1
_LOGGED_STATUS_S = 10


def silence(stream: TextIO | SafeStream) -> None:
    """Redirect a stream that has failed to /dev/null. Otherwise it fails again when it is closed."""
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


class Reporter:
    """Notices always show. Progress shows only on a terminal, as one line that is wiped afterwards."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = SafeStream(stream)
        self._is_terminal = stream.isatty()
        self._next_draw = time.monotonic() + _QUIET_START_S
        self._next_logged_status = time.monotonic() + _LOGGED_STATUS_S
        self._drawn = 0
        self._stage = ""
        self._transfer = Transfer()

    def __call__(self, event: Progress | Notice) -> None:
        if isinstance(event, Notice):
            self.notice(event.text)
        elif self._is_terminal and (time.monotonic() >= self._next_draw or self._is_new_stage(event)):
            self._draw(self._describe(event))
            self._stage = event.stage

    def status(self, describe: Callable[[], str]) -> None:
        """The progress of work that may take hours, so a log file gets a line of it now and then too."""
        now = time.monotonic()
        if self._is_terminal and now >= self._next_draw:
            self._draw(describe())
        elif not self._is_terminal and now >= self._next_logged_status:
            self._next_logged_status = now + _LOGGED_STATUS_S
            self.write(f"{describe()}\n")

    def notice(self, text: str) -> None:
        self.write(f"chatui: {text}\n")

    def write(self, text: str) -> None:
        self.wipe()
        self._put(self._stream, text)

    def wipe(self) -> None:
        if self._drawn:
            self._put(self._stream.raw, f"\r{' ' * self._drawn}\r")
            self._drawn = 0

    def _draw(self, text: str) -> None:
        line = one_line(text, self._columns() - 1)
        self._put(self._stream.raw, f"\r{line.ljust(self._drawn)}")
        self._next_draw, self._drawn = time.monotonic() + _REDRAW_S, len(line)

    @staticmethod
    def _put(stream: TextIO | SafeStream, text: str) -> None:
        try:
            stream.write(text)
            stream.flush()
        except OSError:  # Nobody is listening any more, and the work may still have to be saved.
            silence(stream)

    def _columns(self) -> int:
        try:
            return os.get_terminal_size(self._stream.fileno()).columns or 80
        except OSError:  # The terminal has been closed.
            return 80

    def _is_new_stage(self, progress: Progress) -> bool:
        """A stage that counts nothing reports only once, and may be long."""
        return progress.stage != self._stage and (self._drawn > 0 or progress.total is None)

    def _describe(self, progress: Progress) -> str:
        share = f"{progress.done / progress.total:.0%}" if progress.total else ""
        if progress.unit != "bytes":
            return f"{progress.stage}: {share}" if share else f"{progress.stage}..."
        figures = self._transfer.figures(progress)
        return f"{progress.stage}: {share} · {figures}" if share else f"{progress.stage}: {figures}"
