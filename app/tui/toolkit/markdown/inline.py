"""Emphasis, code and links within a block. Results are cached by piece, so a growing block parses only its last."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache

from markdown_it.token import Token
from markdown_it.tree import SyntaxTreeNode

from chatui.app.markdown import parser
from chatui.app.tui.toolkit.rows import Row, Span, wrap

_STYLES = {"strong": "bold", "em": "italic", "s": "strike", "link": "accent underline"}
_STYLES |= {"code_inline": "warn", "maths": "second", "maths_source": "warn"}
_PAIRED = tuple(map(re.compile, (r"\*+", r"`+", r"~~", r"\b_+|_+\b", r"[\[\]]", r"\$\$?", r"\\[()]")))
_BREAK = re.compile(r"(?<=\s)(?=\S)|(?<=[。，])")
_PIECE, _LONGEST_PIECE = 300, 2000


def inline_source(node: SyntaxTreeNode) -> str:
    """The text of a paragraph, a heading or a table's cell."""
    return node.children[0].content if node.children else ""


def inline_rows(text: str, width: int, style: str = "") -> list[Row]:
    """The caller must not change the list."""
    return _short_rows(text, width, style) if len(text) <= _PIECE else wrap(inline_spans(text, style), width)


def inline_spans(text: str, style: str = "") -> Row:
    if len(text) <= _PIECE:
        return _spans(text, style)
    spans: list[Span] = []
    start = 0
    while start < len(text):
        end = start + _piece_length(text[start : start + _LONGEST_PIECE])
        spans += _spans(text[start:end], style)
        start = end
    return tuple(spans)


@lru_cache(2048)
def _short_rows(text: str, width: int, style: str) -> list[Row]:
    return wrap(inline_spans(text, style), width)


@lru_cache(512)
def _piece_length(text: str) -> int:
    """A piece ends between two words, where no markup is open."""
    marks = [[found.start() for found in pattern.finditer(text)] for pattern in _PAIRED]
    for place in _BREAK.finditer(text, _PIECE):
        if not any(bisect_left(places, place.start()) % 2 for places in marks):
            return place.start()
    return len(text)


@lru_cache(2048)
def _spans(piece: str, style: str) -> Row:
    return tuple(_walk(parser.parseInline(piece)[0].children or [], style))


def _walk(tokens: list[Token], base: str) -> Iterator[Span]:
    styles = [base]
    for token in tokens:
        if token.nesting > 0:
            added = _STYLES[token.type.removesuffix("_open")]
            styles.append(styles[-1] if added in styles[-1] else f"{styles[-1]} {added}".strip())
        elif token.nesting < 0:
            styles.pop()
            if address := token.meta.get("address"):
                yield Span(f" ({address})", "muted")
        elif token.type.endswith("break"):
            yield Span("\n")
        else:
            yield Span(token.content.expandtabs(4), f"{styles[-1]} {_STYLES.get(token.type, '')}".strip())
