"""Rows of styled text. They are plain tuples, so they are quick to build, to compare and to cache."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

from rich.cells import cell_len, chop_cells, set_cell_size

from chatui.app.safe_text import visible


class _SpanFields(NamedTuple):
    text: str
    style: str
    """Names from `ThemeStyles`, such as "muted italic"."""
    action: str
    """What a click does: by default a command's name and its argument."""


class Span(_SpanFields):
    """Takes untrusted text. Control codes become their symbols here, so that rows are measured as shown."""

    __slots__ = ()

    def __new__(cls, text: str, style: str = "", action: str = "") -> Self:
        return tuple.__new__(cls, (visible(text), style, action))


Row = tuple[Span, ...]
BLANK: Row = ()
DOT = Span(" · ", "faint")


def width_of(row: Iterable[Span]) -> int:
    return sum(cell_len(span.text) for span in row)


def styled(row: Iterable[Span], style: str, action: str = "") -> Row:
    """`row` with `style` beneath its own, and `action` where it has none."""
    return tuple(Span(span.text, f"{style} {span.style}", span.action or action) for span in row)


def joined(spans: Iterable[Span], separator: Span = DOT) -> Row:
    """The spans that have text, with `separator` between them."""
    return tuple(part for span in spans if span.text for part in (separator, span))[1:]


def clipped(row: Sequence[Span], width: int) -> Row:
    """`row`, ending in an ellipsis if it is wider than `width`."""
    if width_of(row) <= width:
        return tuple(row)
    kept: list[Span] = []
    for span in row:
        if (length := cell_len(span.text)) >= width:
            return (*kept, span._replace(text=set_cell_size(span.text, width - 1) + "…")) if width > 0 else ()
        kept.append(span)
        width -= length
    return tuple(kept)


def spread(left: Sequence[Span], right: Sequence[Span], width: int) -> Row:
    """One row of exactly `width` cells with `left` and `right` at its ends. `left` gives way first."""
    right = clipped(right, width)
    room = width - width_of(right)
    left = clipped(left, room - 1 if right else room)
    return (*left, Span(" " * (room - width_of(left))), *right)


def centred(row: Sequence[Span], width: int) -> Row:
    row = clipped(row, width)
    return (Span(" " * ((width - width_of(row)) // 2)), *row)


def bar(share: float, width: int) -> str:
    """A bar that fills `share` of `width` cells; anything above zero shows."""
    filled = "▇" * round(min(share, 1) * width)
    if share > 0 and not filled:
        filled = "▏"
    return filled.ljust(width)


def gauge(share: float, width: int, style: str = "accent") -> Row:
    filled = round(min(max(share, 0), 1) * width)
    return Span("━" * filled, style), Span("─" * (width - filled), "faint")


def paragraph(text: str, width: int, style: str = "") -> list[Row]:
    """Plain text, wrapped at words."""
    return wrap([Span(text.expandtabs(4), style)], width)


def wrap(spans: Sequence[Span], width: int, *, at_words: bool = True) -> list[Row]:
    rows: list[Row] = []
    index = span_start = 0
    for start, end in _lines("".join(span.text for span in spans), max(width, 2), at_words):
        row = []
        while index < len(spans) and span_start < end:
            text, style, action = spans[index]
            if piece := text[max(start - span_start, 0) : end - span_start]:
                row.append(Span(piece, style, action))
            if span_start + len(text) > end:
                break
            span_start += len(text)
            index += 1
        rows.append(tuple(row))
    return rows


def _lines(text: str, width: int, at_words: bool) -> Iterator[tuple[int, int]]:
    """The start and the end of each wrapped line."""
    start = 0
    for line in text.split("\n"):
        stop = start + len(line)
        is_ascii = line.isascii()
        while True:
            fitting = width
            if not is_ascii:
                pieces = chop_cells(text[start : min(stop, start + 2 * width)], width)
                fitting = len(pieces[0]) if pieces else 0
            end = start + max(fitting, 1)
            if end >= stop:
                break
            # Wide scripts break between any two characters.
            space = text.rfind(" ", start + 1, end + 1) if at_words and cell_len(text[end]) < 2 else -1
            yield start, space if space > 0 else end
            start = space + 1 if space > 0 else end
        yield start, stop
        start = stop + 1
