"""What drafts add to the time of a step, as measured on this machine while replies run."""

import time
from collections import deque
from statistics import median_low

from msgspec import Struct, field

LEAST_COST_OF_A_DRAFT = 0.05
"""In plain steps. An untried length is assumed to be at least this much dearer than the one before."""
PLAIN_STEP_EVERY = 40
FORGET_AFTER_STEPS = 1000  # So that a bad moment of the machine's does not count for ever.


class _Samples(Struct):
    ratios: deque[float] = field(default_factory=lambda: deque(maxlen=7))
    last_step: int = 0


class StepCosts:
    """A step with drafts is compared with the latest plain ones, which follow the depth and the machine's load."""

    def __init__(self) -> None:
        self.clock = time.perf_counter
        self.sequences = 1
        """In the latest step."""
        self._plain: deque[float] = deque(maxlen=3)
        self._samples: dict[tuple[int, int], _Samples] = {}  # By the numbers of sequences and of drafts.
        self._steps = self._last_plain_step = 0

    @property
    def plain_seconds(self) -> float | None:
        """None if the next step should be a plain one, to measure it."""
        if len(self._plain) < 2 or self._steps - self._last_plain_step >= PLAIN_STEP_EVERY:
            return None
        return median_low(self._plain)

    def remeasure(self) -> None:
        self._plain.clear()

    def record(self, sequences: int, drafts: int, seconds: float) -> None:
        self._steps += 1
        if sequences != self.sequences:
            self.sequences = sequences
            self.remeasure()
        if not drafts:
            self._plain.append(max(seconds, 1e-9))
            self._last_plain_step = self._steps
        elif self._plain:
            samples = self._fresh_samples(drafts)
            samples.ratios.append(seconds / median_low(self._plain))
            samples.last_step = self._steps

    def longest_trial(self, most_drafts: int) -> int:
        """Untried lengths are approached by doubling, since a long one may be very dear."""
        known = [drafts for drafts in range(1, most_drafts + 1) if len(self._fresh_samples(drafts).ratios) > 1]
        return min(most_drafts, 2 * max(known, default=0) + 1)

    def relative(self, most_drafts: int) -> list[float]:
        """The cost of a step with 0, 1, … drafts, in plain steps. It takes two samples to believe that one is dear."""
        costs = [1.0]
        for drafts in range(1, most_drafts + 1):
            slope = (costs[-1] - 1) / max(drafts - 1, 1)
            guess = costs[-1] + max(slope, LEAST_COST_OF_A_DRAFT)
            costs.append(max(1.0, median_low([guess, *self._fresh_samples(drafts).ratios])))
        for drafts in reversed(range(1, most_drafts)):  # Fewer drafts never cost more.
            costs[drafts] = min(costs[drafts], costs[drafts + 1])
        return costs

    def _fresh_samples(self, drafts: int) -> _Samples:
        samples = self._samples.setdefault((self.sequences, drafts), _Samples())
        if self._steps - samples.last_step > FORGET_AFTER_STEPS:
            samples.ratios.clear()
        return samples
