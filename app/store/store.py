"""Reading and writing chats."""

import sqlite3
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple, Self

import msgspec

from chatui.app.store import search
from chatui.app.store.chat import Chat
from chatui.app.store.database import Database, StoreError
from chatui.app.store.memory import Memory
from chatui.app.store.records import ChatMessage, DrawnToken, Generation, intact_message
from chatui.engines.conversation import Reply
from chatui.engines.errors import ChatuiError
from chatui.engines.folders import data_folder
from chatui.engines.options import Sampling

FILE_NAME = "chats.db"
_MESSAGE = msgspec.json.Decoder(ChatMessage)
_BATCH = msgspec.json.Decoder(list[DrawnToken])


class ChatSummary(NamedTuple):
    id: str
    title: str
    updated: float


class Store:
    def __init__(self, path: Path) -> None:
        self._database = Database(path)
        self.notices = self._database.notices
        self.is_temporary = bool(self._database.unwritable)
        self.memory = Memory(self._database)

    @classmethod
    def open(cls, *, must_last: bool = False) -> Self:
        """Where the file cannot be written, this gives a store in memory, unless what is saved `must_last`."""
        store = cls(data_folder() / FILE_NAME)
        if must_last and store.is_temporary:
            store.close()
            raise StoreError(f"{store._database.unwritable} Check the folder's permissions, or set CHATUI_HOME.")
        return store

    def close(self) -> None:
        self._database.connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def chats(self) -> list[ChatSummary]:
        """Newest first."""
        with self._database.reading() as connection:
            rows = connection.execute("SELECT id, title, updated FROM chats ORDER BY updated DESC")
            return [ChatSummary(*row) for row in rows]

    def has(self, chat_id: str) -> bool:
        with self._database.reading() as connection:
            return connection.execute("SELECT 1 FROM chats WHERE id = ?", (chat_id,)).fetchone() is not None

    def load(self, chat_id: str) -> Chat:
        with self._database.reading() as connection:
            row = connection.execute(
                "SELECT title, system, created, updated, current FROM chats WHERE id = ?", (chat_id,)
            ).fetchone()
            if row is None:
                raise ChatuiError(f"There is no chat with the id {chat_id!r}. `chatui chats` lists the ids.")
            chat = Chat(id=chat_id, title=row[0], system=row[1], created=row[2], updated=row[3], current=row[4])
            records = connection.execute("SELECT record FROM messages WHERE chat = ? ORDER BY number", (chat_id,))
            chat.extend(_MESSAGE.decode(record) for (record,) in records)
        # Another chatui may have taken back a message that this one went on from.
        for message in chat.messages.values():
            if message.parent not in chat.messages:
                message.parent = None
        if chat.current and chat.current not in chat.messages:
            chat.current = next(reversed(chat.messages), None)
        return chat

    def save(self, chat: Chat, messages: Iterable[ChatMessage] = (), *, running: bool = False) -> None:
        """Save the chat's own fields and `messages` together. A `running` reply is indexed only once it has ended."""
        with self._database.writing() as connection:
            known = connection.execute(
                "UPDATE chats SET system = ?, updated = ?, current = ? WHERE id = ?",
                (chat.system, chat.updated, chat.current, chat.id),
            ).rowcount
            if not known:  # It is new, or was deleted in another chatui while it was open here.
                connection.execute(
                    "INSERT INTO chats VALUES (?, ?, ?, ?, ?, ?)",
                    (chat.id, chat.title, chat.system, chat.created, chat.updated, chat.current),
                )
                messages = chat.messages.values()
            for message in messages:
                _write_message(connection, chat, message, running)

    def save_exchange(self, *, system: str, prompt: str, reply: Reply, model: str, sampling: Sampling) -> str:
        """Save one message and its reply as a new chat, and answer with its id."""
        chat = Chat(system=system)
        question = chat.add(ChatMessage(role="user", content=prompt))
        generation = Generation(
            model=model,
            settings=asdict(sampling) | {"seed": reply.seed},
            ending="context" if reply.context_full else reply.finish_reason,
            prompt_tokens=reply.counts.prompt_tokens,
            tokens=reply.counts.tokens,
            prefill_s=reply.prefill_s,
            tokens_per_s=reply.counts.tokens / reply.decode_s if reply.decode_s else 0.0,
        )
        chat.add(
            ChatMessage(
                parent=question.id,
                role="assistant",
                content=reply.text,
                reasoning=reply.reasoning,
                generation=generation,
            )
        )
        self.save(chat)
        return chat.id

    def tokens(self, chat: Chat, message: ChatMessage) -> list[DrawnToken]:
        owner = message.copy_of or message.id
        if owner not in chat.tokens:
            with self._database.reading() as connection:
                batches = connection.execute(
                    "SELECT batch FROM tokens JOIN messages ON message = number WHERE chat = ? AND id = ? "
                    "ORDER BY position",
                    (chat.id, owner),
                )
                chat.tokens[owner] = [token for (batch,) in batches for token in _BATCH.decode(batch)]
        return chat.tokens[owner]

    def rename(self, chat_id: str, title: str) -> None:
        with self._database.writing() as connection:
            connection.execute("UPDATE chats SET title = ? WHERE id = ?", (title, chat_id))

    def delete(self, chat_id: str) -> None:
        with self._database.writing() as connection:
            connection.execute("DELETE FROM chats WHERE id = ?", (chat_id,))
        self.memory.save_draft(chat_id, "")

    def delete_message(self, chat: Chat, message: ChatMessage) -> None:
        with self._database.writing() as connection:
            connection.execute("DELETE FROM messages WHERE chat = ? AND id = ?", (chat.id, message.id))
            connection.execute("UPDATE chats SET current = ? WHERE id = ?", (chat.current, chat.id))

    def recent_prompts(self, limit: int = 200) -> list[str]:
        """What the user sent lately, newest first and without repeats."""
        with self._database.reading() as connection:
            records = connection.execute("SELECT record FROM messages ORDER BY number DESC LIMIT ?", (2 * limit,))
            messages = [message for (record,) in records if (message := intact_message(record))]
        return list(dict.fromkeys(sent.content for sent in messages if sent.role == "user" and not sent.copy_of))

    def search(self, query: str, limit: int = 50) -> list[search.Hit]:
        with suppress(StoreError):
            self._index_interrupted()
        with self._database.reading() as connection:
            return search.find(connection, query, limit)

    def _index_interrupted(self) -> None:
        pending = "SELECT number, record FROM messages WHERE NOT searchable"
        with self._database.reading() as connection:
            if not connection.execute(pending).fetchone():
                return
        with self._database.writing() as connection:
            for number, record in connection.execute(pending).fetchall():
                if message := intact_message(record):
                    search.index(connection, number, message)
            connection.execute("UPDATE messages SET searchable = 1 WHERE NOT searchable")


def _write_message(connection: sqlite3.Connection, chat: Chat, message: ChatMessage, running: bool) -> None:
    connection.execute(
        "INSERT INTO messages (chat, id, searchable, record) VALUES (?, ?, ?, ?) "
        "ON CONFLICT (chat, id) DO UPDATE SET searchable = excluded.searchable, record = excluded.record",
        (chat.id, message.id, not running, msgspec.json.encode(message).decode()),
    )
    (number,) = connection.execute(
        "SELECT number FROM messages WHERE chat = ? AND id = ?", (chat.id, message.id)
    ).fetchone()
    if not running:
        search.index(connection, number, message)
    if tokens := chat.tokens.get(message.id):
        last = connection.execute(
            "SELECT position, batch FROM tokens WHERE message = ? ORDER BY position DESC LIMIT 1", (number,)
        ).fetchone()
        saved = last[0] + len(msgspec.json.decode(last[1], type=list[msgspec.Raw])) if last else 0
        if saved < len(tokens):
            batch = msgspec.json.encode(tokens[saved:]).decode()
            connection.execute("INSERT INTO tokens VALUES (?, ?, ?)", (number, saved, batch))
