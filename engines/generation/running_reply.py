"""A reply under way, which any thread can end."""

import threading
from collections import deque
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager

from chatui.engines.core.conversation import Control, Event
from chatui.engines.core.errors import ChatuiError

IsCancelled = Callable[[], bool]


class RunningReply:
    """`lock` is held for each step, so whoever holds it has the engine to itself."""

    def __init__(
        self, start: Callable[[IsCancelled], Generator[Event]], control: Control, lock: AbstractContextManager[object]
    ) -> None:
        self.is_ended = False
        self._source = start(lambda: self.is_ended or control.cancelled)
        self._lock = lock
        self._rest: deque[Event | Exception] = deque()
        self._is_stepping = False
        self._reader = threading.current_thread()

    def events(self) -> Generator[Event]:
        try:
            while (event := self._next()) is not None:
                yield event
        finally:
            with self._lock:
                self._source.close()

    def end(self) -> None:
        """A reader on another thread still gets the last events, with a `Reply` that counts as cancelled."""
        self.is_ended = True
        with self._lock:
            if self._is_stepping:
                raise ChatuiError("A signal handler cannot end a reply this way. Set control.cancelled there.")
            if self._reader is threading.current_thread():
                self._source.close()
            try:
                self._rest.extend(self._source)
            except Exception as error:
                self._rest.append(error)

    def _next(self) -> Event | None:
        with self._lock:
            if not self._rest:
                self._is_stepping, self._reader = True, threading.current_thread()
                try:
                    return next(self._source, None)
                finally:
                    self._is_stepping = False
            if isinstance(event := self._rest.popleft(), Exception):
                raise event
            return event
