"""How often a drafter has been right with this model, and how long it takes. It outlasts each reply."""

from collections import deque
from statistics import median_low

from msgspec import Struct

_BINS = 8
_PRIOR_TRIALS = 3
_DECAY = 0.97  # A rate follows about the last 30 trials.
_PRIOR_ACCEPTANCE = 0.6


class _Rate(Struct):
    hits: float = 0
    trials: float = 0

    def add(self, is_hit: bool) -> None:
        self.hits, self.trials = _DECAY * self.hits + is_hit, _DECAY * self.trials + 1

    def estimate(self, prior: float) -> float:
        return (self.hits + prior * _PRIOR_TRIALS) / (self.trials + _PRIOR_TRIALS)


class TrackRecord:
    def __init__(self) -> None:
        self.trial_seconds = 0.0
        """The time that it may still spend to find out whether it has become useful."""
        self._overall = _Rate()
        self._by_confidence = [_Rate() for _ in range(_BINS)]
        self._seconds: deque[float] = deque(maxlen=9)

    @property
    def acceptance(self) -> float:
        """The chance of a draft that has not been made yet."""
        return self._overall.estimate(_PRIOR_ACCEPTANCE)

    @property
    def seconds_per_draft(self) -> float:
        """0 until there are enough samples, since the first includes catching up."""
        return median_low(self._seconds) if len(self._seconds) > 1 else 0

    def chance(self, confidence: float) -> float:
        return self._bin(confidence).estimate(confidence)

    def add_outcome(self, confidence: float, was_right: bool) -> None:
        self._overall.add(was_right)
        self._bin(confidence).add(was_right)

    def add_time(self, seconds: float) -> None:
        self._seconds.append(seconds)

    def _bin(self, confidence: float) -> _Rate:
        return self._by_confidence[min(int(confidence * _BINS), _BINS - 1)]
