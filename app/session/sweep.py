"""A sweep: several replies to one message at once, each with settings of its own."""

import random
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from chatui.app import formatting
from chatui.app.safe_text import one_line
from chatui.app.session.running_reply import RunningReply
from chatui.app.store.records import ChatMessage, Value

FEWEST, MOST = 2, 4
_SEEDS = range(100_000)  # Short enough to read in a heading.
_SEED_LIMIT = 2**63

StartReply = Callable[[Mapping[str, Value]], RunningReply]


class Variant(NamedTuple):
    """What sets one reply apart. With no values, that is its seed."""

    values: Mapping[str, Value]
    preset: str = ""


class Entry:
    """One place in a sweep: its settings, and its latest reply."""

    def __init__(self, variant: Variant, present: Mapping[str, Value], seed: int, start: StartReply) -> None:
        self._preset = variant.preset
        self._shown_keys = [] if variant.preset else list(variant.values) or ["seed"]
        self.values = {**present, **variant.values}
        self._chosen_seed = self.values["seed"]
        if self._chosen_seed is None or not variant.values:
            self.values["seed"] = seed
        self._start(start)

    @property
    def label(self) -> str:
        """What sets the reply apart, as it was really made."""
        shown = formatting.settings({key: self._in_effect[key] for key in self._shown_keys})
        return ", ".join(filter(None, [one_line(self._preset), shown]))

    @property
    def untried(self) -> dict[str, Value]:
        """The changes that came too late for the reply."""
        return {key: value for key, value in self.values.items() if value != self._in_effect[key]}

    @property
    def values_to_keep(self) -> dict[str, Value]:
        """A seed that the sweep drew is not among them: it would make every later retry the same."""
        return self.values | {"seed": self._chosen_seed}

    def change(self, values: Mapping[str, Value]) -> None:
        changed = {key: value for key, value in values.items() if value != self.values[key]}
        self._chosen_seed = changed.get("seed", self._chosen_seed)
        self.values |= changed
        self._take_effect(self.reply.steer(changed))

    def restart(self, start: StartReply, *, is_retry: bool) -> None:
        """With the same settings, only another seed can give another reply."""
        if is_retry and self.values == self._started_with:
            self.values["seed"] = random.choice(_SEEDS)
        self._take_effect(self.untried)
        self._start(start)

    def _start(self, start: StartReply) -> None:
        self._started_with, self._in_effect = dict(self.values), dict(self.values)
        self.reply = start(self.values)

    def _take_effect(self, values: Mapping[str, Value]) -> None:
        self._in_effect |= values
        self._shown_keys += [key for key in values if key not in self._shown_keys]


class Sweep:
    def __init__(self, variants: Sequence[Variant], present: Mapping[str, Value], start: StartReply) -> None:
        seeds = _seeds(variants, present["seed"])
        self.entries = [Entry(variant, present, seed, start) for variant, seed in zip(variants, seeds, strict=True)]
        self.index = 0

    @property
    def focused(self) -> Entry:
        return self.entries[self.index]

    @property
    def replies(self) -> list[RunningReply]:
        return [entry.reply for entry in self.entries]

    @property
    def messages(self) -> list[ChatMessage]:
        return [entry.reply.message for entry in self.entries]

    @property
    def parent(self) -> str | None:
        """The id of the message that is answered."""
        return self.focused.reply.message.parent


def _seeds(variants: Sequence[Variant], fixed: Value) -> list[int]:
    """Replies that differ in a setting share a seed. A seed that the user fixed makes the sweep repeatable."""
    count = len(variants)
    if any(variant.values for variant in variants):
        return [fixed if isinstance(fixed, int) else random.choice(_SEEDS)] * count
    if isinstance(fixed, int):
        return [(fixed + 1 + number) % _SEED_LIMIT for number in range(count)]
    return random.sample(_SEEDS, count)
