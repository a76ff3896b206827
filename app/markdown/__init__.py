"""The Markdown parser that the screen and the exports share.

Models write sums, names, paths and formulas without escaping them. So this is CommonMark, except that whatever may be
part of such a text is left as it was written.
"""

from markdown_it import MarkdownIt

from chatui.app.markdown import block_rules, inline_rules, maths

# With these rules on, `Vec<String>`, `&lt;` and `[1]: note` would vanish or change, and images would be fetched.
parser = MarkdownIt("js-default", {"breaks": True, "maxNesting": 60}).disable(["entity", "reference", "image"])
parser.use(block_rules.install).use(inline_rules.install).use(maths.install)


def list_marker(number: str, markup: str, *, is_empty: bool) -> str:
    """An item keeps its own number. A plus, and a sign with nothing after it, may be meant as that sign."""
    return number + markup if number or is_empty or markup == "+" else "•"


def language_of(info: str) -> str:
    """`info` is all that follows a code block's opening fence."""
    return next(iter(info.split()), "")


def code_blocks(text: str) -> list[tuple[str, str]]:
    """The language and the code of each code block."""
    return [
        (token.info.strip(), token.content.removesuffix("\n"))
        for token in parser.parse(text)
        if token.type in ("fence", "code_block")
    ]
