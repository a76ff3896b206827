"""Keeps text from users and models from acting on the terminal."""

_PICTURES = {code: chr(0x2400 + code) for code in range(0x20) if chr(code) not in "\n\t"} | {0x7F: "␡"}
_ESCAPED = {code: f"\\x{code:02x}" for code in range(0x80, 0xA0)}
# These reorder what follows them on the line, which can disguise code.
_BIDI_OVERRIDES = {code: f"\\u{code:04x}" for code in (*range(0x202A, 0x202F), *range(0x2066, 0x206A))}
_SURROGATES = dict.fromkeys(range(0xD800, 0xE000), "\ufffd")
_VISIBLE = _PICTURES | _ESCAPED | _BIDI_OVERRIDES | _SURROGATES | {0x0D: "", 0x2028: " ", 0x2029: " "}


def visible(text: str) -> str:
    """`text` with its control codes written as symbols. Line feeds and tabs stay."""
    return text if text.isprintable() else text.translate(_VISIBLE)


def one_line(text: str, limit: int = 200) -> str:
    """`text` as a single safe line of at most `limit` characters."""
    line = " ".join(visible(text.lstrip()[: limit * 8]).split())
    return line if len(line) <= limit else line[: limit - 1].rstrip() + "…"
