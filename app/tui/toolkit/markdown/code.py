"""Highlighted code. A block that is still growing is lexed again only from its last safe line."""

import math
from functools import cache
from itertools import groupby

from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String, _TokenType, is_token_subtype
from rich.cells import cell_len

from chatui.app.markdown.highlighting import TokenLine, highlight
from chatui.app.tui.toolkit.markdown import CODE_MARGIN, WRAP_MARK
from chatui.app.tui.toolkit.rows import Row, Span, width_of, wrap

_WIDTH_STEP = 16
_STYLES = (
    (Comment.Preproc, "second"),
    (Comment, "muted italic"),
    (Keyword, "second"),
    (Operator.Word, "second"),
    (String, "good"),
    (Number, "warn"),
    (Name.Function, "accent"),
    (Name.Class, "accent"),
    (Name.Builtin, "accent"),
    (Name.Tag, "accent"),
    (Name.Decorator, "warn"),
    (Generic.Inserted, "good"),
    (Generic.Deleted, "bad"),
)


@cache
def _style(kind: _TokenType) -> str:
    return next((f"on-tint {style}" for family, style in _STYLES if is_token_subtype(kind, family)), "on-tint")


class CodeRows:
    def __init__(self) -> None:
        self._shape = ("", 0)
        self._settled = ""
        self._rows: list[Row] = []

    def growing(self, code: str, language: str, width: int) -> list[Row]:
        if self._shape != (language, width) or not code.startswith(self._settled):
            self._shape, self._settled, self._rows = (language, width), "", []
        tail = code[len(self._settled) :]
        lines, safe = highlight(tail.expandtabs(4), language)
        safe = min(safe, tail.count("\n"))
        if safe:
            self._rows += _boxed(lines[:safe], width)
            self._settled += "".join(line + "\n" for line in tail.split("\n")[:safe])
        return self._rows + _boxed(lines[safe:], width)


def code_rows(code: str, language: str, width: int) -> list[Row]:
    return _boxed(highlight(code.expandtabs(4), language)[0], width)


def _spans(line: TokenLine) -> list[Span]:
    runs = groupby(line, lambda token: _style(token[0]))
    return [Span("".join(text for _, text in tokens), style) for style, tokens in runs]


def box_width(code: str, width: int, widest: int) -> int:
    """It widens in steps, since a block that is growing is laid out again at each."""
    if widest <= width:
        return width
    needed = 2 + max(map(cell_len, code.expandtabs(4).split("\n")))
    return min(width + _WIDTH_STEP * max(math.ceil((needed - width) / _WIDTH_STEP), 0), widest)


def _boxed(lines: list[TokenLine], width: int) -> list[Row]:
    return [
        (Span(WRAP_MARK if number else " ", CODE_MARGIN), *row, Span(" " * (width - 1 - width_of(row)), CODE_MARGIN))
        for line in lines
        for number, row in enumerate(wrap(_spans(line), width - 2, at_words=False))
    ]
