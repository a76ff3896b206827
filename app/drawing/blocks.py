"""Markdown blocks as rows."""

from collections.abc import Iterator, Sequence

from markdown_it.tree import SyntaxTreeNode as Node

from chatui.app.drawing.code import CodeRows, code_rows
from chatui.app.drawing.rows import BLANK, Row, Span, inked, spread, width_of, wrap

_INLINE_INKS = {"strong": "bold", "em": "italic", "s": "strike", "link": "accent underline"}
_NARROWEST = 12
COPY_CODE = "copy-code"


def units(nodes: Sequence[Node]) -> list[Node]:
    """The blocks that can be drawn apart from each other: each item of a list is one."""
    return [unit for node in nodes for unit in (node.children if node.type.endswith("_list") else [node])]


def first_line(node: Node) -> int:
    return node.map[0] if node.map else 0


def code_heading(language: str, width: int) -> Row:
    copy = Span("copy ", "muted", COPY_CODE)
    return inked(spread([Span(f" {language}", "muted")], [copy], width), "on-tint")


def language_of(node: Node) -> str:
    return next(iter(node.info.split()), "")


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
        closed = end - start == node.content.count("\n") + 2 and node.content[-1:] in ("", "\n")
        return end >= len(self._lines) - 1 and not closed

    def rows(self, node: Node, width: int) -> list[Row]:
        match node.type:
            case "heading":
                return wrap(list(_inline(node, "bold accent" if node.tag in ("h1", "h2") else "bold")), width)
            case "fence" | "code_block":
                draw = self._growing_code.growing if self.is_open_fence(node) else code_rows
                return [code_heading(language_of(node), width), *draw(node.content, language_of(node), width)]
            case "list_item":
                marker = f"{node.info}{node.markup} " if node.info else "• "
                return self._nested(node, width, Span(marker, "muted"), Span(" " * len(marker)))
            case "blockquote":
                return self._nested(node, width, Span("│ ", "faint"), Span("│ ", "faint"))
            case "table":
                return _table(node, width)
            case "hr":
                return [(Span("─" * width, "faint"),)]
        return wrap(list(_inline(node, "")), width)

    def _nested(self, node: Node, width: int, first: Span, rest: Span) -> list[Row]:
        if width < _NARROWEST:
            first = rest = Span("")
        rows: list[Row] = []
        for unit in units(node.children):
            if rows and not self.follows_closely(unit):
                rows.append(BLANK)
            rows += self.rows(unit, width - len(first.text))
        return [(rest if number else first, *row) for number, row in enumerate(rows or [BLANK])]


def _inline(node: Node, ink: str) -> Iterator[Span]:
    for child in node.children:
        if child.type == "text":
            yield Span(child.content.expandtabs(4), ink)
        elif child.type == "code_inline":
            yield Span(child.content.expandtabs(4), f"{ink} warn")
        elif child.type.endswith("break"):
            yield Span("\n")
        else:
            yield from _inline(child, f"{ink} {_INLINE_INKS.get(child.type, '')}".strip())
            if child.type == "link" and child.markup != "autolink":
                yield Span(f" ({child.attrs['href']})", "muted")


def _table(node: Node, width: int) -> list[Row]:
    lines = [line.children for section in node.children for line in section.children]
    cells = [[list(_inline(cell, "" if number else "bold")) for cell in line] for number, line in enumerate(lines)]
    widths = [max(2, *map(width_of, column)) for column in zip(*cells, strict=True)]
    room = width - 2 * (len(widths) - 1)
    if room < 4 * len(widths):  # Too many columns to stand side by side.
        return [row for line in cells for row in wrap([span for cell in line for span in (*cell, Span(" │ "))], width)]
    cap = next(cap for cap in range(width, 0, -1) if sum(min(column, cap) for column in widths) <= room)
    widths = [min(column, cap) for column in widths]
    to_right = ["right" in str(cell.attrs.get("style")) for cell in lines[0]]
    rows: list[Row] = []
    for line in cells:
        wrapped = [wrap(cell, column) for cell, column in zip(line, widths, strict=True)]
        for level in range(max(map(len, wrapped))):
            row: Row = BLANK
            for cell, column, right in zip(wrapped, widths, to_right, strict=True):
                part = cell[level] if level < len(cell) else BLANK
                gap = Span(" " * (column - width_of(part)))
                row += (*((gap, *part) if right else (*part, gap)), Span("  "))
            rows.append(row[:-1])
        if line is cells[0]:
            rows.append((Span("  ".join("─" * column for column in widths), "faint"),))
    return rows
