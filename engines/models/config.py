"""A model's config.json, which checks each value as it is read and knows which options were never read."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from chatui.engines.core.files import damaged

LARGEST_COUNT = 1 << 30
# Configs are full of leftovers from training, so only names like these are taken to change the forward pass.
_AFFECTS_OUTPUT = re.compile(
    r"softcap|clip|multiplier|alibi|sink|rope|rotary|window|expert|_bias|bidirect|qk_|scal(e|ing|ar)"
)
_HARMLESS = re.compile(r"^_|init|loss|token_id|^max_window_layers$")


class ModelConfig:
    """A null counts as an absent key, except that it does not bring back the family's default.

    An impossible value raises at once. What is valid but unsupported is collected, so that the user sees every reason.
    """

    def __init__(self, values: Mapping[str, Any], origin: Path, unsupported: list[str] | None = None) -> None:
        self.values, self.origin = values, origin
        self.unsupported = [] if unsupported is None else unsupported
        self._read: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return default if self.values.get(key) is None else self.values[key]

    def allow_unused(self, *keys: str) -> None:
        """Keep `refuse_unread_options` from refusing keys that the family knows but does not always need."""
        self._read.update(keys)

    def count(self, key: str, default: int | None = None, most: int = LARGEST_COUNT) -> int:
        """Zero is allowed only where it is the default."""
        value = self.get(key, default)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        least = 0 if default == 0 else 1
        self.require(type(value) is int and least <= value <= most, key, f"a whole number from {least} to {most:,}")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        """Zero is allowed only where it is the default."""
        value = self.get(key, default)
        is_default_zero = default == 0 and value == 0
        self.require(_is_positive(value) or is_default_zero, key, "a positive number")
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

    def section(self, key: str) -> "ModelConfig":
        values = self.get(key, {})
        self.require(isinstance(values, dict), key, "an object")
        return self.with_values(values)

    def with_values(self, values: Mapping[str, Any]) -> "ModelConfig":
        """Other values from the same file, whose refusals go to the same list."""
        return ModelConfig(values, self.origin, self.unsupported)

    def require(self, valid: bool, key: str, what: str) -> None:
        if not valid:
            raise damaged(self.origin, f"{key} must be {what}, not {self.values.get(key)!r:.60}")

    def refuse(self, feature: str, value: object) -> None:
        """Record a reason why the native engine cannot run the model, such as "unsupported activation: mish"."""
        reason = f"unsupported {feature}: {value}"
        if reason not in self.unsupported:
            self.unsupported.append(reason)

    def unread(self) -> list[str]:
        """The options that are switched on and that nothing has asked for."""
        return [key for key, value in self.values.items() if value and key not in self._read]

    def refuse_unread_options(self) -> None:
        """Ignoring an unknown option of the forward pass would give wrong logits and no error."""
        for key in self.unread():
            value = self.values[key]
            is_factor_of_one = value == 1 and not isinstance(value, bool)
            if _AFFECTS_OUTPUT.search(key) and not _HARMLESS.search(key) and not is_factor_of_one:
                self.refuse("config option", key)


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 1e-30 < value < 1e35
