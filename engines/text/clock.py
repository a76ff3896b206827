"""The time that a chat template prints."""

from datetime import datetime


class Clock:
    """The local time that a template is given: by default the present."""

    def __init__(self, moment: datetime | None = None) -> None:
        self.moment = moment or datetime.now()
        self.printed: dict[str, str] = {}

    def strftime(self, pattern: str) -> str:
        self.printed[pattern] = self.moment.strftime(pattern)
        return self.printed[pattern]

    def is_current(self) -> bool:
        """Whether all that it printed would be the same now."""
        now = Clock()
        return all(now.strftime(pattern) == text for pattern, text in self.printed.items())
