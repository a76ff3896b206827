"""Parses TOML, and rejects what tomllib handles badly: very long dotted keys, deep nesting and huge numbers."""

import re
import tomllib
from typing import Any

_MAX_KEY_PARTS = 16
_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_DOTTED = re.compile(rf"(?P<parts>{_PART}(?:[ \t]*+\.[ \t]*+{_PART})*+)[ \t]*+(?P<end>[=\]])?")


def parse_toml(text: str) -> dict[str, Any]:
    """Raises `ValueError` with the cause."""
    for found in _DOTTED.finditer(text):  # tomllib's memory grows with the square of a key's parts.
        if found["end"] and (parts := len(re.findall(_PART, found["parts"]))) > _MAX_KEY_PARTS:
            line = text.count("\n", 0, found.start()) + 1
            raise ValueError(f"the key in line {line} has {parts:,} dotted parts")
    try:
        document = tomllib.loads(text)
        repr(document)  # Raises for an integer too long to print, which would break a later error message.
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except tomllib.TOMLDecodeError:
        raise
    except ValueError:
        number = re.search(r"[\da-fA-F_]{3000}", text)
        line = text.count("\n", 0, number.start() if number else 0) + 1
        raise ValueError(f"the number in line {line} has thousands of digits") from None
    return document
