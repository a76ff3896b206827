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
        self._marks: deque[tuple[float, int]] = deque()

    def figures(self, progress: Progress) -> str:
        now, marks = time.monotonic(), self._marks
        marks.append((now, progress.done))
        while len(marks) > 2 and now - marks[1][0] > _WINDOW_S:
            marks.popleft()
        text = formatting.size(progress.done) + (f" of {formatting.size(progress.total)}" if progress.total else "")
        elapsed, moved = now - marks[0][0], progress.done - marks[0][1]
        if elapsed < _SETTLED_S or moved <= 0:
            return f"{text} · stalled" if elapsed > _WINDOW_S else text
        text += f" · {formatting.size(moved / elapsed)}/s"
        if progress.total:
            text += f" · {formatting.duration((progress.total - progress.done) * elapsed / moved)} left"
        return text
