"""Code as lines of Pygments' tokens. Some lexers take quadratic time, so none is given much at once."""

from functools import cache

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Text, _TokenType, is_token_subtype
from pygments.util import ClassNotFound

TokenLine = list[tuple[_TokenType, str]]
_LONGEST_LINE = 1000
_LINES_AT_ONCE = 150


def highlight(code: str, language: str) -> tuple[list[TokenLine], int]:
    """The lines, and how many of them come before a place where no string or comment is open."""
    plain = code.removesuffix("\n").split("\n") if code else []
    lines: list[TokenLine] = []
    while len(plain) - len(lines) > _LINES_AT_ONCE:
        part, safe = _lexed(plain[len(lines) : len(lines) + _LINES_AT_ONCE], language)
        lines += part[: safe if safe > _LINES_AT_ONCE // 10 else None]
    part, safe = _lexed(plain[len(lines) :], language)
    return lines + part, len(lines) + safe


@cache
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, stripnl=False) if language else None
    except ClassNotFound:
        return None


def _lexed(plain: list[str], language: str) -> tuple[list[TokenLine], int]:
    lexer = _lexer(language)
    colourless: list[TokenLine] = [[(Text, line)] for line in plain]
    if lexer is None or not any(plain) or max(map(len, plain)) > _LONGEST_LINE:
        return colourless, len(plain)
    lines: list[TokenLine] = [[]]
    safe = 0
    for kind, text in lexer.get_tokens("\n".join(plain) + "\n"):
        for number, piece in enumerate(text.split("\n")):
            if number:
                if any(is_token_subtype(kind, family) for family in (Text, Comment.Single)) and len(lines) < len(plain):
                    safe = len(lines)
                lines.append([])
            if piece:
                lines[-1].append((kind, piece))
    del lines[len(plain) :]
    is_whole = ["".join(piece for _, piece in line) for line in lines] == plain  # A few lexers drop or change text.
    return (lines, safe) if is_whole else (colourless, len(plain))
