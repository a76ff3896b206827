"""A download's bytes, speed and time left, in words."""

import time
from collections import deque

from chatui.app import formatting
from chatui.engines.core.progress import Progress

_WINDOW_S = 8.0
_SETTLED_S = 0.5


class Transfer:
    """The speed is that of the last few seconds, so that a stall shows."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int]] = deque()

    def figures(self, progress: Progress) -> str:
        now, samples = time.monotonic(), self._samples
        samples.append((now, progress.done))
        while len(samples) > 2 and now - samples[1][0] > _WINDOW_S:
            samples.popleft()
        text = formatting.size(progress.done) + (f" of {formatting.size(progress.total)}" if progress.total else "")
        elapsed, moved = now - samples[0][0], progress.done - samples[0][1]
        if elapsed < _SETTLED_S or moved <= 0:
            return f"{text} · stalled" if elapsed > _WINDOW_S else text
        text += f" · {formatting.size(moved / elapsed)}/s"
        if progress.total:
            text += f" · {formatting.duration((progress.total - progress.done) * elapsed / moved)} left"
        return text
