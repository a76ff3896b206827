"""Setting up a connection to the store's file, and reading SQLite's errors."""

import errno
import os
import shutil
import sqlite3
from contextlib import suppress
from pathlib import Path

import msgspec

from chatui.app.store import schema

_NEARLY_FULL_BYTES = 100_000


def create_private(path: Path) -> None:
    # SQLite gives its journal files the mode of the main one. Closing a file that exists would drop SQLite's locks.
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))


def inode_of(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None


def error_code(error: BaseException) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def is_damage(error: Exception) -> bool:
    """SQLite does not notice a bad page at the end of a long text. That shows as bad JSON or bad UTF-8."""
    if isinstance(error, msgspec.DecodeError | UnicodeDecodeError):
        return True
    return error_code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def is_disk_full(error: Exception, path: Path) -> bool:
    """Where SQLite cannot make its journal for lack of space, it reports only an I/O error."""
    if error_code(error) == sqlite3.SQLITE_FULL or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        return True
    if error_code(error) not in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN):
        return False
    with suppress(OSError):
        return shutil.disk_usage(path.parent).free < _NEARLY_FULL_BYTES
    return False


def version_of(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def choose_journal(connection: sqlite3.Connection, networked: bool) -> None:
    # A change of mode fails at once while another chatui has the file open; the mode in force then stays.
    with suppress(sqlite3.OperationalError):
        connection.execute(f"PRAGMA journal_mode = {'DELETE' if networked else 'WAL'}")
    if connection.execute("PRAGMA journal_mode").fetchone() == ("wal",):
        connection.execute("PRAGMA synchronous = NORMAL")  # A commit outlives the process without waiting for the disk.


def prepare(connection: sqlite3.Connection) -> None:
    connection.text_factory = bytes.decode  # The default hides its UnicodeDecodeError in a general one.
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute("PRAGMA secure_delete = ON")
    if version_of(connection) < schema.VERSION:
        with connection:  # One transaction, so that a kill leaves the old version or the new.
            connection.execute("BEGIN IMMEDIATE")
            for statement in schema.UPGRADES.get(version_of(connection), ()):
                connection.execute(statement)
