"""The SQLite file: opening it safely, replacing it when it is damaged, and turning its faults into messages."""

import errno
import os
import shutil
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import msgspec

from chatui.app import wording
from chatui.app.store import schema
from chatui.app.store.filesystem import is_networked
from chatui.engines.errors import ChatuiError

if TYPE_CHECKING:
    from chatui.app.store.recovery import Recovered

T = TypeVar("T")
LOCK_WAIT_S = 5.0
_HASTY_WAIT_S = 0.05
_NEARLY_FULL_BYTES = 100_000
_COMPANIONS = ("-wal", "-shm", "-journal")
_FAULTS = (OSError, sqlite3.Error, msgspec.DecodeError, UnicodeError)


class StoreError(ChatuiError):
    """The store could not be read or written. What was saved before is still there."""


class Locked(StoreError):
    pass


class Database:
    """Where the file cannot be opened for writing, it is only read, and each write tries to open it again."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.notices: list[str] = []
        self.on_notice: Callable[[str], None] = self.notices.append
        self.unwritable = ""
        """Why the file could not be opened for writing."""
        self._inode: int | None = None
        self._is_hasty = False
        try:
            self.connection = self._open()
        except _FAULTS as error:
            self.unwritable = str(self._explained(error))
            self.connection = _open_to_read(path)

    def read(self, query: Callable[[sqlite3.Connection], T]) -> T:
        if self._was_replaced():
            with suppress(*_FAULTS):
                self._reopen()
        return self._repairing(lambda: query(self.connection))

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
                    self._is_hasty = False
                    return result

        return self._repairing(transaction)

    @property
    def _lock_wait_s(self) -> float:
        """After one wait in vain, the next tries must not freeze the screen again."""
        return _HASTY_WAIT_S if self._is_hasty else LOCK_WAIT_S

    def _repairing(self, work: Callable[[], T]) -> T:
        try:
            try:
                return work()
            except _FAULTS as error:
                if not _is_damage(error):
                    raise
            self._reopen(is_damaged=True)
            return work()
        except _FAULTS as error:
            raise self._explained(error) from error

    def _explained(self, error: Exception) -> StoreError:
        if _code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED) or isinstance(error, TimeoutError):
            self._is_hasty = True
            return Locked(f"Another program keeps {self.path} locked. Close it, or try again in a moment.")
        if isinstance(error, UnicodeEncodeError):
            return StoreError(f"Cannot keep a name that is not UTF-8 in {self.path}. Rename the file or folder.")
        if _is_disk_full(error, self.path):
            return StoreError(f"The disk that holds {self.path} is full. Free some space.")
        cause = getattr(error, "strerror", None) or error
        return StoreError(f"Cannot use {self.path}: {cause}. Check the folder, or set CHATUI_HOME to another.")

    def _was_replaced(self) -> bool:
        """By another chatui that found it damaged, or by the user."""
        return not self.unwritable and _inode(self.path) != self._inode

    def _reopen(self, *, is_damaged: bool = False) -> None:
        connection = self._replace_damaged(self._inode) if is_damaged and not self.unwritable else self._open()
        self.connection.close()
        self.connection, self.unwritable = connection, ""

    def _open(self) -> sqlite3.Connection:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        inode = _inode(self.path)
        try:
            return self._connect()
        except _FAULTS as error:
            if not _is_damage(error):
                raise
        return self._replace_damaged(inode)

    def _connect(self) -> sqlite3.Connection:
        _create_private(self.path)
        inode = _inode(self.path)
        connection = sqlite3.connect(self.path, timeout=self._lock_wait_s, isolation_level=None)
        try:
            self._refuse_newer(connection)
            _choose_journal(connection, is_networked(self.path.parent))
            _prepare(connection)
        except BaseException:
            connection.close()
            raise
        self._inode = inode
        return connection

    def _refuse_newer(self, connection: sqlite3.Connection) -> None:
        if (version := _version(connection)) > schema.VERSION:
            raise ChatuiError(
                f"{self.path} was written by a newer chatui (format {version}; this one reads {schema.VERSION}) "
                "and was left untouched. Upgrade chatui, or set CHATUI_HOME to another folder."
            )

    def _replace_damaged(self, inode: int | None) -> sqlite3.Connection:
        """The new file is whole before the old one moves, so a kill or a full disk in between loses nothing."""
        from filelock import FileLock

        if (needed := self.path.stat().st_size) > shutil.disk_usage(self.path.parent).free:
            raise OSError(0, f"it is damaged, and its repair needs {wording.size(needed)} free on that disk")
        with FileLock(f"{self.path}.lock", timeout=60, mode=0o600):
            if _inode(self.path) == inode:  # Otherwise another chatui replaced it while this one waited.
                with closing(sqlite3.connect(self.path, timeout=self._lock_wait_s, isolation_level=None)) as damaged:
                    with suppress(sqlite3.Error):
                        damaged.execute("BEGIN IMMEDIATE")  # No other chatui may add to it meanwhile.
                    rebuilt = self.path.with_name(f"{self.path.name}.rebuilt")
                    recovered = _rebuild(_image(damaged, self.path), rebuilt)
                    aside = _set_aside(self.path)
                    rebuilt.replace(self.path)
                self.on_notice(_recovery_notice(recovered, aside))
            return self._connect()


def _recovery_notice(recovered: "Recovered", aside: Path) -> str:
    amount = f"{wording.count(recovered.chats, 'chat')} with {wording.count(recovered.messages, 'message')}"
    gaps = f" Something is missing in {recovered.incomplete_chats:,} of them." if recovered.incomplete_chats else ""
    return f"The saved chats were damaged. Recovered: {amount}.{gaps} The old file is kept as {aside}."


def _image(connection: sqlite3.Connection, path: Path) -> bytes:
    """The file's pages, with those of its write-ahead log if SQLite can still open it."""
    try:
        connection.execute("PRAGMA writable_schema = ON")  # Makes SQLite bear with a broken schema and a cut file.
        return connection.serialize()
    except (sqlite3.Error, MemoryError, UnicodeError):
        return path.read_bytes()


