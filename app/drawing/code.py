"""Highlighted code. A block that is still growing is read again only from its last safe line."""

from functools import cache

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String, Text, _TokenType, is_token_subtype
from pygments.util import ClassNotFound

from chatui.app.drawing.rows import Row, Span, width_of, wrap

# Some lexers take quadratic time on one long line.
_LONGEST_HIGHLIGHTED_LINE = 1000
_INKS = (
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
def _ink(kind: _TokenType) -> str:
    return next((f"on-tint {ink}" for family, ink in _INKS if is_token_subtype(kind, family)), "on-tint")


@cache
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, stripnl=False) if language else None
    except ClassNotFound:
        return None


class CodeRows:
    def __init__(self) -> None:
        self._shape = ("", 0)
        self._settled = ""
        self._rows: list[Row] = []

    def growing(self, code: str, language: str, width: int) -> list[Row]:
        if self._shape != (language, width) or not code.startswith(self._settled):
            self._shape, self._settled, self._rows = (language, width), "", []
        tail = code[len(self._settled) :]
        lines, safe = _highlight(tail, language)
        safe = min(safe, tail.count("\n"))
        if safe:
            self._rows += _boxed(lines[:safe], width)
            self._settled += "".join(line + "\n" for line in tail.split("\n")[:safe])
        return self._rows + _boxed(lines[safe:], width)


def code_rows(code: str, language: str, width: int) -> list[Row]:
    return _boxed(_highlight(code, language)[0], width)


def _highlight(code: str, language: str) -> tuple[list[list[Span]], int]:
    """The lines, and how many of them come before a place where no string or comment is open."""
    if not code:
        return [], 0
    code = code.expandtabs(4).removesuffix("\n")
    plain = code.split("\n")
    lexer = _lexer(language)
    if lexer is None or max(map(len, plain)) > _LONGEST_HIGHLIGHTED_LINE:
        return [[Span(line, "on-tint")] for line in plain], len(plain)
    lines: list[list[Span]] = [[]]
    safe = 0
    for kind, text in lexer.get_tokens(code + "\n"):
        ink = _ink(kind)
        for number, piece in enumerate(text.split("\n")):
            if number:
                if any(is_token_subtype(kind, family) for family in (Text, Comment.Single)) and len(lines) < len(plain):
                    safe = len(lines)
                lines.append([])
            line = lines[-1]
            if line and line[-1].ink == ink:
                line[-1] = Span(line[-1].text + piece, ink)
            elif piece:
                line.append(Span(piece, ink))
    return lines[: len(plain)], safe


def _boxed(lines: list[list[Span]], width: int) -> list[Row]:
    return [
        (Span(" ", "on-tint"), *row, Span(" " * (width - 1 - width_of(row)), "on-tint"))
        for line in lines
        for row in wrap(line, width - 2, at_words=False)
    ]
