"""What a command tells the user on stderr while its result goes to stdout."""

import os
import time
from typing import TextIO

from chatui.app.safe_text import one_line, visible
from chatui.app.transfer import Transfer
from chatui.engines.monitor import Notice, Progress

_QUIET_START_S = 0.5
_REDRAW_S = 0.1


class Reporter:
    """Notices always show. Progress shows only on a terminal, as one line that is wiped afterwards."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._is_terminal = stream.isatty()
        self._next_draw = time.monotonic() + _QUIET_START_S
        self._drawn = 0
        self._stage = ""
        self._transfer = Transfer()

    def __call__(self, event: Progress | Notice) -> None:
        if isinstance(event, Notice):
            self.write(f"chatui: {event.text}\n")
        elif self._is_terminal and (time.monotonic() >= self._next_draw or self._is_new_stage(event)):
            columns = os.get_terminal_size(self._stream.fileno()).columns or 80
            line = one_line(self._describe(event), columns - 1)
            self._stream.write(f"\r{line.ljust(self._drawn)}")
            self._stream.flush()
            self._next_draw, self._drawn, self._stage = time.monotonic() + _REDRAW_S, len(line), event.stage

    def write(self, text: str) -> None:
        self.wipe()
        self._stream.write(visible(text))
        self._stream.flush()

    def wipe(self) -> None:
        if self._drawn:
            self._stream.write(f"\r{' ' * self._drawn}\r")
            self._stream.flush()
            self._drawn = 0

    def _is_new_stage(self, progress: Progress) -> bool:
        """A stage that counts nothing reports only once, and may be long."""
        return progress.stage != self._stage and (self._drawn > 0 or progress.total is None)

    def _describe(self, progress: Progress) -> str:
        share = f"{progress.done / progress.total:.0%}" if progress.total else ""
        if progress.unit != "bytes":
            return f"{progress.stage}: {share}" if share else f"{progress.stage}..."
        return f"{progress.stage}: {share}{' · ' * bool(share)}{self._transfer.figures(progress)}"
