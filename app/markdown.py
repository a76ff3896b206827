"""The one reading of Markdown that the screen and the exports share."""

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline


def _line_break(state: StateInline, silent: bool) -> bool:
    """Unlike Markdown's own rule, this keeps the next line's indentation: small models write code without a fence."""
    if state.src[state.pos] != "\n":
        return False
    if not silent:
        state.push("softbreak", "br", 0)
    state.pos += 1
    return True


# With these rules on, `Vec<String>`, `&lt;` and `[1]: note` would vanish or change, and images would be fetched.
parser = MarkdownIt("js-default", {"breaks": True, "maxNesting": 40}).disable(["entity", "reference", "image"])
parser.inline.ruler.at("newline", _line_break)


def code_blocks(text: str) -> list[tuple[str, str]]:
    """The language and the code of each code block."""
    return [
        (token.info.strip(), token.content.removesuffix("\n"))
        for token in parser.parse(text)
        if token.type in ("fence", "code_block")
    ]
