"""Small things that are remembered between launches: the last model, settings, drafts and presets."""

from typing import TypeVar

import msgspec

from chatui.app.store.database import Database, StoreError
from chatui.app.store.records import Value

T = TypeVar("T")
_RECENT_MODELS = 10


class Memory:
    """A value that the store refuses is kept for this launch: none of them is worth an error of its own."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._unsaved: dict[str, str | None] = {}

    def get(self, key: str, kind: type[T], default: T) -> T:
        try:
            text = self._unsaved[key] if key in self._unsaved else self._read(key)
            return default if text is None else msgspec.json.decode(text, type=kind)
        except (StoreError, msgspec.DecodeError):
            return default

    def _read(self, key: str) -> str | None:
        with self._database.reading() as connection:
            row = connection.execute("SELECT value FROM memory WHERE key = ?", (key,)).fetchone()
        return str(row[0]) if row else None

    def put(self, key: str, value: object) -> None:
        """An empty value is forgotten."""
        text = msgspec.json.encode(value).decode() if value else None
        try:
            with self._database.writing() as connection:
                if text is None:
                    connection.execute("DELETE FROM memory WHERE key = ?", (key,))
                else:
                    connection.execute("INSERT OR REPLACE INTO memory VALUES (?, ?)", (key, text))
            self._unsaved.pop(key, None)
        except StoreError:
            self._unsaved[key] = text

    @property
    def last_model(self) -> str | None:
        return next(iter(self.recent_models()), None)

    @last_model.setter
    def last_model(self, name: str) -> None:
        self.put("recent_models", list(dict.fromkeys([name, *self.recent_models()]))[:_RECENT_MODELS])

    def recent_models(self) -> list[str]:
        return self.get("recent_models", list[str], [])

    def settings(self, model: str) -> dict[str, Value]:
        return self.get(f"settings:{model}", dict[str, Value], {})

    def save_settings(self, model: str, values: dict[str, Value]) -> None:
        self.put(f"settings:{model}", values)

    def draft(self, chat_id: str | None) -> str:
        """The draft of a saved chat, or with `None` that of a new one."""
        return self.get(f"draft:{chat_id or ''}", str, "")

    def save_draft(self, chat_id: str | None, text: str) -> None:
        self.put(f"draft:{chat_id or ''}", text)

    def presets(self) -> dict[str, dict[str, Value]]:
        return self.get("presets", dict[str, dict[str, Value]], {})

    def save_preset(self, name: str, values: dict[str, Value] | None) -> None:
        """`None` deletes the preset."""
        presets = self.presets() | {name: values}
        self.put("presets", {key: kept for key, kept in presets.items() if kept is not None})
