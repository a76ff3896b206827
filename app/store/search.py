"""Full-text search over all messages and system prompts, ignoring case and accents."""

import re
import sqlite3
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cache
from itertools import groupby, islice
from operator import itemgetter
from typing import NamedTuple

from chatui.app.store.chat import Chat
from chatui.app.store.records import ChatMessage, decode_message

_ACCENTS = re.compile("[\u0300-\u036f]")
# Thai, Lao, Khmer, kana, Han and Hangul put no space after each word, so each character counts as one.
_UNSPACED = "[\u0e00-\u0eff\u1780-\u17ff\u3040-\u9fff\uac00-\ud7af\U00020000-\U0003ffff]"
_FIRST_UNSPACED = "\u0e00"
_UNDECOMPOSED = {"ø": "o", "ł": "l", "đ": "d", "ı": "i", "æ": "ae", "œ": "oe"}
_WORD = re.compile(r"[^\W_]")
_TOKEN = re.compile(r"[^\W_]+")
_BEYOND_THE_PREFIX_INDEXES = re.compile("[a-z0-9]{4,}")
_MOST_TERMS = 8
_EXCERPT_MARGIN = 24
_MESSAGES_SHOWN = 50
"""They are shared out among the chats that match, each of which gets at least one."""
_SCREENFUL_CHATS, _MATCHES_READ = 20, 1500
"""A search with `max_chats` runs on every key press, so it stops early once it is past both of these counts."""


class Hit(NamedTuple):
    chat_id: str
    title: str
    updated: float
    message_id: str | None
    """`None` for the system prompt."""
    has_more: bool
    """Whether older matches in this chat are left out."""
    before: str
    match: str
    after: str


class SearchResult(NamedTuple):
    hits: list[Hit]
    is_cut: bool
    """Whether more chats match than are listed."""


class _ChatFields(NamedTuple):
    title: str
    updated: float
    system: str


def fold(text: str) -> str:
    if text.isascii():
        return text.lower()
    bare = _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold())
    for letter, plain in _UNDECOMPOSED.items():  # Several times quicker than `translate`.
        bare = bare.replace(letter, plain)
    return unicodedata.normalize("NFC", bare)


def matching_titles(query: str, folded_titles: Sequence[str]) -> list[int]:
    """The indices of those that hold every word of the query."""
    indices = list(range(len(folded_titles)))
    for word in fold(query).split():
        indices = [index for index in indices if word in folded_titles[index]]
    return indices


def as_indexed(text: str) -> str:
    folded = fold(text).replace("\0", " ")
    if folded.isascii() or max(folded) < _FIRST_UNSPACED:  # The pattern takes milliseconds to compile.
        return folded
    return re.sub(_UNSPACED, r" \g<0> ", folded)


def _text(message: ChatMessage) -> str:
    calls = (f"{call.name} {call.arguments_text}\n{call.result}" for call in message.calls)
    return "\n".join([message.content, message.reasoning, *(one.name for one in message.attachments), *calls])


def index(connection: sqlite3.Connection, number: int, message: ChatMessage) -> None:
    if not message.copy_of:
        text = as_indexed(_text(message))
        connection.execute("INSERT OR REPLACE INTO search (rowid, text) VALUES (?, ?)", (number, text))


class Query:
    """Each of its words must be the prefix of a word. No character is an operator."""

    def __init__(self, text: str) -> None:
        self._words = [word for word in text.encode(errors="replace").decode().split() if _WORD.search(fold(word))]
        self.prefixes = [as_indexed(word) for word in self._words]
        phrases = (r"[\W_]+".join(_TOKEN.findall(prefix)) for prefix in self.prefixes)
        self._patterns = [re.compile(rf"(?<![^\W_]){phrase}") for phrase in phrases]
        self.matches = cache(self._matches)

    def _matches(self, text: str) -> bool:
        """Match as the index would, for text that is not indexed."""
        indexed = as_indexed(text)
        return bool(self._patterns) and all(pattern.search(indexed) for pattern in self._patterns)

    def excerpt(self, text: str) -> tuple[str, str, str]:
        return _excerpt(text, fold(self._words[0]))


