"""The one thread that loads, runs and closes the model. It never waits for its client."""

import gc
import logging
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from queue import SimpleQueue
from typing import NamedTuple

from chatui.engines.core.errors import Cancelled, ChatuiError
from chatui.engines.core.events import Event, Reply, Token
from chatui.engines.core.messages import GUEST, ONE_OFF, Control, Request, Submission
from chatui.engines.core.model import Model
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor

Loader = Callable[[str, LoadOptions, Monitor], Model]


@dataclass(frozen=True)
class Loaded:
    model: Model


@dataclass(frozen=True)
class Failed:
    """The job raised `error`. Its client decides what to show and what to log."""

    error: Exception


class Job:
    """Each job has its own events, so none from an abandoned job can reach a later one."""

    def __init__(self, listener: Callable[[Event | Failed], None] | None = None) -> None:
        """A `listener` gets a reply's events on the worker's thread, in place of `events`."""
        self.events: deque[Event | Loaded | Failed] = deque()
        self.emit, self.has_listener = listener or self.events.append, listener is not None
        self.monitor = Monitor(self.events.append)
        self.first_token_at = self.last_token_at = 0.0
        self.is_waiting = False
        """The model runs as many replies as it can, and this one is not among them yet."""

    def drain(self) -> Iterator[Event | Loaded | Failed]:
        for _ in range(len(self.events)):
            yield self.events.popleft()


def load_model(name: str, options: LoadOptions, monitor: Monitor) -> Model:
    from chatui.engines.loader import load

    model: Model = load(name, options, monitor)
    return model


class _Task(NamedTuple):
    job: Job
    work: Callable[[Job], None]
    ends_replies: bool


