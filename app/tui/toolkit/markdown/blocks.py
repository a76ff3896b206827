"""Markdown blocks as rows."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import zip_longest

from markdown_it.token import Token
from markdown_it.tree import SyntaxTreeNode as Node
from rich.cells import cell_len

from chatui.app.markdown import language_of, list_marker, parser
from chatui.app.tui.toolkit.markdown.code import CodeRows, code_rows
from chatui.app.tui.toolkit.markdown.inline import inline_rows, inline_spans
from chatui.app.tui.toolkit.rows import BLANK, Row, Span, paragraph, spread, styled, width_of, wrap

_NARROWEST = 10
COPY_CODE = "copy-code"


def parse_units(text: str) -> list[Node]:
    """Only the blocks are parsed here, not the text in them."""
    tokens: list[Token] = []
    parser.block.parse(text, parser, {}, tokens)
    return units(Node(tokens).children)


def units(nodes: Sequence[Node]) -> list[Node]:
    """The blocks that can be drawn apart from each other: each item of a list is one."""
    return [unit for node in nodes for unit in (node.children if node.type.endswith("_list") else [node])]


def first_line(node: Node) -> int:
    return node.map[0] if node.map else 0


def code_heading(info: str, width: int) -> list[Row]:
    """`info` is all that follows the opening fence."""
    first, *rest = paragraph(info.strip(), max(width - 7, 2), "muted")
    rows = [spread([Span(" ", "muted"), *first], [Span("copy ", "muted", COPY_CODE)], width) if width > 8 else first]
    return [styled(row, "on-tint") for row in (*rows, *(spread([Span(" "), *row], BLANK, width) for row in rest))]


class Blocks:
    """Draws the blocks that were parsed from `lines`."""

    def __init__(self, lines: Sequence[str], growing_code: CodeRows) -> None:
        self._lines = lines
        self._growing_code = growing_code

    def follows_closely(self, node: Node) -> bool:
        """Whether the block goes right under the one before it, as the items of a tight list do."""
        return node.type == "list_item" and bool(self._lines[first_line(node) - 1].strip("> \t"))

    def is_open_fence(self, node: Node) -> bool:
        if node.type != "fence" or not node.map:
            return False
        start, end = node.map
        has_both_fences = end - start == node.content.count("\n") + 2
        ends_with_whole_line = node.content[-1:] in ("", "\n")
        is_last_block = end >= len(self._lines) - 1
        return is_last_block and not (has_both_fences and ends_with_whole_line)

    def rows(self, node: Node, width: int) -> list[Row]:
        match node.type:
            case "heading":
                return inline_rows(_source(node), width, "bold accent" if node.tag in ("h1", "h2") else "bold")
            case "fence" | "code_block":
                draw = self._growing_code.growing if self.is_open_fence(node) else code_rows
                return [*code_heading(node.info, width), *draw(node.content, language_of(node.info), width)]
            case "list_item":
                marker = f"{list_marker(node.info, node.markup, is_empty=not node.children)} "
                return self._nested(node, width, Span(marker, "muted"), Span(" " * len(marker)))
            case "blockquote":
                return self._nested(node, width, Span("│ ", "faint"), Span("│ ", "faint"))
            case "table":
                return _table(node, width)
            case "hr":
                return [(Span("─" * width, "faint"),)]
        return inline_rows(_source(node), width)

    def _nested(self, node: Node, width: int, first: Span, rest: Span) -> list[Row]:
        if width - len(first.text) < _NARROWEST:  # There is no room to indent, so the marker gets a row of its own.
            return [*wrap([first], width), *self._children(node, width)]
        rows = self._children(node, width - len(first.text))
        return [(rest if number else first, *row) for number, row in enumerate(rows or [BLANK])]

    def _children(self, node: Node, width: int) -> list[Row]:
        rows: list[Row] = []
        for unit in units(node.children):
            if rows and not self.follows_closely(unit):
                rows.append(BLANK)
            rows += self.rows(unit, width)
        return rows


def _source(node: Node) -> str:
    """The text of a paragraph, a heading or a table's cell."""
    return node.children[0].content if node.children else ""


def _table(node: Node, width: int) -> list[Row]:
    lines = [line.children for section in node.children for line in section.children]
    cells = [
        [inline_spans(_source(cell), "" if number else "bold") for cell in line] for number, line in enumerate(lines)
    ]
    widths = [max(2, *map(_widest_line, column)) for column in zip(*cells, strict=True)]
    room = width - 2 * (len(widths) - 1)
    if room < 4 * len(widths):  # Too many columns to stand side by side.
        return [row for line in cells for row in wrap([span for cell in line for span in (*cell, Span(" │ "))], width)]
    cap = next(cap for cap in range(width, 0, -1) if sum(min(column, cap) for column in widths) <= room)
    widths = [min(column, cap) for column in widths]
    to_right = ["right" in str(cell.attrs.get("style")) for cell in lines[0]]
    heading, *body = (_table_line(tuple(line), tuple(widths), tuple(to_right)) for line in cells)
    rule = (Span("  ".join("─" * column for column in widths), "faint"),)
    return [*heading, rule, *(row for line in body for row in line)]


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
