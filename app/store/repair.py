"""Replacing a damaged store with a rebuilt one."""

import os
import shutil
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

from chatui.app import formatting
from chatui.app.store.recovery import Recovered, recover
from chatui.app.store.sqlite_file import create_private, prepare, version_of

_JOURNAL_SUFFIXES = ("-wal", "-shm", "-journal")


def repair(path: Path, lock_wait_s: float) -> str:
    """Returns a notice. The new file is complete before the old one moves, so a kill in between loses nothing."""
    if (needed := path.stat().st_size) > shutil.disk_usage(path.parent).free:
        raise OSError(0, f"it is damaged, and its repair needs {formatting.size(needed)} free on that disk")
    with closing(sqlite3.connect(path, timeout=lock_wait_s, isolation_level=None)) as damaged:
        with suppress(sqlite3.Error):
            damaged.execute("BEGIN IMMEDIATE")  # No other chatui may add to it meanwhile.
        rebuilt = path.with_name(f"{path.name}.rebuilt")
        recovered = _rebuild(_image(damaged, path), rebuilt)
        aside = _set_aside(path)
        rebuilt.replace(path)
    return _recovery_notice(recovered, aside)


def _recovery_notice(recovered: Recovered, aside: Path) -> str:
    amount = f"{formatting.count(recovered.chats, 'chat')} with {formatting.count(recovered.messages, 'message')}"
    gaps = f" Something is missing in {recovered.incomplete_chats:,} of them." if recovered.incomplete_chats else ""
    return f"The saved chats were damaged. Recovered: {amount}.{gaps} The old file is kept as {aside}."


def _image(connection: sqlite3.Connection, path: Path) -> bytes:
    """The file's pages, with those of its write-ahead log if SQLite can still open it."""
    try:
        connection.execute("PRAGMA writable_schema = ON")  # Makes SQLite tolerate a broken schema and a truncated file.
        return connection.serialize()
    except (sqlite3.Error, MemoryError, UnicodeError):
        return path.read_bytes()


def _rebuild(image: bytes, path: Path) -> Recovered:
    path.unlink(missing_ok=True)
    try:
        create_private(path)
        with closing(sqlite3.connect(path, isolation_level=None)) as connection:
            connection.execute("PRAGMA journal_mode = MEMORY")
            prepare(connection)
            return recover(image, connection)
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def _set_aside(path: Path) -> Path:
    aside = path.with_name(f"{path.name}.damaged-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
    while aside.exists():
        aside = aside.with_name(aside.name + "+")
    for suffix in _JOURNAL_SUFFIXES:
        with suppress(FileNotFoundError):
            journal = Path(f"{path}{suffix}")
            if suffix == "-shm" or journal.stat().st_size == 0:
                journal.unlink()
            else:
                journal.rename(f"{aside}{suffix}")
    path.rename(aside)
    return aside


def open_read_only(path: Path) -> sqlite3.Connection:
    """The file itself if it is intact, and otherwise whatever can be recovered from it, in memory."""
    for mode in ("mode=ro", "immutable=1"):  # Only the first sees the log; only the second needs no writable folder.
        with suppress(sqlite3.Error):
            connection = sqlite3.connect(f"{path.absolute().as_uri()}?{mode}", uri=True, timeout=0)
            with suppress(sqlite3.Error):
                if version_of(connection) and connection.execute("PRAGMA quick_check(1)").fetchone() == ("ok",):
                    return connection
            connection.close()
    connection = sqlite3.connect(":memory:", isolation_level=None)
    prepare(connection)
    with suppress(OSError):
        recover(path.read_bytes(), connection)
    return connection
