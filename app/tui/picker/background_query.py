"""Questions to the disk and the network, answered off the screen's thread."""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from chatui.engines.core.errors import Cancelled, ChatuiError
from chatui.engines.core.progress import Monitor
from chatui.engines.worker import explain

T = TypeVar("T")


class Lane:
    """Answers the newest question first, and forgets those beyond `room`.

    With a `pause`, a question waits that long for a newer one, and a newer one cancels it.
    """

    def __init__(self, on_answer: Callable[[], None], *, room: int = 1, pause: float = 0) -> None:
        self._on_answer, self._pause = on_answer, pause
        self._waiting: deque[tuple[Hashable, Callable[[Monitor], Any]]] = deque(maxlen=room)
        self._answers: dict[Hashable, Any] = {}
        self._running: tuple[Hashable, Monitor] | None = None
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def ask(self, key: Hashable, work: Callable[[Monitor], T]) -> T | ChatuiError | None:
        """The answer, its fault, or `None` while there is neither."""
        with self._lock:
            if key in self._answers:
                answer: T | ChatuiError = self._answers[key]
                return answer
            if (self._running and self._running[0] == key) or any(key == other for other, _ in self._waiting):
                return None
            self._waiting.append((key, work))
            if self._pause and self._running:
                self._running[1].cancel()
                self._running = None
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="chatui-picker", daemon=True)
                self._thread.start()
        return None

    def wait(self, seconds: float) -> None:
        if thread := self._thread:
            thread.join(seconds)

    def forget(self, key: Hashable) -> None:
        self._answers.pop(key, None)

    def close(self) -> None:
        with self._lock:
            self._waiting.clear()
            if self._running:
                self._running[1].cancel()

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._thread = self._running = None
                    return
                key, work = self._waiting.pop()
                self._running = key, (monitor := Monitor())
            try:
                time.sleep(self._pause)
                monitor.check()
                self._answers[key] = work(monitor)
            except Cancelled:
                continue
            except ChatuiError as error:
                self._answers[key] = error
            except Exception as error:
                self._answers[key] = ChatuiError(explain(error))
            self._running = None
            self._on_answer()
