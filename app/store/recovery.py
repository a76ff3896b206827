"""Recovering the rows of a damaged store into a new one."""

import re
import sqlite3
import time
from collections import defaultdict
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple, TypeVar

import msgspec

from chatui.app.store import search
from chatui.app.store.chat import Chat, with_parents_first
from chatui.app.store.pages import read_rows
from chatui.app.store.queries import insert_chat
from chatui.app.store.records import ChatMessage, decode_message, decode_tokens

T = TypeVar("T")
LOST = "[…lost in a damaged file…]"
_HOLE = re.compile(r"[\x00-\x1f](?:.*[\x00-\x1f])?", re.DOTALL)  # JSON that chatui wrote holds no control code.
_OPEN_ESCAPE = re.compile(r"\\+(u[0-9a-f]{0,3})?$")
_REST_OF_AN_ESCAPE = re.compile(r'\\*(u?[0-9a-f]{1,4}|["nrt])?')
_MAX_TIMESTAMP = 1e11


class Recovered(NamedTuple):
    chats: int
    messages: int
    incomplete_chats: int
    """Those that are known to have lost something."""


class _RecoveredRows:
    """The rows of each table, which are told apart by their columns: the schema may be lost too."""

    def __init__(self, image: bytes) -> None:
        self.chats: dict[str, Chat] = {}
        self.messages: defaultdict[str, dict[int, ChatMessage]] = defaultdict(dict)
        self.tokens: defaultdict[int, dict[int, bytes]] = defaultdict(dict)
        self.preferences: dict[str, str] = {}
        self.incomplete: set[str] = set()
        for rowid, columns in read_rows(image):
            match columns:
                case [None, bytes(chat), bytes(), int(), bytes(record)] if rowid < 2**63:
                    self._add_message(_text(chat), rowid, record)
                case [int(number), int(position), bytes(batch)]:
                    self.tokens[number][position] = batch
                case [bytes(key), bytes(value)]:
                    if repaired := _repaired_json(value, object):
                        self.preferences[_text(key)] = msgspec.json.encode(repaired).decode()
                case [bytes(chat), bytes(title), bytes(system), created, updated, bytes() | None as current]:
                    self.chats[_text(chat)] = Chat(
                        id=_text(chat),
                        title=_text(title),
                        system=re.sub("\0{64,}", LOST, _text(system)),
                        created=_time(created),
                        updated=_time(updated),
                        current=_text(current) if current else None,
                    )

    def _add_message(self, chat_id: str, number: int, record: bytes) -> None:
        try:
            self.messages[chat_id][number] = decode_message(record)
        except (msgspec.DecodeError, UnicodeError):
            self.incomplete.add(chat_id)
            if repaired := _repaired_json(record, ChatMessage):
                self.messages[chat_id][number] = repaired


def recover(image: bytes, target: sqlite3.Connection) -> Recovered:
    rows = _RecoveredRows(image)
    with target:
        target.execute("BEGIN IMMEDIATE")
        for chat_id, numbered in rows.messages.items():
            _insert_chat(chat_id, dict(sorted(numbered.items())), rows, target)
        target.executemany("INSERT INTO memory VALUES (?, ?)", rows.preferences.items())
        for chat in rows.chats.values():
            if chat.id not in rows.messages:  # Its title and system prompt are still worth having.
                rows.incomplete.add(chat.id)
                chat.current = None
                insert_chat(target, chat)
    chats, messages = (target.execute(f"SELECT count(*) FROM {name}").fetchone()[0] for name in ("chats", "messages"))
    return Recovered(chats, messages, len(rows.incomplete))


def _insert_chat(
    chat_id: str, numbered: dict[int, ChatMessage], rows: _RecoveredRows, target: sqlite3.Connection
) -> None:
    messages = list(numbered.values())
    chat = rows.chats.get(chat_id)
    ids = {None, *(message.id for message in messages)}
    has_orphan = any(message.parent not in ids for message in messages)
    if chat is None or chat.current not in ids or has_orphan:
        rows.incomplete.add(chat_id)
    linked = with_parents_first(messages)
    if chat is None:
        chat = Chat(id=chat_id, created=messages[0].created, updated=0)
        for message in linked:
            chat.add(message)
    elif chat.current not in ids:
        chat.current = linked[-1].id
    insert_chat(target, chat)
    for number, message in numbered.items():
        if message.copy_of not in ids:
            message.copy_of = None
        record = msgspec.json.encode(message).decode()
        row = number, chat_id, message.id, record
        if target.execute("INSERT OR IGNORE INTO messages VALUES (?, ?, ?, 1, ?)", row).rowcount:
            search.index(target, number, message)
            for position, batch in _complete_token_batches(rows.tokens[number]):
                target.execute("INSERT INTO tokens VALUES (?, ?, ?)", (number, position, batch.decode()))


def _complete_token_batches(batches: dict[int, bytes]) -> list[tuple[int, bytes]]:
    """Empty if one is missing: the reply would be continued from the wrong tokens."""
    ordered = sorted(batches.items())
    with suppress(msgspec.DecodeError, UnicodeError):
        lengths = [len(decode_tokens(batch)) for _, batch in ordered]
        if [position for position, _ in ordered] == [0, *accumulate(lengths)][:-1]:
            return ordered
    return []


def _repaired_json(record: bytes, kind: type[T]) -> T | None:
    """A long text may have lost a page. `LOST` takes its place, and JSON that lost its end is closed."""
    attempts = [text := record.decode(errors="ignore")]
    if hole := _HOLE.search(text):
        start = _OPEN_ESCAPE.sub("", text[: hole.start()]) + LOST
        rest = text[hole.end() :]
        attempts = [start + end for end in (_REST_OF_AN_ESCAPE.sub("", rest, count=1), rest, '"', '"}', '"}}', '"}]}')]
    for attempt in attempts:
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(attempt, type=kind)
    return None


def _text(data: bytes) -> str:
    return data.decode(errors="replace")


def _time(value: object) -> float:
    return value if isinstance(value, int | float) and 0 <= value <= _MAX_TIMESTAMP else time.time()
