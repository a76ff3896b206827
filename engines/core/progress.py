"""How a download or a load reports to its caller, and learns that it should stop."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from chatui.engines.core.errors import Cancelled


@dataclass(frozen=True)
class Progress:
    stage: str
    done: int = 0
    total: int | None = None
    unit: Literal["bytes", "steps", "tokens"] = "steps"


@dataclass(frozen=True)
class Notice:
    """Something the user should know, such as a fallback that was taken."""

    text: str


class Monitor:
    """Passes progress and notices to `listener`. `cancel` may be called from any thread."""

    def __init__(self, listener: Callable[[Progress | Notice], None] | None = None) -> None:
        self.may_download = True
        self._listener = listener
        self._cancelled = threading.Event()

    def cancel(self) -> None:
        self._cancelled.set()

    def check(self) -> None:
        if self._cancelled.is_set():
            raise Cancelled

    def report(self, progress: Progress) -> None:
        """Every report is also a point at which the work can be cancelled."""
        self.check()
        if self._listener:
            self._listener(progress)

    def notice(self, text: str) -> None:
        if self._listener:
            self._listener(Notice(text))
