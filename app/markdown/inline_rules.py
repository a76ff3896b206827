"""markdown-it's inline rules, restricted so that they never drop a part of a sum, a name or a path."""

import re
import unicodedata

from markdown_it import MarkdownIt, rules_inline
from markdown_it.rules_inline import StateInline

_UNDERSCORED = re.compile(r"(_{1,3})(?=[^\s_])([^_]{1,2000})(?<=\S)\1(?![\w(]|[./\\]\w)")
_MORE_OF_A_PATH = re.compile(r"[./\\]\w")
_REST_OF_A_GLOB = re.compile(r"/(?:[^\s*]*/)?\*")
_WORD_BEFORE = re.compile(r"\S*$")
_WEB_ADDRESS = r"(?:(?:https?|ftp)://|mailto:)[^\s<>\\]+"
_LINK = re.compile(rf"\[.*\S.*\]\(({_WEB_ADDRESS})\)", re.DOTALL | re.IGNORECASE)
_AUTOLINK = re.compile(rf"<({_WEB_ADDRESS})>", re.IGNORECASE)
_ESCAPABLE = "*_`$#~>"
_LOOK_BACK = 300


def install(parser: MarkdownIt) -> None:
    rules = {
        "newline": _line_break,
        "escape": _escape,
        "emphasis": _emphasis,
        "strikethrough": _strikethrough,
        "link": _link,
        "autolink": _autolink,
    }
    for name, rule in rules.items():
        parser.inline.ruler.at(name, rule)


def is_word(character: str) -> bool:
    """Chinese, Japanese and Korean put no space beside markup, so their letters do not count."""
    return character.isalnum() and not _is_wide(character)


def _is_wide(character: str) -> bool:
    return bool(character) and unicodedata.east_asian_width(character) in "WF"


def _line_break(state: StateInline, silent: bool) -> bool:
    """Unlike Markdown's own rule, this keeps the next line's indentation: small models write code without a fence."""
    if state.src[state.pos] != "\n":
        return False
    if not silent:
        state.push("softbreak", "br", 0)
    state.pos += 1
    return True


def _escape(state: StateInline, silent: bool) -> bool:
    """A backslash still switches markup off. It is removed only where it cannot be part of a path or a pattern."""
    text, at = state.src, state.pos
    pair = text[at : min(at + 2, state.posMax)]
    if len(pair) < 2 or pair[0] != "\\" or pair[1] not in _ESCAPABLE + "\\[]":
        return False
    if not silent:
        state.push("text", "", 0).content = pair[1] if _only_escapes(text, at) else pair
    state.pos += 2
    return True


def _only_escapes(text: str, at: int) -> bool:
    pair, earlier = text[at : at + 2], text[max(at - _LOOK_BACK, 0) : at]
    word = _WORD_BEFORE.findall(earlier)[0].replace(pair, "")
    if pair[1] not in _ESCAPABLE or "\\" in word or _MORE_OF_A_PATH.match(text, at + 2):
        return False
    if pair == "\\$":
        return text[at + 2 : at + 3].isdigit()
    closes_a_pair = re.search(rf"(?<!\S){re.escape(pair)}\S", earlier)
    return not word.strip("(\"'") or bool(closes_a_pair)


def _emphasis(state: StateInline, silent: bool) -> bool:
    start = state.pos
    if not rules_inline.emphasis.tokenize(state, silent):
        return False
    decide = _stars if state.src[start] == "*" else _underscores
    opens, closes = decide(state.src, start, state.pos)
    for delimiter in state.delimiters[start - state.pos :]:
        delimiter.open, delimiter.close = opens, closes
    return True


def _stars(text: str, start: int, end: int) -> tuple[bool, bool]:
    """Whether this run may open and close. Between two operands it is a product or a power, and in a path a glob."""
    before, after = text[start - 1 : start] or " ", text[end : end + 1] or " "
    is_single = end - start == 1
    follows_operand = before in ")]}^%°" or (before.isalnum() if is_single else is_word(before))
    follows_path = before in "/\\._" and text[start - 2 : start] != "*/"
    is_spaced_product = after.isdigit() and text[max(start - 2, 0) : start].strip().isdigit()
    is_glob = after in "./\\,)" if is_single else bool(_REST_OF_A_GLOB.match(text, end))
    opens = not (after.isspace() or follows_operand or follows_path or is_glob or (is_single and is_spaced_product))
    if is_single:
        has_operand = is_word(after) or after in "([{√" or bool(_MORE_OF_A_PATH.match(text, end))
    else:
        has_operand = (after.isdigit() and follows_operand) or (before == "," and is_word(after))
    closes = not (before.isspace() or before in "([{^" or has_operand)
    return opens, closes


def _underscores(text: str, start: int, end: int) -> tuple[bool, bool]:
    """`__init__` and `_x_.py` are names."""
    before, after = text[start - 1 : start] or " ", text[end : end + 1] or " "
    span = _UNDERSCORED.match(text, start)
    is_phrase = span is not None and (end - start == 1 or " " in span[2])
    return is_phrase and (before.isspace() or before in "(\"'“*~"), not (before.isspace() or after.isalnum())


def _strikethrough(state: StateInline, silent: bool) -> bool:
    start, count = state.pos, len(state.delimiters)
    if not rules_inline.strikethrough.tokenize(state, silent):
        return False
    for delimiter in state.delimiters[count:]:
        delimiter.open &= state.pos - start == 2 and not is_word(state.src[start - 1 : start])
    return True


def _link(state: StateInline, silent: bool) -> bool:
    """Only to a web address: `handlers[0](event)` is code, and a page would hide a title or a path."""
    start, count = state.pos, len(state.tokens)
    if state.src[start] != "[" or not rules_inline.link(state, True):
        state.pos = start
        return False
    found, state.pos = _LINK.fullmatch(state.src, start, state.pos), start
    if not found or not rules_inline.link(state, silent):
        return False
    if len(state.tokens) > count:
        state.tokens[-1].meta["address"] = found[1]
    return True


def _autolink(state: StateInline, silent: bool) -> bool:
    """Only of a web address: `<std::string>` has the form of one too."""
    found = _AUTOLINK.match(state.src, state.pos, state.posMax)
    if not found or not rules_inline.autolink(state, silent):
        return False
    if not silent:
        state.tokens[-2].content = found[1]
    return True
