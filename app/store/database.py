"""The SQLite file: opening it safely, and turning its faults into messages."""

import os
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from chatui.app.store import schema
from chatui.app.store.filesystem import is_networked
from chatui.engines.errors import ChatuiError

LOCK_WAIT_S = 5.0
_COMPANIONS = ("-wal", "-shm", "-journal")


class StoreError(ChatuiError):
    """The store could not be read or written. What was saved before is still there."""


class _Damaged(Exception):
    pass


class Database:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.notices: list[str] = []
        self.unwritable = ""
        """Why the file cannot be written, if this is only a copy in memory."""
        self._damage_flag = path.with_name(path.name + ".check")
        try:
            self.connection = self._open()
        except (OSError, sqlite3.Error, _Damaged) as error:
            self.connection = self._open_unwritable(error)

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        try:
            yield self.connection
        except (sqlite3.Error, msgspec.DecodeError) as error:
            raise StoreError(self._explain(error)) from error

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """One transaction. It takes the lock at its start, so that it waits for another chatui instead of failing."""
        with self.reading() as connection, connection:
            connection.execute("BEGIN IMMEDIATE")
            yield connection

    def _explain(self, error: Exception) -> str:
        code = _code(error)
        if code == sqlite3.SQLITE_FULL:
            return f"The disk that holds {self.path} is full. Free some space, or export the chat to another disk."
        if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
            return f"Another program keeps {self.path} locked. Close it, or try again in a moment."
        if _is_damage(error):
            with suppress(OSError):
                self._damage_flag.touch()
            return f"{self.path} is damaged. Restart chatui to set it aside and recover the chats that can be read."
        if isinstance(error, msgspec.DecodeError):
            return f"This chat is damaged in {self.path} ({error}). It was left as it is; other chats still open."
        return f"Cannot use {self.path}: {error}. Check the folder's permissions and free space."

    def _open(self) -> sqlite3.Connection:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            return self._connect()
        except _Damaged:
            return self._replace_damaged()

    def _connect(self) -> sqlite3.Connection:
        # SQLite gives its journal files the mode of the main one. Closing a file that exists would drop SQLite's locks.
        with suppress(FileExistsError):
            os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
        connection = sqlite3.connect(self.path, timeout=LOCK_WAIT_S, isolation_level=None)
        try:
            self._refuse_newer(connection)
            if self._damage_flag.exists():
                if connection.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                    raise _Damaged
                self._damage_flag.unlink(missing_ok=True)
            _choose_journal(connection, is_networked(self.path.parent))
            _prepare(connection)
        except BaseException as error:
            connection.close()
            if _is_damage(error):
                raise _Damaged from error
            raise
        return connection

    def _refuse_newer(self, connection: sqlite3.Connection) -> None:
        if (version := _version(connection)) > schema.VERSION:
            raise ChatuiError(
                f"{self.path} was written by a newer chatui (format {version}; this one reads {schema.VERSION}) "
                "and was left untouched. Upgrade chatui, or set CHATUI_HOME to another folder."
            )

    def _replace_damaged(self) -> sqlite3.Connection:
        from filelock import FileLock

        with FileLock(f"{self.path}.lock", timeout=60, mode=0o600):
            with suppress(_Damaged):  # Another chatui may have replaced it while this one waited.
                return self._connect()
            aside = self.path.with_name(f"{self.path.name}.damaged-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
            while aside.exists():
                aside = aside.with_name(aside.name + "+")
            for suffix in (*_COMPANIONS, ""):
                with suppress(FileNotFoundError):
                    shutil.move(f"{self.path}{suffix}", f"{aside}{suffix}")
            connection = self._connect()
            recovered = _recover(aside, connection)
        self.notices.append(
            f"The saved chats were damaged. The file is kept as {aside}; {recovered} chats were recovered from it."
        )
        return connection

    def _open_unwritable(self, cause: Exception) -> sqlite3.Connection:
        """A copy in memory of whatever can be read, so that the app still works."""
        connection = sqlite3.connect(":memory:", isolation_level=None)
        _prepare(connection)
        _recover(self.path, connection)
        self.unwritable = f"Chats cannot be saved in {self.path} ({cause})."
        self.notices.append(f"{self.unwritable} They last until chatui closes: export what you need.")
        return connection


def _code(error: BaseException) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def _is_damage(error: BaseException) -> bool:
    return _code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def _version(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def _choose_journal(connection: sqlite3.Connection, networked: bool) -> None:
    # A change of mode fails at once while another chatui has the file open; the mode in force then stays.
    with suppress(sqlite3.OperationalError):
        connection.execute(f"PRAGMA journal_mode = {'DELETE' if networked else 'WAL'}")
    if connection.execute("PRAGMA journal_mode").fetchone() == ("wal",):
        connection.execute("PRAGMA synchronous = NORMAL")  # A commit outlives the process without waiting for the disk.


def _prepare(connection: sqlite3.Connection) -> None:
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute("PRAGMA secure_delete = ON")
    if _version(connection) == 0:
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            if _version(connection) == 0:
                for statement in schema.STATEMENTS:
                    connection.execute(statement)


def _recover(path: Path, target: sqlite3.Connection) -> int:
    """Copy each chat that can be read whole from `path`, which is only read, and count them."""
    recovered = 0
    for mode in ("mode=ro", "immutable=1"):  # Only the first sees the log; only the second needs no writable folder.
        with suppress(sqlite3.Error):
            source = sqlite3.connect(f"{path.absolute().as_uri()}?{mode}", uri=True, timeout=0)
            try:
                for chat in source.execute("SELECT * FROM chats"):
                    with suppress(sqlite3.Error):
                        _copy_chat(chat, source, target)
                        recovered += 1
                target.executemany("INSERT OR IGNORE INTO memory VALUES (?, ?)", source.execute("SELECT * FROM memory"))
                break
            finally:
                source.close()
    return recovered


def _copy_chat(chat: tuple[object, ...], source: sqlite3.Connection, target: sqlite3.Connection) -> None:
    messages = source.execute("SELECT number, chat, id, record FROM messages WHERE chat = ?", chat[:1]).fetchall()
    with target:
        target.execute("BEGIN IMMEDIATE")
        target.execute("INSERT INTO chats VALUES (?, ?, ?, ?, ?, ?)", chat)
        target.executemany("INSERT INTO messages VALUES (?, ?, ?, 0, ?)", messages)
        for message in messages:
            with suppress(sqlite3.Error):  # A reply is worth keeping without its tokens.
                batches = source.execute("SELECT * FROM tokens WHERE message = ?", message[:1]).fetchall()
                target.executemany("INSERT INTO tokens VALUES (?, ?, ?)", batches)
