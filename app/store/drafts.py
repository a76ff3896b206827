"""Unsent text. Each running chatui writes its draft under a key of its own, so none can erase another's.

`draft:CHAT` holds what was left when the chat was closed, and `draft:CHAT:OWNER` what is being written. CHAT is empty
for a chat that has no message yet.
"""

import secrets
import sqlite3
from contextlib import suppress

import psutil

from chatui.app.store.backlog import Backlog, Write
from chatui.app.store.database import Database, StoreError
from chatui.app.store.preferences import read_value, write_value


def joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


class Draft:
    """The draft of one open chat: the text that was left for it, including by a chatui that was killed."""

    def __init__(self, database: Database, backlog: Backlog, chat_id: str | None) -> None:
        self._backlog = backlog
        self._owner = f"{_process_name(psutil.Process())}:{secrets.token_hex(4)}"
        self.chat_id = chat_id
        self._is_changed = False
        self._replaces: dict[str, str] = {}
        with suppress(StoreError):
            self._replaces = database.read(lambda connection: _unowned(connection, chat_id))
        self.text = joined(*self._replaces.values())
        self.is_saved = True

    def keep(self, text: str, chat_id: str | None) -> None:
        """`chat_id` changes when a chat gets its first message."""
        if text != self.text or (text and chat_id != self.chat_id):
            self.text, self.chat_id, self._is_changed = text, chat_id, True
            self._submit(f"draft:{chat_id or ''}:{self._owner}", "the draft" if text else "")

    def leave(self) -> None:
        """Hand the text over to whichever chatui opens the chat next."""
        if self._is_changed and self.text:
            self._submit(f"draft:{self.chat_id or ''}", "" if self.is_saved else "the draft")

    def discard(self) -> None:
        self._backlog.drop(self)
        self.is_saved = True

    def _submit(self, key: str, subject: str) -> None:
        text = self.text

        def write(connection: sqlite3.Connection) -> None:
            for old_key, old_text in self._replaces.items():
                if read_value(connection, old_key, str) == old_text:
                    write_value(connection, old_key, "")
            write_value(connection, key, joined(read_value(connection, key, str), text))

        def on_saved() -> None:
            self._replaces, self.is_saved = {key: text}, True

        self.is_saved = False
        self._backlog.submit(self, Write(subject, write, on_saved))


def _stored_drafts(connection: sqlite3.Connection) -> list[tuple[str, str, str]]:
    """The key, the chat's id and the owner of each draft."""
    keys = connection.execute("SELECT key FROM memory WHERE key GLOB 'draft:*' ORDER BY rowid").fetchall()
    drafts = []
    for (key,) in keys:
        chat, _, owner = key.removeprefix("draft:").partition(":")
        drafts.append((key, chat, owner))
    return drafts


def delete_drafts(connection: sqlite3.Connection, chat_id: str) -> None:
    for key, chat, owner in _stored_drafts(connection):
        if chat == chat_id and not _is_running(owner):
            write_value(connection, key, "")


def _unowned(connection: sqlite3.Connection, chat_id: str | None) -> dict[str, str]:
    """A draft whose chat is gone comes back as that of a new chat."""
    found = {}
    for key, chat, owner in _stored_drafts(connection):
        has_chat = connection.execute("SELECT 1 FROM chats WHERE id = ?", (chat,)).fetchone()
        if (chat if has_chat else None) == chat_id and not _is_running(owner):
            found[key] = read_value(connection, key, str)
    return found


def _process_name(process: psutil.Process) -> str:
    return f"{process.pid}@{process.create_time():.2f}"  # Process ids are reused.


def _is_running(owner: str) -> bool:
    name = owner.partition(":")[0]
    try:
        process = psutil.Process(int(name.partition("@")[0]))
        return _process_name(process) == name and process.status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, ValueError):
        return False
