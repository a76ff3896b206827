"""The SQL that reads and writes chats. `Database` runs each of these, a write in one transaction."""

import hashlib
from collections.abc import Collection
from sqlite3 import Connection
from typing import Literal, NamedTuple

import msgspec

from chatui.app.store import search
from chatui.app.store.chat import Chat, with_parents_first
from chatui.app.store.records import ChatMessage, SampledToken, decode_message, decode_tokens


class ChatSummary(NamedTuple):
    id: str
    title: str
    updated: float


def list_chats(connection: Connection) -> list[ChatSummary]:
    return [
        ChatSummary(*row) for row in connection.execute("SELECT id, title, updated FROM chats ORDER BY updated DESC")
    ]


def has_chat(connection: Connection, chat_id: str) -> bool:
    return connection.execute("SELECT 1 FROM chats WHERE id = ?", (chat_id,)).fetchone() is not None


def read_chat(connection: Connection, chat_id: str) -> Chat | None:
    query = "SELECT title, system, created, updated, current FROM chats WHERE id = ?"
    if not (row := connection.execute(query, (chat_id,)).fetchone()):
        return None
    chat = Chat(id=chat_id, title=row[0], system=row[1], created=row[2], updated=row[3], current=row[4])
    chat.stored_system = chat.system
    records = connection.execute("SELECT record FROM messages WHERE chat = ? ORDER BY number", (chat_id,)).fetchall()
    # Another chatui may have removed a message that this one replied to.
    chat.extend(with_parents_first([decode_message(record) for (record,) in records]))
    if chat.current and chat.current not in chat.messages:
        chat.current = next(reversed(chat.messages), None)
    return chat


def read_tokens(connection: Connection, chat_id: str, message_id: str) -> list[SampledToken]:
    query = "SELECT batch FROM tokens JOIN messages ON message = number WHERE chat = ? AND id = ? ORDER BY position"
    batches = connection.execute(query, (chat_id, message_id)).fetchall()
    return [token for (batch,) in batches for token in decode_tokens(batch)]


def latest_messages(connection: Connection, limit: int) -> list[ChatMessage]:
    """By the chats' times first, since an import adds old messages last."""
    query = (
        "SELECT record FROM (SELECT id, updated FROM chats ORDER BY updated DESC LIMIT ?1) AS latest "
        "JOIN messages ON chat = latest.id ORDER BY updated DESC, number DESC LIMIT ?1"
    )
    messages = [decode_message(record) for (record,) in connection.execute(query, (limit,)).fetchall()]
    return sorted(messages, key=lambda message: -message.created)


def insert_chat(connection: Connection, chat: Chat) -> None:
    row = chat.id, chat.title, chat.system, chat.created, chat.updated, chat.current
    connection.execute("INSERT INTO chats VALUES (?, ?, ?, ?, ?, ?)", row)


def write_chat(connection: Connection, chat: Chat, changed: Collection[str], running: bool) -> None:
    """Write the `changed` messages, and any that the store lacks: another chatui may have deleted or lost them."""
    update = "UPDATE chats SET updated = max(updated, ?), current = ? WHERE id = ?"
    if not connection.execute(update, (chat.updated, chat.current, chat.id)).rowcount:
        insert_chat(connection, chat)
    elif chat.system != chat.stored_system:
        connection.execute("UPDATE chats SET system = ? WHERE id = ?", (chat.system, chat.id))
    stored = {message_id for (message_id,) in connection.execute("SELECT id FROM messages WHERE chat = ?", (chat.id,))}
    for message in chat.messages.values():
        if message.id in changed or message.id not in stored:
            _write_message(connection, chat, message, running)


Merged = Literal["new", "extended", "known"]


def merge_chat(connection: Connection, chat: Chat) -> Merged:
    """Add an imported chat, or those of its messages that are new. What the user changed here stays."""
    while (known := read_chat(connection, chat.id)) and chat.messages and not known.messages.keys() & chat.messages:
        chat.id = hashlib.sha256(chat.id.encode()).hexdigest()[:12]  # Another chat has its id.
    if known is None:
        write_chat(connection, chat, (), running=False)
        return "new"
    added = [message for message in chat.messages.values() if message.id not in known.messages]
    answered = [
        known.messages[message.id]
        for message in chat.messages.values()
        if message.id in known.messages and _results_in(message) > _results_in(known.messages[message.id])
    ]
    if not (added or answered):
        return "known"
    for message in answered:
        message.tool_calls = chat.messages[message.id].tool_calls
    known.extend(added)
    known.tokens, known.updated = chat.tokens, chat.updated
    if any(message.id == known.current for message in chat.branch()):
        known.current = chat.current
    write_chat(connection, known, {message.id for message in answered}, running=False)
    return "extended"


def _results_in(message: ChatMessage) -> int:
    return sum(call.outcome != "not run" for call in message.calls)


def rename_chat(connection: Connection, chat_id: str, title: str) -> None:
    connection.execute("UPDATE chats SET title = ? WHERE id = ?", (title, chat_id))


def replace_title(connection: Connection, chat: Chat, title: str) -> bool:
    update = "UPDATE chats SET title = ? WHERE id = ? AND title = ?"
    return connection.execute(update, (title, chat.id, chat.title)).rowcount > 0


def delete_chat(connection: Connection, chat_id: str) -> None:
    connection.execute("DELETE FROM chats WHERE id = ?", (chat_id,))


def take_back(connection: Connection, chat_id: str, message: ChatMessage) -> None:
    """Delete a message, and its chat too if that leaves it empty. Another chatui may have added messages to it."""
    connection.execute("DELETE FROM messages WHERE chat = ? AND id = ?", (chat_id, message.id))
    connection.execute(
        "UPDATE chats SET current = ? WHERE id = ? AND current = ?", (message.parent, chat_id, message.id)
    )
    if not connection.execute("SELECT 1 FROM messages WHERE chat = ?", (chat_id,)).fetchone():
        connection.execute("DELETE FROM chats WHERE id = ?", (chat_id,))


def has_unindexed(connection: Connection) -> bool:
    return connection.execute("SELECT 1 FROM messages WHERE NOT searchable").fetchone() is not None


def index_pending(connection: Connection) -> None:
    for number, record in connection.execute("SELECT number, record FROM messages WHERE NOT searchable").fetchall():
        search.index(connection, number, decode_message(record))
    connection.execute("UPDATE messages SET searchable = 1 WHERE NOT searchable")


def _write_message(connection: Connection, chat: Chat, message: ChatMessage, running: bool) -> None:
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
