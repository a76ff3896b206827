"""Ending a streamed text at a stop string, without ever showing a part of one."""

from collections.abc import Sequence


def partial_match(text: str, marker: str) -> int:
    """The length of the longest end of `text` that `marker` starts with."""
    start = text.find(marker[0], max(len(text) - len(marker), 0))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) - start if start >= 0 else 0


class StopMatcher:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found = ""

    @property
    def stopped(self) -> bool:
        return bool(self.found)

    def push(self, text: str) -> str:
        """The text that is now certain to come before any stop string."""
        if not self._stops:
            return text
        if self.stopped:
            return ""
        text, self._held = self._held + text, ""
        if found := [(index, stop) for stop in self._stops if (index := text.find(stop)) >= 0]:
            end, self.found = min(found)
            return text[:end]
        certain = len(text) - max(partial_match(text, stop) for stop in self._stops)
        self._held = text[certain:]
        return text[:certain]

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held
