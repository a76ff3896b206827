"""Text that grows at its end. What can no longer change is laid out once, so late tokens cost what early ones do."""

from chatui.app.markdown import language_of
from chatui.app.safe_text import visible
from chatui.app.tui.toolkit.markdown.blocks import Blocks, code_heading, first_line, parse_units
from chatui.app.tui.toolkit.markdown.code import CodeRows, box_width
from chatui.app.tui.toolkit.rows import BLANK, Row, paragraph


class PlainRows:
    def __init__(self, width: int, style: str = "") -> None:
        self._width = width
        self._style = style
        self._settled = ""
        self._rows: list[Row] = []

    def update(self, text: str) -> list[Row]:
        if not text.startswith(self._settled):
            self._settled, self._rows = "", []
        lines, newline, tail = text[len(self._settled) :].rpartition("\n")
        if newline:
            self._rows += paragraph(lines + newline, self._width, self._style)[:-1]
            self._settled += lines + newline
        return self._rows + paragraph(tail, self._width, self._style)


class MarkdownRows:
    def __init__(self, width: int, widest: int = 0) -> None:
        """Code and tables may take up to `widest` cells."""
        self._width, self._extra = width, max(widest - width, 0)
        self._code = CodeRows()
        self._reset()

    def _reset(self) -> None:
        self._settled = ""
        self._rows: list[Row] = []
        self._open_fence: tuple[str, str, str] | None = None

    def update(self, text: str) -> list[Row]:
        if not text.startswith(self._settled):
            self._reset()
        tail = text[len(self._settled) :]
        return self._more_code(tail) or self._parse(tail)

    def _more_code(self, tail: str) -> list[Row]:
        """While nothing can have closed a code block, its text needs no parsing."""
        if self._open_fence is None:
            return []
        opening, fence, info = self._open_fence
        code = tail[len(opening) :]
        if not tail.startswith(opening) or fence in code:
            return []
        width = box_width(code := visible(code), self._width, self._width + self._extra)
        return [*self._rows, *code_heading(info, width), *self._code.growing(code, language_of(info), width)]

    def _parse(self, tail: str) -> list[Row]:
        shown = visible(tail)
        lines = shown.split("\n")
        blocks = Blocks(lines, self._code, self._extra)
        nodes = parse_units(shown)
        rows: list[Row] = []
        settled_line = settled_rows = 0
        for number, node in enumerate(nodes):
            if number and not blocks.follows_closely(node):
                rows.append(BLANK)
            # Until its first line is whole, a block may still turn out to be part of the one before it.
            if number and first_line(node) < len(lines) - 1:
                settled_line, settled_rows = first_line(node), len(rows)
            rows += blocks.rows(node, self._width)
        *settled, rest = tail.split("\n", settled_line)
        self._settled += "".join(line + "\n" for line in settled)
        self._rows += rows[:settled_rows]
        self._open_fence = None
        if nodes and blocks.is_open_fence(last := nodes[-1]) and first_line(last) == settled_line:
            opening, newline, _ = rest.partition("\n")
            if newline and opening.startswith(last.markup):
                self._open_fence = opening + newline, last.markup, last.info
        return self._rows + rows[settled_rows:]
