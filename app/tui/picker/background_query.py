"""The picker's queries to the disk and the network, with their answers cached.

They run on `core.background`'s daemon threads. Textual's thread workers use asyncio's executor, which is joined at
exit, so a query stuck on a dead mount or a silent server would keep the app from quitting.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Hashable
from concurrent import futures
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from chatui.app.logs import explain
from chatui.engines.core.background import run_in_background
from chatui.engines.core.errors import Cancelled, ChatuiError
from chatui.engines.core.progress import Monitor

T = TypeVar("T")


class _Running(NamedTuple):
    key: Hashable
    monitor: Monitor
    future: futures.Future[Any]


class QueryQueue:
    """Runs one query at a time, the newest first. Its methods and `on_answer` all run on the event loop.

    At most `max_waiting` queries wait; older ones are dropped. With `debounce_s`, a query starts after that delay,
    and a newer one cancels it.
    """

    def __init__(self, on_answer: Callable[[], None], *, max_waiting: int = 1, debounce_s: float = 0) -> None:
        self._on_answer = on_answer
        self._debounce_s = debounce_s
        self._waiting: deque[tuple[Hashable, Callable[[Monitor], Any]]] = deque(maxlen=max_waiting)
        self._running: _Running | None = None
        self._answers: dict[Hashable, Any] = {}

    def ask(self, key: Hashable, work: Callable[[Monitor], T]) -> T | ChatuiError | None:
        """The cached answer or error. Without one, this queues `work` and returns `None`."""
        if key in self._answers:
            answer: T | ChatuiError = self._answers[key]
            return answer
        is_running = self._running is not None and self._running.key == key
        is_waiting = any(key == other for other, _ in self._waiting)
        if not (is_running or is_waiting):
            self._waiting.append((key, work))
            if self._debounce_s:
                self._cancel_running()
            self._start_next()
        return None

    def wait(self, seconds: float) -> None:
        """Block for a moment, so that a quick answer is in the first frame."""
        deadline = time.monotonic() + seconds
        while self._running and futures.wait([self._running.future], max(deadline - time.monotonic(), 0)).done:
            self._collect(self._running)

    def forget(self, key: Hashable) -> None:
        self._answers.pop(key, None)

    def close(self) -> None:
        self._waiting.clear()
        self._cancel_running()

    def _cancel_running(self) -> None:
        if self._running:
            self._running.monitor.cancel()
            self._running = None

    def _start_next(self) -> None:
        if self._running or not self._waiting:
            return
        key, work = self._waiting.pop()
        loop, monitor = asyncio.get_running_loop(), Monitor()

        def run() -> object:
            time.sleep(self._debounce_s)
            monitor.check()
            return work(monitor)

        def on_done(_: object) -> None:
            with suppress(RuntimeError):  # The app has ended, and its loop is closed.
                loop.call_soon_threadsafe(self._collect, query)

        self._running = query = _Running(key, monitor, run_in_background(run, "chatui-picker"))
        query.future.add_done_callback(on_done)

    def _collect(self, query: _Running) -> None:
        if query is not self._running:  # It was cancelled, or `wait` has collected it.
            return
        self._running = None
        try:
            self._answers[query.key] = query.future.result()
        except Cancelled:
            pass
        except ChatuiError as error:
            self._answers[query.key] = error
        except Exception as error:
            self._answers[query.key] = ChatuiError(explain(error))
        self._start_next()
        self._on_answer()
