r"""Finding formulas in `$…$`, `$$…$$`, `\(…\)` and `\[…\]`, and telling them from prices and shell variables."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

from chatui.app.markdown.block_rules import line_text
from chatui.app.markdown.inline_rules import is_word

LONGEST = 2000
_FORMULA = re.compile(
    rf"\$\$(?P<display>(?:\\.|[^$`\\]){{1,{LONGEST}}}+)\$\$(?!\$)"
    rf"|\$(?P<dollar>(?:\\[^\n]|[^$`\\\n]){{1,{LONGEST}}}+)\$(?!\$)"
    rf"|\\\((?P<round>(?:\\[^()]|[^`\\]){{1,{LONGEST}}}+)\\\)"
    rf"|\\\[(?P<square>(?:\\[^\[\]]|[^`\\]){{1,{LONGEST}}}+)\\\]",
    re.DOTALL,
)
_BLOCK_ENDS = {"$$": "$$", "\\[": "\\]"}
_NOTATION = re.compile(r"\\[A-Za-z,;{ ]|[\^_=<>]")
_SPELLED_OUT = re.compile(r"\\(?:text\w*|math\w+|operatorname|begin|end|mbox)\*?\s*\{[^{}]*\}|\\[A-Za-z]+")
_PROSE = re.compile(r"[A-Za-z]{4}|\b(?:and|or|to|for|the|is|per|vs)\b|[\u3000-\u9fff\uac00-\ud7af]|\*\*")
_PRICE_THEN_WORD = re.compile(r"[\d.,]+[kKM]?[,;:)]?\s+[^\W\d_]{2}")
_UNFINISHED = re.compile(r"(?<![\^_\\])[-+*/:=(\[,;\"|&]$")


def install(parser: MarkdownIt) -> None:
    parser.inline.ruler.before("escape", "maths", _formula)
    parser.block.ruler.before("table", "maths", _formula_lines, {"alt": ["paragraph", "blockquote", "list"]})


def _formula(state: StateInline, silent: bool) -> bool:
    """A `maths` token holds Unicode; a `maths_source` token holds LaTeX that could not be converted."""
    found = _FORMULA.match(state.src, state.pos, state.posMax)
    if not found or not _is_formula(found):
        return False
    if not silent:
        from chatui.app.markdown.latex import as_unicode

        text = as_unicode(found[str(found.lastgroup)])
        state.push("maths" if text else "maths_source", "", 0).content = text or found[0]
    state.pos = found.end()
    return True


def _is_formula(found: re.Match[str]) -> bool:
    kind = str(found.lastgroup)
    text, body = found.string, found[kind]
    before, after = text[max(found.start() - 2, 0) : found.start()], text[found.end() : found.end() + 1]
    has_notation, has_prose = bool(_NOTATION.search(body)), bool(_PROSE.search(_SPELLED_OUT.sub(" ", body)))
    if not body.strip() or (has_prose and not has_notation):
        return False
    if kind in ("round", "square"):  # In a pattern, these are escaped brackets.
        is_in_pattern = is_word(before[-1:]) or before.endswith(("/", "^", "\\"))
        is_reference = kind == "square" and body.isalnum()
        return not (is_in_pattern or is_reference)
    if is_word(before[-1:]) or is_word(after) or before.endswith("$"):
        return False
    if kind == "display":
        return True
    if _PRICE_THEN_WORD.match(body.strip()) or (_UNFINISHED.search(body.strip()) and body.count("|") != 2):
        return False
    if body[0].isspace() or body[-1].isspace():
        is_padded = body[0].isspace() and body[-1].isspace() and not before.strip().isdigit()
        return is_padded and (has_notation or (len(body.strip()) == 1 and body.strip().isalpha()))
    return after not in ("(", "{")


def _formula_lines(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    """A displayed formula is one paragraph, though its lines may begin with `+`, `-` or `=`."""
    text = line_text(state, line)
    closing = _BLOCK_ENDS.get(text[:2])
    if not closing or closing in text[2:] or state.is_code_block(line):
        return False
    if silent:
        return state.parentType != "paragraph" or not _is_inside_formula(state, line)
    last = line
    while last + 1 < end and not state.isEmpty(last + 1) and not line_text(state, last + 1).startswith("```"):
        if state.sCount[last + 1] < state.blkIndent and state.sCount[line] >= state.blkIndent:
            break
        last += 1
        if closing in line_text(state, last):
            break
    state.line = last + 1
    state.push("paragraph_open", "p", 1).map = [line, state.line]
    inline = state.push("inline", "", 0)
    inline.content = state.getLines(line, state.line, state.blkIndent, False).strip()
    inline.map, inline.children = [line, state.line], []
    state.push("paragraph_close", "p", -1)
    return True


def _is_inside_formula(state: StateBlock, line: int) -> bool:
    """Whether this line's `$$` closes one that the paragraph above it opened."""
    above = "".join(line_text(state, earlier) for earlier in range(state.line, line))
    return line_text(state, line).startswith("$$") and above.count("$$") % 2 == 1
