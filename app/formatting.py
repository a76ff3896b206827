"""How figures, settings and endings are put into words, the same on screen and in exports."""

import time
from collections.abc import Callable, Mapping
from datetime import date

from chatui.app.safe_text import one_line
from chatui.engines.core.units import size as size

_PERIODS = ((0, "Today"), (1, "Yesterday"), (7, "Last 7 days"), (30, "Last 30 days"))
ENDINGS = {
    "stop": "",
    "length": "cut short by the token limit",
    "context": "cut short: the context is full",
    "cancelled": "stopped",
    "error": "cut short by an error",
    "interrupted": "interrupted",
}


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def magnitude(number: float) -> str:
    """Such as 135M or 1.7B."""
    for letter, unit in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if number >= 0.9995 * unit:
            return f"{number / unit:.{1 if number < 9.95 * unit else 0}f}{letter}"
    return f"{number:.0f}"


def file_format(kind: str, quant: str | None) -> str:
    """`quant` is how the weights turned out to be stored, which a file's name may not tell."""
    names_its_quant = " " in kind or kind == quant
    return f"{kind} {quant}" if quant and not names_its_quant else kind


def duration(seconds: float) -> str:
    if seconds >= 60:
        return f"{seconds // 60:.0f} min {int(seconds % 60)} s"
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"


def age(moment: float) -> str:
    seconds = time.time() - moment
    if seconds < 60:
        return "just now"
    for unit, length, limit in (("min", 60, 3600), ("h", 3600, 86400), ("d", 86400, 14 * 86400)):
        if seconds < limit:
            return f"{seconds // length:.0f} {unit} ago"
    return time.strftime("%Y-%m-%d", time.localtime(moment))


def periods() -> Callable[[float], str]:
    """Names the period of a moment, such as "Yesterday" or "March 2026"."""
    today = date.today()

    def period_of(moment: float) -> str:
        day = date.fromtimestamp(moment)
        days = (today - day).days
        return next((name for most, name in _PERIODS if days <= most), None) or f"{day:%B %Y}"

    return period_of


def speed(tokens_per_s: float) -> str:
    return f"{tokens_per_s:.{1 if tokens_per_s < 20 else 0}f} tok/s"


def model_label(name: str) -> str:
    """A model's name without its owner or its folders."""
    if name.startswith(("http://", "https://")):
        name = name.partition("#")[2] or name
    return one_line(name.rstrip("/").rpartition("/")[2] or name)


def setting_value(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, tuple):
        return ", ".join(map(repr, value)) or "none"
    return "none" if value is None else one_line(str(value), 60)


def settings(values: Mapping[str, object]) -> str:
    return ", ".join(f"{key.replace('_', ' ')} {setting_value(value)}" for key, value in values.items())
