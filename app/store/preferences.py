"""What is remembered between launches: the last model, the theme, settings, presets and pinned chats."""

import sqlite3
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec

from chatui.app.store.backlog import Backlog, Write
from chatui.app.store.database import Database, StoreError
from chatui.app.store.records import Value

T = TypeVar("T")
_RECENT_MODELS = 10


def read_value(connection: sqlite3.Connection, key: str, kind: type[T]) -> T:
    """A value that is absent, or of another type, reads as empty."""
    row = connection.execute("SELECT value FROM memory WHERE key = ?", (key,)).fetchone()
    try:
        return msgspec.json.decode(row[0], type=kind) if row else kind()
    except msgspec.ValidationError:
        return kind()


def write_value(connection: sqlite3.Connection, key: str, value: object) -> None:
    """An empty value deletes the key."""
    if value:
        connection.execute("INSERT OR REPLACE INTO memory VALUES (?, ?)", (key, msgspec.json.encode(value).decode()))
    else:
        connection.execute("DELETE FROM memory WHERE key = ?", (key,))


class Preferences:
    """Each change is a read-modify-write in one transaction, so it never undoes that of another chatui."""

    def __init__(self, database: Database, backlog: Backlog) -> None:
        self._database = database
        self._backlog = backlog
        self._unsaved: defaultdict[str, list[Callable[[Any], Any]]] = defaultdict(list)

    @property
    def last_model(self) -> str | None:
        return next(iter(self.recent_models()), None)

    @last_model.setter
    def last_model(self, name: str) -> None:
        def put_first(names: list[str]) -> list[str]:
            return list(dict.fromkeys([name, *names]))[:_RECENT_MODELS]

        self._change("recent_models", list[str], put_first, "")
        self.last_run_model = name

    @property
    def last_run_model(self) -> str | None:
        """The last that either `chatui run` or the app used. The app itself opens with its own."""
        return self._get("last_run_model", str) or self.last_model

    @last_run_model.setter
    def last_run_model(self, name: str) -> None:
        self._change("last_run_model", str, lambda _: name, "")

    def pinned(self) -> list[str]:
        return self._get("pinned", list[str])

    def toggle_pin(self, chat_id: str) -> None:
        added = [] if chat_id in self.pinned() else [chat_id]
        self._change("pinned", list[str], lambda ids: [one for one in ids if one != chat_id] + added, "the pins")

    def recent_models(self) -> list[str]:
        return self._get("recent_models", list[str])

    @property
    def theme(self) -> str:
        return self._get("theme", str)

    @theme.setter
    def theme(self, name: str) -> None:
        self._change("theme", str, lambda _: name, "the theme")

    def settings(self, model: str) -> dict[str, Value]:
        return self._get(f"settings:{model}", dict[str, Value])

    def save_settings(self, model: str, values: Mapping[str, Value], forget: tuple[str, ...] = ()) -> None:
        """The model's other settings stay."""
        changed = dict(values)

        def merge(stored: dict[str, Value]) -> dict[str, Value]:
            return {key: value for key, value in (stored | changed).items() if key not in forget}

        if changed or forget:
            self._change(f"settings:{model}", dict[str, Value], merge, "the settings")

    def presets(self) -> dict[str, dict[str, Value]]:
        return self._get("presets", dict[str, dict[str, Value]])

    def save_preset(self, name: str, values: dict[str, Value] | None) -> None:
        """`None` deletes the preset."""

        def merge(stored: dict[str, dict[str, Value]]) -> dict[str, dict[str, Value]]:
            return {key: kept for key, kept in (stored | {name: values}).items() if kept is not None}

        self._change("presets", dict[str, dict[str, Value]], merge, "the presets")

    def _get(self, key: str, kind: type[T]) -> T:
        try:
            stored = self._database.read(lambda connection: read_value(connection, key, kind))
        except StoreError:
            stored = kind()
        return self._with_unsaved(key, stored)

    def _with_unsaved(self, key: str, value: T) -> T:
        for change in self._unsaved[key]:
            value = change(value)
        return value

    def _change(self, key: str, kind: type[T], change: Callable[[T], T], subject: str) -> None:
        def write(connection: sqlite3.Connection) -> None:
            write_value(connection, key, self._with_unsaved(key, read_value(connection, key, kind)))

        self._unsaved[key].append(change)
        self._backlog.submit(key, Write(subject, write, self._unsaved[key].clear))
