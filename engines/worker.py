"""The one thread that loads, runs and closes the model. It never waits for its client."""

import gc
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from queue import SimpleQueue

from chatui.engines.core.errors import Cancelled, ChatuiError
from chatui.engines.core.events import Event, Started, Token
from chatui.engines.core.messages import Control, Request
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

    def __init__(self) -> None:
        self.events: deque[Event | Loaded | Failed] = deque()
        self.monitor = Monitor(self.events.append)
        self.first_token_at = self.last_token_at = 0.0

    def drain(self) -> Iterator[Event | Loaded | Failed]:
        for _ in range(len(self.events)):
            yield self.events.popleft()


def load_model(name: str, options: LoadOptions, monitor: Monitor) -> Model:
    from chatui.engines.loader import load

    model: Model = load(name, options, monitor)
    return model


class Worker:
    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._model: Model | None = None
        self._unsaved_chat: str | None = None  # The chat whose KV cache is not saved yet.
        self._jobs: SimpleQueue[tuple[Job, Callable[[Job], None]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="chatui-worker", daemon=True)
        self._thread.start()

    def load(self, name: str, options: LoadOptions) -> Job:
        def work(job: Job) -> None:
            self._unload()
            job.monitor.check()
            self._model = self._loader(name, options, job.monitor)
            job.monitor.check()
            job.events.append(Loaded(self._model))

        return self._submit(work)

    def generate(self, chat_id: str, request: Request, control: Control) -> Job:
        def work(job: Job) -> None:
            assert self._model
            for event in self._model.generate(request, control):
                if type(event) is Started:
                    self._unsaved_chat = chat_id
                elif type(event) is Token:
                    job.last_token_at = time.perf_counter()
                    job.first_token_at = job.first_token_at or job.last_token_at
                job.events.append(event)

        return self._submit(work)

    def keep_state(self) -> None:
        """Save the KV cache on disk, so that the chat resumes at once."""
        self._submit(lambda _: self._save_state(self._model) if self._model else None)

    def erase_states(self, chat_id: str, cache_dir: str | None) -> None:
        """A saved state holds its chat's text, as token ids."""
        from chatui.engines.generation.saved_states import erase_states, states_folder

        folder = states_folder(cache_dir)
        self._submit(lambda _: erase_states(folder, chat_id))  # After a save that may be waiting.
        try:
            erase_states(folder, chat_id)
        except OSError as error:
            raise ChatuiError(
                f"The chat is deleted, but not its KV cache: {error.strerror}. Delete {error.filename} yourself."
            ) from error

    def recall_state(self, request: Request) -> None:
        self._submit(lambda _: self._model.recall_state(request) if self._model else None)

    def unload(self) -> None:
        self._submit(lambda _: self._unload())

    def close(self, wait_s: float) -> bool:
        """Returns whether the thread has ended. It cannot be stopped inside an import or a library's own loading."""
        self.unload()
        self._jobs.put(None)
        self._thread.join(wait_s)
        return not self._thread.is_alive()

    def _submit(self, work: Callable[[Job], None]) -> Job:
        job = Job()
        self._jobs.put((job, work))
        return job

    def _run(self) -> None:
        for job, work in iter(self._jobs.get, None):
            try:
                work(job)
            except Cancelled:
                self._unload()
            except Exception as error:
                _clear_locals(error)
                job.events.append(Failed(error))
            del job, work  # They may hold the model.

    def _save_state(self, model: Model) -> None:
        chat_id, self._unsaved_chat = self._unsaved_chat, None
        if chat_id:
            model.save_state(chat_id)

    def _unload(self) -> None:
        model, self._model = self._model, None
        if model:
            with model:
                self._save_state(model)
            del model
            gc.collect()


def _clear_locals(error: BaseException) -> None:
    """The frames of a failed load hold its weights, which must be freed before the next load starts."""
    pending, seen = [error], set()
    while pending:
        if id(link := pending.pop()) not in seen:
            seen.add(id(link))
            traceback.clear_frames(link.__traceback__)
            pending.extend(earlier for earlier in (link.__cause__, link.__context__) if earlier is not None)
