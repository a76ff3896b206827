"""Keeps text from users and models from acting on the terminal.

Text is stored and sent as it was written. It is made harmless where it leaves chatui: `SafeStream` for a command's
output, and `tui.toolkit.safe_filter` for the app's screen.
"""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, TextIO, cast

_PICTURES = {code: chr(0x2400 + code) for code in range(0x20) if chr(code) not in "\n\t"} | {0x7F: "␡"}
_ESCAPED = {code: f"\\x{code:02x}" for code in range(0x80, 0xA0)}
# Line and paragraph separators, and the codes that reorder what follows them on the line, which can disguise code.
_LAYOUT_CODES = {code: f"\\u{code:04x}" for code in (*range(0x2028, 0x202F), *range(0x2066, 0x206A))}
SYMBOLS = _PICTURES | _ESCAPED | _LAYOUT_CODES
_VISIBLE = SYMBOLS | dict.fromkeys(range(0xD800, 0xE000), "\ufffd")


def visible(text: str) -> str:
    """`text` with its control codes written as symbols. Line ends and tabs stay."""
    return text if text.isprintable() else text.replace("\r\n", "\n").translate(_VISIBLE)


def one_line(text: str, limit: int = 200) -> str:
    """`text` as a single safe line of at most `limit` characters."""
    line = " ".join(visible(text.lstrip()[: limit * 8]).split())
    return line if len(line) <= limit else line[: limit - 1].rstrip() + "…"


class SafeStream:
    """A text stream that shows control codes as symbols. `raw` is the wrapped stream, for chatui's own codes."""

    def __init__(self, stream: "TextIO | SafeStream") -> None:
        self.raw: TextIO = stream.raw if isinstance(stream, SafeStream) else stream

    def write(self, text: str) -> int:
        if not isinstance(text, str):  # This is how click tells a text stream from a binary one.
            raise TypeError("This stream takes text.")
        self.raw.write(visible(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.raw, name)


@contextmanager
def safe_output() -> Iterator[None]:
    """Guards stderr, and stdout if it is a terminal: a file or a pipe gets a result unchanged."""
    if not (sys.stdout and sys.stderr):  # One of them is closed.
        nowhere = Path(os.devnull).open("w")  # noqa: SIM115
        sys.stdout, sys.stderr = sys.stdout or nowhere, sys.stderr or nowhere
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    stdout = cast(TextIO, SafeStream(sys.stdout)) if sys.stdout.isatty() else sys.stdout
    with redirect_stdout(stdout), redirect_stderr(cast(TextIO, SafeStream(sys.stderr))):
        yield
