"""Reading a server's JSON without trusting its types."""

import re
from typing import TypeVar

T = TypeVar("T")


def field(holder: object, key: str, kind: type[T]) -> T:
    """A member of a JSON object; empty where it is absent or of another type."""
    value = holder.get(key) if isinstance(holder, dict) else None
    return value if isinstance(value, kind) else kind()


def count(holder: object, key: str) -> int:
    """Some servers write a count as a float, or as text."""
    digits = re.fullmatch(r"(\d{1,12})(\.0*)?", str(holder.get(key)) if isinstance(holder, dict) else "")
    return int(digits[1]) if digits else 0