class Worker:
    """Replies run together. Other jobs run in their order, between two events of the replies."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._model: Model | None = None
        self._tasks: SimpleQueue[_Task | None] = SimpleQueue()
        self._replies: dict[Submission, Job] = {}  # Every reply that has not ended. The client adds to it.
        self._deleted_chats: set[str] = set()  # The client writes it, so that it holds from that moment.
        self._waiting: deque[Submission] = deque()
        self._running: set[Submission] = set()
        self._unsaved_chats: set[str] = set()
        self._chats_to_save: set[str] = set()  # Each is saved once its replies have ended.
        self._thread = threading.Thread(target=self._run, name="chatui-worker", daemon=True)
        self._thread.start()

    def load(self, name: str, options: LoadOptions, *, may_download: bool = True) -> Job:
        def work(job: Job) -> None:
            job.monitor.may_download = may_download
            self._unload()
            try:
                job.monitor.check()
                self._model = self._loader(name, options, job.monitor)
                job.monitor.check()
                job.events.append(Loaded(self._model))
            except Cancelled:
                self._unload()

        return self._submit(work, ends_replies=True)

    def generate(self, chat_id: str, request: Request, control: Control) -> Job:
        """A reply that is cancelled before its turn gets no event."""
        submission, job, model = Submission(request, control, chat_id), Job(), self._model
        ahead = sum(not other.control.cancelled for other in self._replies.copy())
        job.is_waiting = model is not None and ahead >= model.info.parallel
        self._replies[submission] = job
        self._deleted_chats.discard(chat_id)  # An import can bring a deleted chat's id back.
        self._submit(lambda _: self._waiting.append(submission))
        return job

    def serve(
        self, model: Model, request: Request, control: Control, listener: Callable[[Event | Failed], None]
    ) -> Job:
        """A reply for a client of the server. If `model` is unloaded before its turn, it fails with `Cancelled`."""
        submission, job = Submission(request, control, GUEST), Job(listener)

        def work(_: Job) -> None:
            control.cancelled |= self._model is not model
            self._waiting.append(submission)
            self._drop_cancelled()

        self._replies[submission] = job
        self._submit(work)
        return job

    def keep_state(self, chat_id: str) -> None:
        """Save the chat's KV cache on disk once its replies have ended, so that it resumes at once."""

        def work(_: Job) -> None:
            self._chats_to_save.add(chat_id)
            self._save_if_ended(chat_id)

        self._submit(work)

    def erase_states(self, chat_id: str, cache_dir: str | None) -> None:
        """A saved state holds its chat's text, as token ids."""
        from chatui.engines.generation.saved_states import erase_states, states_folder

        folder = states_folder(cache_dir)
        self._deleted_chats.add(chat_id)
        self._submit(lambda _: erase_states(folder, chat_id))  # After a save that may be under way.
        try:
            erase_states(folder, chat_id)
        except OSError as error:
            raise ChatuiError(
                f"The chat is deleted, but not its KV cache: {error.strerror}. Delete {error.filename} yourself."
            ) from error

    def recall_state(self, request: Request) -> None:
        self._submit(lambda _: self._model.recall_state(request) if self._model else None)

    def unload(self) -> None:
        self._submit(lambda _: self._unload(), ends_replies=True)

    def close(self, wait_s: float) -> bool:
        """Returns whether the thread has ended. It cannot be stopped inside an import or a library's own loading."""
        self.unload()
        self._tasks.put(None)
        self._thread.join(wait_s)
        return not self._thread.is_alive()

    def _submit(self, work: Callable[[Job], None], *, ends_replies: bool = False) -> Job:
        if ends_replies:
            for submission in self._replies.copy():
                submission.control.cancelled = True
        job = Job()
        self._tasks.put(_Task(job, work, ends_replies))
        return job

    def _run(self) -> None:
        task = self._tasks.get()
        while task:
            _perform(task)
            task = None  # It may hold the model.
            while self._waiting:
                task = self._run_replies(task)
            task = task or self._tasks.get()

    def _run_replies(self, held: _Task | None) -> _Task | None:
        """Returns the task, if one came, that has to wait until the replies have ended."""
        try:
            if not self._model:
                raise ChatuiError("No model is loaded. Choose one, and try again.")
            held = held or self._run_side_tasks()
            for submission, event in self._model.generate_from(self._take):
                self._deliver(submission, event)
                held = held or self._run_side_tasks()
        except Exception as error:
            self._running.update(self._waiting)
            self._waiting.clear()
            for submission in self._running.copy():
                self._deliver(submission, error)
        return held

    def _run_side_tasks(self) -> _Task | None:
        while not self._tasks.empty():
            task = self._tasks.get()
            if task is None or task.ends_replies:  # The final `None` always follows an unload.
                return task
            _perform(task)
        return None

    def _take(self) -> Submission | None:
        """The user's own chats go before the server's clients."""
        self._drop_cancelled()
        if submission := min(self._waiting, key=lambda waiting: waiting.owner == GUEST, default=None):
            self._waiting.remove(submission)
            self._replies[submission].is_waiting = False
            self._running.add(submission)
            if submission.owner not in (GUEST, ONE_OFF):
                self._unsaved_chats.add(submission.owner)
        return submission

    def _drop_cancelled(self) -> None:
        for submission in [waiting for waiting in self._waiting if waiting.control.cancelled]:
            self._waiting.remove(submission)
            job = self._replies.pop(submission)
            if job.has_listener:
                job.emit(Failed(Cancelled()))

    def _deliver(self, submission: Submission, event: Event | Exception) -> None:
        job, is_last = self._replies[submission], isinstance(event, Reply | Exception)
        if is_last:  # Before the client hears of it, and sends the next.
            del self._replies[submission]
            self._running.remove(submission)
        if type(event) is Token:
            job.last_token_at = time.perf_counter()
            job.first_token_at = job.first_token_at or job.last_token_at
        job.emit(_failure(event) if isinstance(event, Exception) else event)
        if is_last and submission.owner in self._chats_to_save:
            self._save_if_ended(submission.owner)

    def _save_if_ended(self, chat_id: str) -> None:
        if all(submission.owner != chat_id for submission in self._running):
            self._chats_to_save.discard(chat_id)
            self._save_state(chat_id)

    def _save_state(self, chat_id: str) -> None:
        """A failure only costs a prefill, so it must not end the replies of other chats."""
        is_unsaved = chat_id in self._unsaved_chats
        self._unsaved_chats.discard(chat_id)
        if self._model and is_unsaved and chat_id not in self._deleted_chats:
            try:
                self._model.save_state(chat_id)
            except Exception:
                logging.getLogger(__name__).exception("Could not save the KV cache")

    def _unload(self) -> None:
        for chat_id in self._unsaved_chats.copy():
            self._save_state(chat_id)
        model, self._model = self._model, None
        if model:
            model.close()
            del model
            gc.collect()


def _perform(task: _Task) -> None:
    try:
        task.work(task.job)
    except Exception as error:
        task.job.events.append(_failure(error))


def _failure(error: Exception) -> Failed:
    _clear_locals(error)
    return Failed(error)


def _clear_locals(error: BaseException) -> None:
    """The frames of a failed load hold its weights, which must be freed before the next load starts."""
    pending, seen = [error], set()
    while pending:
        if id(link := pending.pop()) not in seen:
            seen.add(id(link))
            traceback.clear_frames(link.__traceback__)
            pending.extend(earlier for earlier in (link.__cause__, link.__context__) if earlier is not None)
