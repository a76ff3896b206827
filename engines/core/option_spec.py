"""How an option is declared. Its flag, its config key, its check and its row in the settings panel follow from that."""

from collections.abc import Iterable
from dataclasses import field, fields
from functools import cache
from typing import Any, Literal, NamedTuple

from chatui.engines.core.validation import Allowed, plain

Section = Literal["sampling", "more", "prompt", "model"]


class PanelRow(NamedTuple):
    section: Section
    label: str
    help: str = ""
    """Where the panel needs other words than the flag."""
    slider: tuple[float, float, float] | None = None
    """Its ends and step. A typed value may lie beyond the ends."""
    unset: str = "auto"
    """Shown for `None` and for an empty value."""
    zero: str = ""
    """Shown for 0, where that has a meaning of its own."""
    order: int = 100
    """Within the section. Rows of equal order stand as they were declared."""


class OptionSpec(NamedTuple):
    name: str
    """The config key. The flag is the same, with dashes."""
    default: Any
    """`None` is allowed exactly where it is the default."""
    allowed: Allowed
    help: str
    row: PanelRow | None = None

    def validated(self, value: object) -> Any:
        """Raises a `ChatuiError` that says what is allowed."""
        return value if value is self.default else self.allowed.validated(self.name, value)


def option(default: Any, allowed: Allowed, help: str, row: PanelRow | None = None) -> Any:
    """Declare a field of a dataclass as an option."""
    return field(default=default, metadata={"option": OptionSpec("", default, allowed, help, row)})


def by_name(*specs: OptionSpec) -> dict[str, OptionSpec]:
    return {spec.name: spec for spec in specs}


@cache
def specs_of(holder: type) -> dict[str, OptionSpec]:
    """The options among a dataclass's fields."""
    declared = [one for one in fields(holder) if "option" in one.metadata]
    return by_name(*(one.metadata["option"]._replace(name=one.name) for one in declared))


def validate_fields(instance: object, specs: Iterable[OptionSpec]) -> None:
    """For the `__post_init__` of a frozen dataclass."""
    for spec in specs:
        object.__setattr__(instance, spec.name, spec.validated(plain(getattr(instance, spec.name))))
