"""Measures rivals in turns, so that a noisy machine treats them alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from chatui.engines.core.progress import Monitor, Progress

# Long enough for the last rival's threads to stop spinning.
SETTLE_S = 0.03


@dataclass(frozen=True)
class Spread:
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: list[float]) -> "Spread":
        return cls(statistics.median(samples), min(samples), max(samples))

    @classmethod
    def of_ratios(cls, above: list[float], below: list[float]) -> "Spread":
        """Each round is compared with itself."""
        return cls.of([a / b for a, b in zip(above, below, strict=True)])


def in_turns(
    stage: str, rivals: Mapping[str, Callable[[], float]], rounds: int, monitor: Monitor
) -> dict[str, list[float]]:
    """Each rival's result in each round. The order is reversed every round, so that none always follows another."""
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for number in range(rounds):
        for name in reversed(samples) if number % 2 else samples:
            monitor.report(Progress(stage, sum(map(len, samples.values())), rounds * len(rivals)))
            time.sleep(SETTLE_S)
            samples[name].append(rivals[name]())
    return samples
