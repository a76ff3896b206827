"""Running a model's replies one at a time, such that any thread can end the running one."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.events import Event
from chatui.engines.core.messages import Control, Request
from chatui.engines.core.options import Sampling
from chatui.engines.core.progress import Notice
from chatui.engines.core.validation import expect

IsCancelled = Callable[[], bool]
EventSource = Callable[[Request, Control, IsCancelled], Generator[Event]]


class ReplyRunner:
    """The part of a `Model` that is the same for all. Whoever holds `lock` has the engine to itself."""

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self.lock = threading.RLock()
        self.is_closed = False
        self._running: _ReplyIterator | None = None
        self._notices_sent: set[str] = set()

    def start(self, source: EventSource, request: Request, control: Control) -> Iterator[Event]:
        """End the running reply, and stream the one that `source` generates."""
        expect("request", request, Request, "a Request")
        expect("control", control, Control, "a Control")
        expect("control.sampling", control.sampling, Sampling, "a Sampling")
        with self.idle():
            self._running = _ReplyIterator(partial(self._events, source, request, control), control, self.lock)
            return self._running.events()

    @contextmanager
    def idle(self) -> Iterator[None]:
        """End the running reply, on whichever thread, and keep another from starting meanwhile."""
        if running := self._running:
            running.is_ended = True  # Its thread then releases the lock soon.
        with self.lock:
            if self._running:
                self._running.end()
                self._running = None
            yield

    def notice_once(self, text: str) -> Iterator[Notice]:
        """The notice, unless an earlier reply of this model gave it."""
        if text not in self._notices_sent:
            self._notices_sent.add(text)
            yield Notice(text)

    def _events(
        self, source: EventSource, request: Request, control: Control, is_cancelled: IsCancelled
    ) -> Generator[Event]:
        if self.is_closed:
            raise ChatuiError(f"{self._model_name} is closed. Load it again.")
        yield from source(request, control, is_cancelled)


class _ReplyIterator:
    """A reply's events. `lock` is held while each is computed."""

    def __init__(
        self, start: Callable[[IsCancelled], Generator[Event]], control: Control, lock: AbstractContextManager[object]
    ) -> None:
        self.is_ended = False
        self._source = start(lambda: self.is_ended or control.cancelled)
        self._lock = lock
        self._remaining: deque[Event | Exception] = deque()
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
                self._remaining.extend(self._source)
            except Exception as error:
                self._remaining.append(error)

    def _next(self) -> Event | None:
        with self._lock:
            if not self._remaining:
                self._is_stepping, self._reader = True, threading.current_thread()
                try:
                    return next(self._source, None)
                finally:
                    self._is_stepping = False
            if isinstance(event := self._remaining.popleft(), Exception):
                raise event
            return event
