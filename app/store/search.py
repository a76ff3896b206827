"""Full-text search over all messages, blind to case and accents."""

import re
import sqlite3
import unicodedata
from typing import NamedTuple

from chatui.app.store.records import ChatMessage, intact_message

_ACCENTS = re.compile("[\u0300-\u036f]")
# Thai, Lao, Khmer, kana, Han and Hangul put no space after each word, so each character counts as one.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1780-\u17ff\u3040-\u9fff\uac00-\ud7af\U00020000-\U0003ffff]")
_UNDECOMPOSED = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ı": "i", "æ": "ae", "œ": "oe"})
_WORD = re.compile(r"[^\W_]")
_CONTEXT = 24


class Hit(NamedTuple):
    chat_id: str
    title: str
    updated: float
    message_id: str
    before: str
    match: str
    after: str


def fold(text: str) -> str:
    if text.isascii():
        return text.lower()
    bare = _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold()).translate(_UNDECOMPOSED)
    return unicodedata.normalize("NFC", bare)


def _indexed(text: str) -> str:
    return _UNSPACED.sub(r" \g<0> ", fold(text)).replace("\0", " ")


def _text(message: ChatMessage) -> str:
    return "\n".join([message.content, message.reasoning, *(attachment.name for attachment in message.attachments)])


def index(connection: sqlite3.Connection, number: int, message: ChatMessage) -> None:
    if not message.copy_of:
        text = _indexed(_text(message))
        connection.execute("INSERT OR REPLACE INTO search (rowid, text) VALUES (?, ?)", (number, text))


def find(connection: sqlite3.Connection, query: str, limit: int) -> list[Hit]:
    """The newest messages in which each word of `query` begins a word. No character of it is an operator."""
    words = [word for word in query.encode(errors="replace").decode().split() if _WORD.search(word)]
    if not words:
        return []
    expression = " ".join('"{}"*'.format(_indexed(word).replace('"', " ")) for word in words)
    rows = connection.execute(
        """SELECT chats.id, title, updated, record
        FROM (SELECT rowid FROM search WHERE search MATCH ? ORDER BY rowid DESC LIMIT ?) AS found
        JOIN messages ON number = found.rowid JOIN chats ON chats.id = chat ORDER BY number DESC""",
        (expression, limit),
    )
    hits = []
    for chat_id, title, updated, record in rows:
        if message := intact_message(record):
            hits.append(Hit(chat_id, title, updated, message.id, *_excerpt(_text(message), fold(words[0]))))
    return hits


def _excerpt(text: str, word: str) -> tuple[str, str, str]:
    folded = fold(text)
    found = re.search(rf"\b{re.escape(word)}", folded) or re.search(re.escape(word), folded)
    start, end = (_unfolded(text, offset) for offset in found.span()) if found else (0, 0)
    lead = "…" if start > _CONTEXT else ""
    return lead + text[max(0, start - _CONTEXT) : start], text[start:end], text[end : end + 6 * _CONTEXT]


def _unfolded(text: str, offset: int) -> int:
    """The place in `text` that folding moves to `offset`."""
    if text.isascii():
        return offset
    place = offset
    for _ in range(8):
        if not (shift := offset - len(fold(text[:place]))):
            break
        place = max(0, place + shift)
    return place
