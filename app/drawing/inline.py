"""Emphasis, code and links within a block. Results are cached by piece, so a growing block parses only its last."""

import re
from collections.abc import Iterator
from functools import lru_cache

from markdown_it.tree import SyntaxTreeNode as Node

from chatui.app.drawing.rows import Row, Span, wrap
from chatui.app.markdown import parser

_INKS = {"strong": "bold", "em": "italic", "s": "strike", "link": "accent underline"}
_PAIRED = tuple(map(re.compile, (r"\*+", r"`+", r"~~", r"\b_+|_+\b", r"[\[\]]")))
_BREAK = re.compile(r"(?<=\s)(?=\S)|(?<=[。，])")
_PIECE, _LONGEST_PIECE = 300, 2000


def inline_rows(text: str, width: int, ink: str = "") -> list[Row]:
    """The caller must not change the list."""
    return _short_rows(text, width, ink) if len(text) <= _PIECE else wrap(inline_spans(text, ink), width)


def inline_spans(text: str, ink: str = "") -> Row:
    if len(text) <= _PIECE:
        return _spans(text, ink)
    spans: list[Span] = []
    start = 0
    while start < len(text):
        end = start + _piece_length(text[start : start + _LONGEST_PIECE])
        spans += _spans(text[start:end], ink)
        start = end
    return tuple(spans)


@lru_cache(2048)
def _short_rows(text: str, width: int, ink: str) -> list[Row]:
    return wrap(inline_spans(text, ink), width)


@lru_cache(512)
def _piece_length(text: str) -> int:
    """A piece ends between two words, where no markup is open."""
    for place in _BREAK.finditer(text, _PIECE):
        if not any(len(marks.findall(text, 0, place.start())) % 2 for marks in _PAIRED):
            return place.start()
    return len(text)


@lru_cache(2048)
def _spans(piece: str, ink: str) -> Row:
    return tuple(_walk(Node(parser.parseInline(piece)), ink))


def _walk(node: Node, ink: str) -> Iterator[Span]:
    for child in node.children:
        if child.type == "text":
            yield Span(child.content.expandtabs(4), ink)
        elif child.type == "code_inline":
            yield Span(child.content.expandtabs(4), f"{ink} warn")
        elif child.type.endswith("break"):
            yield Span("\n")
        else:
            yield from _walk(child, f"{ink} {_INKS.get(child.type, '')}".strip())
            if child.type == "link" and child.markup != "autolink":
                yield Span(f" ({child.attrs['href']})", "muted")