def _rebuild(image: bytes, path: Path) -> "Recovered":
    from chatui.app.store.recovery import recover

    path.unlink(missing_ok=True)
    try:
        _create_private(path)
        with closing(sqlite3.connect(path, isolation_level=None)) as connection:
            connection.execute("PRAGMA journal_mode = MEMORY")
            _prepare(connection)
            return recover(image, connection)
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def _set_aside(path: Path) -> Path:
    aside = path.with_name(f"{path.name}.damaged-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
    while aside.exists():
        aside = aside.with_name(aside.name + "+")
    for suffix in _COMPANIONS:
        with suppress(FileNotFoundError):
            companion = Path(f"{path}{suffix}")
            if suffix == "-shm" or companion.stat().st_size == 0:
                companion.unlink()
            else:
                companion.rename(f"{aside}{suffix}")
    path.rename(aside)
    return aside


def _open_to_read(path: Path) -> sqlite3.Connection:
    """The file itself if it is sound, and otherwise whatever can be recovered from it, in memory."""
    from chatui.app.store.recovery import recover

    for mode in ("mode=ro", "immutable=1"):  # Only the first sees the log; only the second needs no writable folder.
        with suppress(sqlite3.Error):
            connection = sqlite3.connect(f"{path.absolute().as_uri()}?{mode}", uri=True, timeout=0)
            with suppress(sqlite3.Error):
                if _version(connection) and connection.execute("PRAGMA quick_check(1)").fetchone() == ("ok",):
                    return connection
            connection.close()
    connection = sqlite3.connect(":memory:", isolation_level=None)
    _prepare(connection)
    with suppress(OSError):
        recover(path.read_bytes(), connection)
    return connection


def _create_private(path: Path) -> None:
    # SQLite gives its journal files the mode of the main one. Closing a file that exists would drop SQLite's locks.
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None


def _code(error: BaseException) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def _is_damage(error: Exception) -> bool:
    """SQLite does not notice a bad page at the end of a long text. That shows as bad JSON or bad UTF-8."""
    if isinstance(error, msgspec.DecodeError | UnicodeDecodeError):
        return True
    return _code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def _is_disk_full(error: Exception, path: Path) -> bool:
    """Where SQLite cannot make its journal for lack of space, it reports only an I/O error."""
    if _code(error) == sqlite3.SQLITE_FULL or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        return True
    if _code(error) not in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN):
        return False
    with suppress(OSError):
        return shutil.disk_usage(path.parent).free < _NEARLY_FULL_BYTES
    return False


def _version(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def _choose_journal(connection: sqlite3.Connection, networked: bool) -> None:
    # A change of mode fails at once while another chatui has the file open; the mode in force then stays.
    with suppress(sqlite3.OperationalError):
        connection.execute(f"PRAGMA journal_mode = {'DELETE' if networked else 'WAL'}")
    if connection.execute("PRAGMA journal_mode").fetchone() == ("wal",):
        connection.execute("PRAGMA synchronous = NORMAL")  # A commit outlives the process without waiting for the disk.


def _prepare(connection: sqlite3.Connection) -> None:
    connection.text_factory = bytes.decode  # The default hides its UnicodeDecodeError in a general one.
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute("PRAGMA secure_delete = ON")
    if _version(connection) == 0:
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            if _version(connection) == 0:
                for statement in schema.STATEMENTS:
                    connection.execute(statement)
