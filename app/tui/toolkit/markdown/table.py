"""A Markdown table as rows: in columns, or as records where those would be too narrow to read."""

from functools import lru_cache
from itertools import zip_longest

from markdown_it.tree import SyntaxTreeNode as Node
from rich.cells import cell_len

from chatui.app.tui.toolkit.markdown.inline import inline_source, inline_spans
from chatui.app.tui.toolkit.rows import BLANK, Row, Span, width_of, wrap

_NARROWEST_COLUMN = 12


def table_rows(node: Node, width: int, text_width: int) -> list[Row]:
    lines = [line.children for section in node.children for line in section.children]
    cells = [
        [inline_spans(inline_source(cell), "" if number else "bold") for cell in line]
        for number, line in enumerate(lines)
    ]
    widths = [max(2, *map(_widest_line, column)) for column in zip(*cells, strict=True)]
    room = width - 2 * (len(widths) - 1)
    if sum(min(column, _NARROWEST_COLUMN) for column in widths) > room:
        return _records(cells, text_width)
    cap = next(cap for cap in range(width, 0, -1) if sum(min(column, cap) for column in widths) <= room)
    widths = [min(column, cap) for column in widths]
    to_right = ["right" in str(cell.attrs.get("style")) for cell in lines[0]]
    heading, *body = (_table_line(tuple(line), tuple(widths), tuple(to_right)) for line in cells)
    rule = (Span("  ".join("─" * column for column in widths), "faint"),)
    return [*heading, rule, *(row for line in body for row in line)]


def _records(cells: list[list[Row]], width: int) -> list[Row]:
    """Each line of the table as a block of its own, with a row for each column."""
    names, *body = cells
    if not body:
        return [row for name in names for row in wrap(name, width)]
    label_width = max(min(max(map(_widest_line, names)), width // 3), 2)
    rows: list[Row] = []
    for line in body:
        rows.append((Span("─" * width, "faint"),))
        for name, cell in zip(names, line, strict=True):
            if width < 2 * _NARROWEST_COLUMN:
                rows += [*wrap(name, width), *wrap(cell, width)]
            else:
                rows += _table_line((name, cell), (label_width, width - label_width - 2), (False, False))
    return rows


def _widest_line(cell: Row) -> int:
    return max(map(cell_len, "".join(span.text for span in cell).split("\n")))


@lru_cache(1024)
def _table_line(cells: tuple[Row, ...], widths: tuple[int, ...], to_right: tuple[bool, ...]) -> list[Row]:
    wrapped = [wrap(cell, column) for cell, column in zip(cells, widths, strict=True)]
    rows = []
    for parts in zip_longest(*wrapped, fillvalue=BLANK):
        row: Row = BLANK
        for part, column, right in zip(parts, widths, to_right, strict=True):
            gap = Span(" " * (column - width_of(part)))
            row += (*((gap, *part) if right else (*part, gap)), Span("  "))
        rows.append(row[:-1])
    return rows
