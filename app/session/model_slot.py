"""Which model is in use, and the load that is under way."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from chatui.app.logs import explain
from chatui.app.session import thinking
from chatui.app.session.notes import Notes
from chatui.app.session.settings import RELOAD_KEYS, ModelSettings
from chatui.app.store.preferences import Preferences
from chatui.app.store.records import Value
from chatui.app.transfer import Transfer
from chatui.engines.core.model import Model
from chatui.engines.core.paths import user_path
from chatui.engines.core.progress import Notice, Progress
from chatui.engines.worker import Failed, Job, Loaded, Worker


@dataclass(eq=False)
class Load:
    job: Job
    progress: Progress = field(default_factory=lambda: Progress("Loading"))
    transfer: Transfer = field(default_factory=Transfer)


class ModelSlot:
    def __init__(self, worker: Worker, settings: ModelSettings, preferences: Preferences, notes: Notes) -> None:
        self._worker, self._settings, self._preferences, self._notes = worker, settings, preferences, notes
        self.name: str | None = None
        self.model: Model | None = None
        self.load: Load | None = None
        self.awaits_reload = False
        """A loading option has changed. The replies that run may end first, and no other starts."""
        self._thinking: tuple[object, bool | None] = (None, None)
        self._last_working: tuple[str, dict[str, Value]] | None = None

    def open(self, name: str) -> None:
        if self.load:
            self.load.job.monitor.cancel()
        path = user_path(name)
        self.name = str(path.resolve()) if name.strip() and os.path.isdir(path) else name.strip()  # noqa: PTH112
        self._settings.use(self.name)
        self.model, self.awaits_reload, self._thinking = None, False, (None, None)
        self.load = Load(self._worker.load(self.name, self._settings.load_options()))

    def unload(self) -> None:
        """Free the model's memory. It keeps its name, and `wake` loads it again."""
        if self.model:
            self.model, self.awaits_reload = None, False
            self._worker.unload()

    def note_changed_options(self) -> None:
        """One that is changed back needs no reload."""
        loaded_with = self._last_working[1] if self._last_working else {}
        self.awaits_reload = any(self._settings[key] != value for key, value in loaded_with.items())

    def will_think(self, values: Mapping[str, Value]) -> bool | None:
        if not self.model:
            return None
        if (key := [values[name] for name in thinking.KEYS]) != self._thinking[0]:
            self._thinking = key, thinking.will_think(self.model, values)
        return self._thinking[1]

    def wake(self) -> None:
        if self.name and not (self.model or self.load):
            self.open(self.name)

    def give_up(self) -> None:
        """Cancel the load, and go back to the previous model with the settings that it had."""
        if self.load:
            self.load.job.monitor.cancel()
        self.load = self.name = None
        if self._last_working:
            (name, values), self._last_working = self._last_working, None
            self._settings.use(name)
            self._settings.change({key: value for key, value in values.items() if self._settings[key] != value})
            self.open(name)

    def poll(self) -> Literal["loaded", "failed"] | None:
        if not (load := self.load):
            return None
        for event in load.job.drain():
            match event:
                case Progress():
                    if event.stage != load.progress.stage:
                        load.transfer = Transfer()
                    load.progress = event
                case Notice():
                    self._notes.tell(event.text)
                case Failed():
                    self._notes.fail(explain(event.error))
                    self.give_up()
                    return "failed"
                case Loaded(model):
                    self.model, self.name, self.load = model, model.name, None
                    self._settings.use(model.name, model.defaults)
                    self._last_working = model.name, {key: self._settings[key] for key in RELOAD_KEYS}
                    self._preferences.last_model = model.name
                    return "loaded"
        return None
