"""The retry queue for writes that must not be lost."""

import sqlite3
from collections.abc import Callable, Hashable
from typing import NamedTuple

from chatui.app.store.database import Database, Locked, StoreError


class Write(NamedTuple):
    subject: str
    """What the user would lose, such as "the draft"; empty for what is not worth a warning."""
    change: Callable[[sqlite3.Connection], object]
    on_saved: Callable[[], None] = lambda: None


class Backlog:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting: dict[Hashable, Write] = {}
        self.fault = ""
        """Why the writes that are waiting failed."""

    def __bool__(self) -> bool:
        return bool(self._waiting)

    @property
    def subjects(self) -> list[str]:
        return list(dict.fromkeys(write.subject for write in self._waiting.values() if write.subject))

    def submit(self, key: Hashable, write: Write) -> None:
        """The write replaces a waiting one with the same key."""
        self._waiting[key] = write
        self.flush()

    def drop(self, key: Hashable) -> None:
        self._waiting.pop(key, None)

    def flush(self) -> None:
        for key, write in list(self._waiting.items()):
            try:
                self._database.write(write.change)
            except StoreError as error:
                self.fault = str(error)
                if isinstance(error, Locked):
                    return
            else:
                del self._waiting[key]
                write.on_saved()