def find(connection: sqlite3.Connection, text: str, max_chats: int | None, unsaved: Sequence[Chat]) -> SearchResult:
    """The chats that match, the latest match first. `unsaved` chats are searched as they are in memory."""
    query = Query(text)
    if not query.prefixes:
        return SearchResult([], is_cut=False)
    in_memory = {chat.id: _ChatFields(chat.title, chat.updated, chat.system) for chat in unsaved}
    matches: defaultdict[str, list[ChatMessage | int]] = defaultdict(list)
    read = 0
    for chat_id, run in _matches(connection, query, unsaved):
        matches[chat_id] += run
        read += len(run)
        is_long = len(matches) > _SCREENFUL_CHATS and read > _MATCHES_READ
        if max_chats and (len(matches) > max_chats or is_long):
            max_chats = len(matches) - 1  # The last one only shows that there are more.
            break
    systems = dict(connection.execute("SELECT id, system FROM chats WHERE system != '' ORDER BY updated DESC"))
    systems |= {chat.id: chat.system for chat in unsaved}
    found = list(dict.fromkeys([*matches, *(chat_id for chat_id, system in systems.items() if query.matches(system))]))
    per_chat = max(_MESSAGES_SHOWN // max(len(found), 1), 1)
    hits = []
    for chat_id in found[:max_chats]:
        if not (fields := in_memory.get(chat_id) or _read_fields(connection, chat_id)):
            continue
        messages = _read(connection, matches[chat_id][:per_chat])
        own: list[tuple[str | None, str]] = [(message.id, _text(message)) for message in messages]
        if len(own) < per_chat and query.matches(fields.system):
            own.append((None, fields.system))
        for number, (message_id, content) in enumerate(own, 1):
            has_more = number == per_chat and len(matches[chat_id]) > per_chat
            hits.append(Hit(chat_id, fields.title, fields.updated, message_id, has_more, *query.excerpt(content)))
    return SearchResult(hits, is_cut=max_chats is not None and len(found) > max_chats)


def _matches(
    connection: sqlite3.Connection, query: Query, unsaved: Sequence[Chat]
) -> Iterator[tuple[str, Sequence[ChatMessage | int]]]:
    """Runs of matches in one chat. Those from the index are given by number, since few of them will be read."""
    for chat in unsaved:
        for message in reversed(chat.messages.values()):
            if not message.copy_of and query.matches(_text(message)):
                yield chat.id, [message]
    searched = {chat.id for chat in unsaved}
    for chat_id, record in connection.execute("SELECT chat, record FROM messages WHERE NOT searchable").fetchall():
        message = decode_message(record)
        if chat_id not in searched and not message.copy_of and query.matches(_text(message)):
            yield chat_id, [message]
    rows = connection.execute(
        "SELECT chat, number FROM search JOIN messages ON number = search.rowid "
        "WHERE search MATCH ? AND searchable ORDER BY search.rowid DESC",
        (" AND ".join(_expression(connection, prefix) for prefix in query.prefixes),),
    )
    with closing(rows):
        for chat_id, run in groupby(rows, key=itemgetter(0)):
            if chat_id not in searched:
                yield chat_id, [number for _, number in run]


def _expression(connection: sqlite3.Connection, prefix: str) -> str:
    """FTS5 reads every match of a long prefix before it returns one. It reads those of whole terms only as needed."""
    if _BEYOND_THE_PREFIX_INDEXES.fullmatch(prefix):
        terms = list(islice(_terms(connection, prefix), _MOST_TERMS + 1))
        if 1 <= len(terms) <= _MOST_TERMS and all(map(_BEYOND_THE_PREFIX_INDEXES.fullmatch, terms)):
            return "({})".format(" OR ".join(f'"{term}"' for term in terms))
    return '"{}"*'.format(prefix.replace('"', " "))


def _terms(connection: sqlite3.Connection, prefix: str) -> Iterator[str]:
    """Those in the index that begin with `prefix`. Each is one seek, where DISTINCT would read all its instances."""
    connection.execute("CREATE VIRTUAL TABLE IF NOT EXISTS temp.terms USING fts5vocab (main, search, instance)")
    start = prefix
    next_term = "SELECT CAST(term AS BLOB) FROM terms WHERE term >= ? LIMIT 1"
    while row := connection.execute(next_term, (start,)).fetchone():
        term = row[0].decode(errors="replace")  # FTS5 cuts a very long term, even within a character.
        if not term.startswith(prefix):
            return
        yield term
        start = f"{term} "  # A space sorts before every character of a term.


def _read_fields(connection: sqlite3.Connection, chat_id: str) -> _ChatFields | None:
    """None if another chatui has just deleted the chat."""
    row = connection.execute("SELECT title, updated, system FROM chats WHERE id = ?", (chat_id,)).fetchone()
    return _ChatFields(*row) if row else None


def _read(connection: sqlite3.Connection, matches: list[ChatMessage | int]) -> Iterator[ChatMessage]:
    for match in matches:
        if isinstance(match, ChatMessage):
            yield match
        elif row := connection.execute("SELECT record FROM messages WHERE number = ?", (match,)).fetchone():
            yield decode_message(row[0])


def _excerpt(text: str, word: str) -> tuple[str, str, str]:
    folded = fold(text)
    found = re.search(rf"\b{re.escape(word)}", folded) or re.search(re.escape(word), folded)
    start, end = (_unfolded(text, offset) for offset in found.span()) if found else (0, 0)
    lead = "…" if start > _EXCERPT_MARGIN else ""
    return lead + text[max(0, start - _EXCERPT_MARGIN) : start], text[start:end], text[end : end + 6 * _EXCERPT_MARGIN]


def _unfolded(text: str, offset: int) -> int:
    """The index in `text` that folding moves to `offset`."""
    if text.isascii():
        return offset
    position = offset
    for _ in range(8):
        if not (shift := offset - len(fold(text[:position]))):
            break
        position = max(0, position + shift)
    return position
