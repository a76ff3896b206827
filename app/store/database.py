"""The SQLite file: opening it safely, replacing it when it is damaged, and turning its errors into messages."""

import sqlite3
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from chatui.app.store import schema
from chatui.app.store.filesystem import is_networked
from chatui.app.store.sqlite_file import (
    choose_journal,
    create_private,
    error_code,
    inode_of,
    is_damage,
    is_disk_full,
    prepare,
    version_of,
)
from chatui.engines.core.errors import ChatuiError

T = TypeVar("T")
LOCK_WAIT_S = 5.0
_SHORT_LOCK_WAIT_S = 0.05
_ERRORS = (OSError, sqlite3.Error, msgspec.DecodeError, UnicodeError)


class StoreError(ChatuiError):
    """The store could not be read or written. What was saved before is still there."""


class Locked(StoreError):
    pass


class Database:
    """Where the file cannot be opened for writing, it is only read, and each write tries to open it again."""

    def __init__(self, path: Path, on_notice: Callable[[str], None]) -> None:
        self.path = path
        self._on_notice = on_notice
        self.unwritable = ""
        """Why the file could not be opened for writing."""
        self._inode: int | None = None
        self._lock_timed_out = False
        try:
            self.connection = self._open()
        except _ERRORS as error:
            from chatui.app.store.repair import open_read_only

            self.unwritable = str(self._as_store_error(error))
            self.connection = open_read_only(path)

    def read(self, query: Callable[[sqlite3.Connection], T]) -> T:
        if self._was_replaced():
            with suppress(*_ERRORS):
                self._reopen()
        return self._with_repair(lambda: query(self.connection))

    def write(self, change: Callable[[sqlite3.Connection], T]) -> T:
        """One transaction. It takes the lock at its start, so that it waits for another chatui instead of failing."""

        def transaction() -> T:
            while True:
                if self.unwritable or self._was_replaced():
                    self._reopen()
                self.connection.execute(f"PRAGMA busy_timeout = {round(1000 * self._lock_wait_s)}")
                with self.connection:
                    self.connection.execute("BEGIN IMMEDIATE")
                    result = change(self.connection)
                if not self._was_replaced():  # Otherwise it went into the file that was set aside.
                    self._lock_timed_out = False
                    return result

        return self._with_repair(transaction)

    @property
    def _lock_wait_s(self) -> float:
        """After one timeout, the retries must not freeze the screen again."""
        return _SHORT_LOCK_WAIT_S if self._lock_timed_out else LOCK_WAIT_S

    def _with_repair(self, work: Callable[[], T]) -> T:
        try:
            try:
                return work()
            except _ERRORS as error:
                if not is_damage(error):
                    raise
            self._reopen(is_damaged=True)
            return work()
        except _ERRORS as error:
            raise self._as_store_error(error) from error

    def _as_store_error(self, error: Exception) -> StoreError:
        if error_code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED) or isinstance(error, TimeoutError):
            self._lock_timed_out = True
            return Locked(f"Another program keeps {self.path} locked. Close it, or try again in a moment.")
        if isinstance(error, UnicodeEncodeError):
            return StoreError(f"Cannot keep a name that is not UTF-8 in {self.path}. Rename the file or folder.")
        if is_disk_full(error, self.path):
            return StoreError(f"The disk that holds {self.path} is full. Free some space.")
        cause = getattr(error, "strerror", None) or error
        return StoreError(f"Cannot use {self.path}: {cause}. Check the folder, or set CHATUI_HOME to another.")

    def _was_replaced(self) -> bool:
        """Whether the file was replaced, by the user or by another chatui that repaired it."""
        return not self.unwritable and inode_of(self.path) != self._inode

    def _reopen(self, *, is_damaged: bool = False) -> None:
        can_repair = is_damaged and not self.unwritable
        connection = self._replace_damaged(self._inode) if can_repair else self._open()
        self.connection.close()
        self.connection, self.unwritable = connection, ""

    def _open(self) -> sqlite3.Connection:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        inode = inode_of(self.path)
        try:
            return self._connect()
        except _ERRORS as error:
            if not is_damage(error):
                raise
        return self._replace_damaged(inode)

    def _connect(self) -> sqlite3.Connection:
        create_private(self.path)
        inode = inode_of(self.path)
        connection = sqlite3.connect(self.path, timeout=self._lock_wait_s, isolation_level=None)
        try:
            self._refuse_newer(connection)
            choose_journal(connection, is_networked(self.path.parent))
            prepare(connection)
        except BaseException:
            connection.close()
            raise
        self._inode = inode
        return connection

    def _refuse_newer(self, connection: sqlite3.Connection) -> None:
        if (version := version_of(connection)) > schema.VERSION:
            raise ChatuiError(
                f"{self.path} was written by a newer chatui (format {version}; this one reads {schema.VERSION}) "
                "and was left untouched. Upgrade chatui, or set CHATUI_HOME to another folder."
            )

    def _replace_damaged(self, inode: int | None) -> sqlite3.Connection:
        from filelock import FileLock

        from chatui.app.store.repair import repair

        with FileLock(f"{self.path}.lock", timeout=60, mode=0o600):
            if inode_of(self.path) == inode:  # Otherwise another chatui replaced it while this one waited.
                self._on_notice(repair(self.path, self._lock_wait_s))
            return self._connect()
