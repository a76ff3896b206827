"""Markdown blocks as rows."""

from collections.abc import Sequence

from markdown_it.token import Token
from markdown_it.tree import SyntaxTreeNode as Node

from chatui.app.markdown import language_of, list_marker, parser
from chatui.app.tui.toolkit.markdown import COPY_CODE, SAVE_CODE
from chatui.app.tui.toolkit.markdown.code import CodeRows, box_width, code_rows
from chatui.app.tui.toolkit.markdown.inline import inline_rows, inline_source
from chatui.app.tui.toolkit.markdown.table import table_rows
from chatui.app.tui.toolkit.rows import BLANK, Row, Span, paragraph, spread, styled, width_of, wrap

_NARROWEST = 10
# A speaker's name is bold in the accent colour. These differ from it without colours too.
_HEADINGS = {"h1": "second bold underline", "h2": "bold underline"}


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
    buttons = [Span("save", "muted", SAVE_CODE), Span("  ")] * (width >= 30) + [Span("copy ", "muted", COPY_CODE)]
    first, *rest = paragraph(info.strip(), max(width - 2 - width_of(buttons), 2), "muted")
    rows = [spread([Span(" ", "muted"), *first], buttons, width) if width > 8 else first]
    return [styled(row, "on-tint") for row in (*rows, *(spread([Span(" "), *row], BLANK, width) for row in rest))]


class Blocks:
    """Draws the blocks that were parsed from `lines`."""

    def __init__(self, lines: Sequence[str], growing_code: CodeRows, extra_width: int) -> None:
        self._extra_width = extra_width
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
                return inline_rows(inline_source(node), width, _HEADINGS.get(node.tag, "bold italic"))
            case "fence" | "code_block":
                draw = self._growing_code.growing if self.is_open_fence(node) else code_rows
                width = box_width(node.content, width, width + self._extra_width)
                return [*code_heading(node.info, width), *draw(node.content, language_of(node.info), width)]
            case "list_item":
                marker = f"{list_marker(node.info, node.markup, is_empty=not node.children)} "
                return self._nested(node, width, Span(marker, "muted"), Span(" " * len(marker)))
            case "blockquote":
                return self._nested(node, width, Span("│ ", "faint"), Span("│ ", "faint"))
            case "table":
                return table_rows(node, width + self._extra_width, width)
            case "hr":
                return [(Span("─" * width, "faint"),)]
        return inline_rows(inline_source(node), width)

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
