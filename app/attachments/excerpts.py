"""Attachments that are too long for the context: their start, or the passages that best match the question."""

import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Literal, NamedTuple

from msgspec.structs import replace

from chatui.app import formatting
from chatui.app.attachments.mentions import digest_of
from chatui.app.store.records import Attachment
from chatui.app.store.search import as_indexed
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.model import Model
from chatui.engines.text.truncation import prompt_budget

Excerpt = Literal["start", "passages"]
PASSAGE_CHARACTERS = 1200
_TEMPLATE_TOKENS = 300  # Some templates bring a long system prompt.
_FRAME_TOKENS = 24  # Around a file or a passage.
_EXCERPT_SHARE = 0.75  # Of the room. The rest is for the turns that follow.
_COUNTED_CHARACTERS = 200_000
_MOST_QUERY_WORDS = 100
_SHORTEST_PREFIX = 5  # The stemmer knows only English, and not all of that.


class Overflow(NamedTuple):
    tokens: int
    """Of the attached text."""
    room: int
    needed_context: int


class _Passage(NamedTuple):
    file: int
    first_line: int
    text: str

    @property
    def last_line(self) -> int:
        return self.first_line + self.text.removesuffix("\n").count("\n")


def tokens_in(text: str, model: Model) -> int:
    """Beyond a long start, it is estimated."""
    counted = text[:_COUNTED_CHARACTERS]
    return len(model.tokenizer.encode(counted)) * len(text) // max(len(counted), 1)


def overflow(attachments: Sequence[Attachment], beside: str, model: Model) -> Overflow | None:
    """`beside` is the message and the system prompt. Older turns do not count, since they can be left out."""
    texts, context = [one for one in attachments if not one.picture], model.info.context
    if not (texts and context):
        return None
    tokens = tokens_in("\n".join(one.name + one.text for one in texts), model) + _FRAME_TOKENS * len(texts)
    other = tokens_in(beside, model) + min(_TEMPLATE_TOKENS, context // 8)
    if tokens <= (room := prompt_budget(context) - other):
        return None
    needed = context
    while prompt_budget(needed) < tokens + other + _TEMPLATE_TOKENS:
        needed = (needed // 4096 + 1) * 4096
    return Overflow(tokens, room, needed)


def excerpts(
    attachments: Sequence[Attachment], kind: Excerpt, question: str, room: int, model: Model
) -> tuple[Attachment, ...]:
    """Each says what was taken of it. One of which nothing was taken stays, without text."""
    size = max(min(PASSAGE_CHARACTERS, room // 2), 1)
    passages = [_Passage(file, *part) for file, one in enumerate(attachments) for part in _split(one.text, size)]
    left, chosen = room * _EXCERPT_SHARE - _FRAME_TOKENS * len(attachments), []
    for index in range(len(passages)) if kind == "start" else _ranked(passages, attachments, question):
        left -= tokens_in(passages[index].text, model) + (_FRAME_TOKENS if kind == "passages" else 0)
        if left < 0:
            break
        chosen.append(index)
    if not chosen and left < 0:
        raise ChatuiError("The context has no room for an excerpt. Attach fewer files, or raise the context.")
    if not chosen:
        raise ChatuiError("No passage has a word of the message. Say what to look for, or take the start.")
    taken = [passages[index] for index in sorted(chosen)]
    return tuple(
        _excerpt(one, [passage for passage in taken if passage.file == file], kind)
        for file, one in enumerate(attachments)
    )


def _split(text: str, size: int) -> Iterator[tuple[int, str]]:
    """Each part with its first line's number. It ends at a paragraph, a line or a word where it can."""
    start, line = 0, 1
    while start < len(text):
        end = start + size
        if end < len(text):
            breaks = (
                at + len(gap) for gap in ("\n\n", "\n", " ") if (at := text.rfind(gap, start + size // 2, end)) >= 0
            )
            end = next(breaks, end)
        yield line, text[start:end]
        start, line = end, line + text.count("\n", start, end)


def _ranked(passages: Sequence[_Passage], attachments: Sequence[Attachment], question: str) -> list[int]:
    """By BM25, the best first. One without any word of the question is left out."""
    words = dict.fromkeys(re.findall(r"[^\W_]+", as_indexed(re.sub(r'(?<!\S)@(".*?"|\S+)', " ", question))))
    terms = [f'"{word}"*' if len(word) >= _SHORTEST_PREFIX else f'"{word}"' for word in words]
    if not (query := " OR ".join(terms[:_MOST_QUERY_WORDS])):
        return []
    rows = ((index, as_indexed(f"{attachments[one.file].name} {one.text}")) for index, one in enumerate(passages))
    with closing(sqlite3.connect(":memory:")) as index:
        index.execute("CREATE VIRTUAL TABLE passages USING fts5 (text, tokenize = 'porter unicode61')")
        index.executemany("INSERT INTO passages (rowid, text) VALUES (?, ?)", rows)
        return [row for (row,) in index.execute("SELECT rowid FROM passages(?) ORDER BY rank", (query,))]


def _excerpt(whole: Attachment, passages: list[_Passage], kind: Excerpt) -> Attachment:
    text = "".join(passage.text for passage in passages)
    if text == whole.text:
        return whole
    lines = formatting.count(whole.text.removesuffix("\n").count("\n") + 1, "line")
    if not passages:
        taken = f"none of its {lines}"
    elif kind == "start":
        taken = f"the start, up to line {passages[-1].last_line:,} of its {lines}"
    else:
        taken = f"{formatting.count(len(passages), 'passage')} of its {lines}"
        text = "\n\n".join(f"[Lines {one.first_line} to {one.last_line}]\n{one.text.rstrip()}" for one in passages)
    return replace(whole, text=text, taken=taken, whole_digest=digest_of(whole))
