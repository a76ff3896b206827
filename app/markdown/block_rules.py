"""markdown-it's block rules, restricted so that they never drop a table's cells, deep text or a sign."""

import re
from collections.abc import Callable

from markdown_it import MarkdownIt, rules_block
from markdown_it.rules_block import StateBlock

Rule = Callable[[StateBlock, int, int, bool], bool]
DEEPEST = 32
"""markdown-it drops whatever is nested too deeply. From this level on, markers are text."""
_NUMBER = re.compile(r"[\d.,]*\d")
_SIGNED_NUMBER = re.compile(r"[-+*] +[\d.,]*\d")
_COMPARISON_OR_PROMPT = re.compile(r">[=\d]|>>>(?!>)")
_CODE = r"(?<!`)(?P<ticks>`+)(?!`).+?(?<!`)(?P=ticks)(?!`)"
_PLAIN_PIPE = re.compile(r"\\\||(?P<pipe>\|)")
_FREE_PIPE = re.compile(rf"{_CODE}|\$(?![\s\d])[^$]+(?<!\s)\$|\\\(.+?\\\)|\\\||(?P<pipe>\|)")
_CELL_MARKUP = re.compile(rf"{_CODE}|(?P<maths>\$[^$]+\$|\\\(.+?\\\))|(?P<br><br ?/?>)|\\\|", re.IGNORECASE)


def install(parser: MarkdownIt) -> None:
    rules: dict[str, tuple[Rule, list[str]]] = {
        "table": (_table, ["paragraph"]),
        "blockquote": (_blockquote, ["paragraph", "blockquote", "list"]),
        "list": (_list, ["paragraph", "blockquote"]),
        "heading": (_heading, ["paragraph", "blockquote"]),
        "lheading": (_underlined_heading, []),
    }
    for name, (rule, interrupts) in rules.items():
        parser.block.ruler.at(name, rule, {"alt": interrupts})


def line_text(state: StateBlock, line: int) -> str:
    """Without the markers and the indentation of the blocks around it."""
    return state.src[state.bMarks[line] + state.tShift[line] : state.eMarks[line]].rstrip()


def _blockquote(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    if state.level >= DEEPEST or _COMPARISON_OR_PROMPT.match(state.src, state.bMarks[line] + state.tShift[line]):
        return False
    return rules_block.blockquote(state, line, end, silent)


def _list(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    if state.level >= DEEPEST or (silent and _continues_a_sum(state, line)):
        return False
    return rules_block.list_block(state, line, end, silent)


def _continues_a_sum(state: StateBlock, line: int) -> bool:
    """As `- 30` does under `42`."""
    for above in range(line, max(line - 20, 0), -1):
        if not _SIGNED_NUMBER.fullmatch(line_text(state, above)):
            return False
        if _NUMBER.fullmatch(line_text(state, above - 1)):
            return state.listIndent < 0
    return False


def _heading(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    """Hashes at the end are text, unless they mirror those at the start."""
    if not rules_block.heading(state, line, end, silent):
        return False
    if not silent:
        marker, text = state.tokens[-1].markup, line_text(state, line)
        if not text.endswith(f" {marker}") or len(marker) == 1:
            state.tokens[-2].content = text.removeprefix(marker).strip()
    return True


def _underlined_heading(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    """Only words over three or more `=` or `-`. A lone `=` is part of a formula, and a rule under numbers of a sum."""
    is_underlined = line + 1 < end and re.fullmatch(r"={3,}|-{3,}", line_text(state, line + 1))
    if not is_underlined or not any(map(str.isalpha, line_text(state, line))):
        return False
    return rules_block.lheading(state, line, min(line + 2, end), silent)


def _table(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    """Each row is split again, as markdown-it drops the cells that the heading has no column for."""
    first = len(state.tokens)
    if line + 1 >= end or "|" not in line_text(state, line + 1):  # A plain rule under `|x|` makes no table.
        return False
    if not rules_block.table(state, line, end, silent):
        return False
    rows: dict[int, list[int]] = {}
    for index, token in enumerate(state.tokens[first:], first):
        if token.type == "inline" and token.map:
            rows.setdefault(token.map[0], []).append(index)
    for row, places in rows.items():
        for index, cell in zip(places, _cells(line_text(state, row), len(places)), strict=True):
            state.tokens[index].content = _CELL_MARKUP.sub(_in_cell, cell.strip())
    return True


def _cells(row: str, columns: int) -> list[str]:
    """A pipe in code or in a formula does not split cells, unless the row needs it. Surplus cells join the last."""
    cells = _split(row, _FREE_PIPE)
    if len(cells) < columns:
        cells = _split(row, _PLAIN_PIPE)
    cells[columns - 1 :] = ["|".join(cells[columns - 1 :])]
    return cells + [""] * (columns - len(cells))


def _split(row: str, pattern: re.Pattern[str]) -> list[str]:
    cuts = [found.start() for found in pattern.finditer(row) if found["pipe"]]
    cells = [row[start + 1 : end] for start, end in zip([-1, *cuts], [*cuts, len(row)], strict=True)]
    first = 0 if cells[0] else 1  # The pipes at a row's ends are optional.
    stop = None if cells[-1] else -1
    return cells[first:stop]


def _in_cell(found: re.Match[str]) -> str:
    if found["br"]:
        return "\n"
    return found[0] if found["maths"] and "<br" not in found[0] else found[0].replace("\\|", "|")
