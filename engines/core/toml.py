"""Reading TOML, without the two inputs that Python's reader handles badly."""

import re
import tomllib
from typing import Any

_MOST_KEY_PARTS = 16
_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_DOTTED = re.compile(rf"(?P<parts>{_PART}(?:[ \t]*+\.[ \t]*+{_PART})*+)[ \t]*+(?P<end>[=\]])?")


def parse_toml(text: str) -> dict[str, Any]:
    """Raises `ValueError` with the cause."""
    for found in _DOTTED.finditer(text):  # tomllib's memory grows with the square of a key's parts.
        if found["end"] and (parts := len(re.findall(_PART, found["parts"]))) > _MOST_KEY_PARTS:
            line = text.count("\n", 0, found.start()) + 1
            raise ValueError(f"the key in line {line} has {parts:,} dotted parts")
    try:
        document = tomllib.loads(text)
        repr(document)  # Python prints no number of thousands of digits, so no later message could name it.
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except tomllib.TOMLDecodeError:
        raise
    except ValueError:
        number = re.search(r"[\da-fA-F_]{3000}", text)
        line = text.count("\n", 0, number.start() if number else 0) + 1
        raise ValueError(f"the number in line {line} has thousands of digits") from None
    return document
