"""The one reading of Markdown that the screen and the exports share."""

from markdown_it import MarkdownIt

# With these rules on, `Vec<String>`, `&lt;` and `[1]: note` would vanish or change, and images would be fetched.
parser = MarkdownIt("js-default", {"breaks": True, "maxNesting": 40}).disable(["entity", "reference", "image"])


def code_blocks(text: str) -> list[tuple[str, str]]:
    """The language and the code of each code block."""
    return [
        (token.info.strip(), token.content.removesuffix("\n"))
        for token in parser.parse(text)
        if token.type in ("fence", "code_block")
    ]
