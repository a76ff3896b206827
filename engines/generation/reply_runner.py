"""Streaming a model's replies, alone or together, such that any thread can end them."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from typing import Any, Generic, TypeVar

from msgspec import Struct

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.events import Event
from chatui.engines.core.messages import Submission
from chatui.engines.core.progress import Notice

T = TypeVar("T")


class AwaitStep(Struct, frozen=True):
    """In place of an event: the reply cannot go on until the engine has run a step."""

    run: Callable[[], None]


IsCancelled = Callable[[], bool]
Events = Generator[Event | AwaitStep]
EventSource = Callable[[Submission, IsCancelled], Events]
Take = Callable[[], Submission | None]


class ReplyRunner:
    """The part of a `Model` that is the same for all. Whoever holds `lock` has the engine to itself."""

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self.lock = threading.RLock()
        self.is_closed = False
        self._running: _EventIterator[Any] | None = None
        self._notices_sent: set[str] = set()

    def start(self, source: EventSource, submission: Submission) -> Iterator[Event]:
        """End the running replies, and stream the one that `source` generates."""
        submission.check()
        return self._start(partial(self._alone, source, submission))

    def start_many(
        self, source: EventSource, take: Take, parallel: int
    ) -> Iterator[tuple[Submission, Event | Exception]]:
        """End the running replies, and stream up to `parallel` at once."""
        return self._start(partial(self._together, source, take, parallel))

    @contextmanager
    def idle(self) -> Iterator[None]:
        """End the running replies, on whichever thread, and keep others from starting meanwhile."""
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

    def _start(self, generate: Callable[[IsCancelled], Generator[T]]) -> Iterator[T]:
        with self.idle():
            running = self._running = _EventIterator(generate, self.lock)
            return running.events()

    def _alone(self, source: EventSource, submission: Submission, is_ended: IsCancelled) -> Generator[Event]:
        with closing(self._events(source, submission, is_ended)) as events:
            for event in events:
                if isinstance(event, AwaitStep):
                    event.run()
                else:
                    yield event

    def _together(
        self, source: EventSource, take: Take, parallel: int, is_ended: IsCancelled
    ) -> Generator[tuple[Submission, Event | Exception]]:
        """Each reply runs until it awaits a step. One step then serves them all."""
        running: dict[Submission, Events] = {}
        try:
            while True:
                while len(running) < parallel and not is_ended() and (submission := take()):
                    running[submission] = self._events(source, submission, is_ended)
                if not running:
                    return
                step = None
                for submission, events in list(running.items()):
                    if awaited := (yield from _until_step(submission, events)):
                        step = awaited
                    else:
                        del running[submission]
                if step:
                    step.run()
        finally:
            for events in running.values():
                events.close()

    def _events(self, source: EventSource, submission: Submission, is_ended: IsCancelled) -> Events:
        if self.is_closed:
            raise ChatuiError(f"{self._model_name} is closed. Load it again.")
        submission.check()
        yield from source(submission, lambda: is_ended() or submission.control.cancelled)


def _until_step(
    submission: Submission, events: Events
) -> Generator[tuple[Submission, Event | Exception], None, AwaitStep | None]:
    """Returns None if the reply has ended. An error ends only its own reply."""
    try:
        for event in events:
            if isinstance(event, AwaitStep):
                return event
            yield submission, event
    except Exception as error:
        yield submission, error
    return None


class _EventIterator(Generic[T]):
    """`lock` is held while each event is computed."""

    def __init__(self, start: Callable[[IsCancelled], Generator[T]], lock: AbstractContextManager[object]) -> None:
        self.is_ended = False
        self._source = start(lambda: self.is_ended)
        self._lock = lock
        self._remaining: deque[T | Exception] = deque()
        self._is_stepping = False
        self._reader = threading.current_thread()

    def events(self) -> Generator[T]:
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

    def _next(self) -> T | None:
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
