"""A config that checks each value as it is read, and knows which options were never read."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from chatui.engines.core.files import damaged

LARGEST_COUNT = 1 << 30
# Configs are full of leftovers from training, so only names like these are taken to change the maths.
_MATHS = re.compile(r"softcap|clip|multiplier|alibi|sink|rope|rotary|window|expert|_bias|bidirect|qk_|scal(e|ing|ar)")
_HARMLESS = re.compile(r"^_|init|loss|token_id|^max_window_layers$")


class Config:
    """A null counts as an absent key, except that it does not bring back the family's default."""

    def __init__(self, values: Mapping[str, Any], origin: Path, obstacles: list[str] | None = None) -> None:
        self.values, self.origin = values, origin
        self.obstacles = [] if obstacles is None else obstacles
        self._read: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return default if self.values.get(key) is None else self.values[key]

    def count(self, key: str, default: int | None = None, most: int = LARGEST_COUNT) -> int:
        """Zero is allowed only where it is the default."""
        value = self.get(key, default)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        least = int(default != 0)
        self.require(type(value) is int and least <= value <= most, key, f"a whole number from {least} to {most:,}")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        self.require(_is_positive(value) or value == default == 0, key, "a positive number")
        return float(value)

    def numbers(self, key: str, length: int) -> list[float]:
        values = self.get(key)
        valid = isinstance(values, list) and len(values) == length and all(map(_is_positive, values))
        self.require(valid, key, f"a list of {length} positive numbers")
        return list(values)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        self.require(value in (True, False), key, "true or false")
        return bool(value)

    def items(self, key: str, default: list[Any], length: int = 0) -> list[Any]:
        """A list; with `length`, its first entries, one for each layer."""
        values = self.get(key, default)
        valid = isinstance(values, list) and len(values) >= length
        self.require(valid, key, f"a list with an entry for each of {length} layers" if length else "a list")
        return list(values[: length or None])

    def section(self, key: str) -> "Config":
        values = self.get(key, {})
        self.require(isinstance(values, dict), key, "an object")
        return self.beside(values)

    def beside(self, values: Mapping[str, Any]) -> "Config":
        return Config(values, self.origin, self.obstacles)

    def require(self, valid: bool, key: str, what: str) -> None:
        if not valid:
            raise damaged(self.origin, f"{key} must be {what}, not {self.values.get(key)!r:.60}")

    def lacks(self, what: str) -> None:
        """Note a reason why the native engine cannot run the model, and read on to find the others."""
        if (obstacle := f"it has no {what}") not in self.obstacles:
            self.obstacles.append(obstacle)

    def unread(self) -> list[str]:
        """The options that are switched on and that nothing has asked for."""
        return [key for key, value in self.values.items() if value and key not in self._read]

    def refuse_unread_maths(self) -> None:
        for key in self.unread():
            is_neutral = type(self.values[key]) is not bool and self.values[key] == 1
            if _MATHS.search(key) and not _HARMLESS.search(key) and not is_neutral:
                self.lacks(f"option {key}")


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 1e-30 < value < 1e35
