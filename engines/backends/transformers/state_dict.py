"""Matching a file's tensors to those that a module expects. Nothing is resized or filled in."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.progress import Monitor

Value = TypeVar("Value")
Shape = Iterable[int] | None

_LAYER_NUMBER = re.compile(r"(?<=\.)\d{1,9}(?=\.)")


def without_outer_prefix(weights: dict[str, Value], expected: Collection[str]) -> dict[str, Value]:
    """Drops the attribute name under which a training wrapper, such as Lightning's, holds the model."""
    for prefix in ("", *sorted({name.partition(".")[0] + "." for name in weights})):
        if sum(prefix + name in weights for name in expected) > len(expected) / 2:
            return {name.removeprefix(prefix): value for name, value in weights.items()}
    return weights


def refuse_mismatches(origin: str, missing: Collection[str], wrong_shapes: Mapping[str, tuple[Shape, Shape]]) -> None:
    """`wrong_shapes` has the stored shape, then the expected one."""
    faults = []
    if missing:
        faults.append(f"Missing: {_listed(dict.fromkeys(missing, ''))}.")
    if wrong_shapes:
        remarks = {
            name: f" is {list(stored or ())}, not {list(expected or ())}"
            for name, (stored, expected) in wrong_shapes.items()
        }
        faults.append(f"Wrong shape: {_listed(remarks)}.")
    if faults:
        raise ChatuiError(
            f"The weights of {origin} do not fit its model. {' '.join(faults)} "
            "Check that the config and the code belong to them, and that the files are whole."
        )


def notice_unused(names: Collection[str], monitor: Monitor) -> None:
    if names:
        monitor.notice(
            f"The model has no place for these tensors; check its config: {_listed(dict.fromkeys(names, ''))}."
        )


def _listed(remarks: Mapping[str, str]) -> str:
    """Every name, with one that recurs in many layers written once, as `layers.{0-27}.weight`."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name in sorted(remarks):
        groups.setdefault((_LAYER_NUMBER.sub("\0", name, count=1), remarks[name]), []).append(name)
    entries = []
    for (pattern, remark), names in groups.items():
        numbers = sorted(int(match[0]) for name in names if (match := _LAYER_NUMBER.search(name)))
        is_long_range = len(numbers) > 3 and numbers[-1] - numbers[0] + 1 == len(numbers)
        if is_long_range:
            names = [pattern.replace("\0", f"{{{numbers[0]}-{numbers[-1]}}}")]
        entries += [name + remark for name in names]
    return "; ".join(entries)
