"""Errors and notices, which stay at the end of the log until the next message is sent. A command clears errors."""

from typing import NamedTuple


class Note(NamedTuple):
    text: str
    is_error: bool


class Notes(list[Note]):
    def tell(self, text: str) -> None:
        self._add(Note(text, is_error=False))

    def fail(self, text: str) -> None:
        self._add(Note(text, is_error=True))

    def clear_errors(self) -> None:
        self[:] = [note for note in self if not note.is_error]

    def _add(self, note: Note) -> None:
        if note not in self:
            self.append(note)
