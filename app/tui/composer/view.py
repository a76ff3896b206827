"""The composer: an editor with earlier prompts on the up arrow, in which a large paste is folded."""

import re
from collections.abc import Callable

from textual.widgets.text_area import Edit, EditResult

from chatui.app import formatting
from chatui.app.tui.toolkit.editor import Editor, checked_paste

_FOLDED_FROM_LINES, _FOLDED_FROM_CHARACTERS = 12, 1500
_FOLD = re.compile(r"⟦paste \d+: [\w, ]+⟧")


class Composer(Editor):
    def __init__(self, text: str, earlier_prompts: Callable[[], list[str]]) -> None:
        self._pastes: dict[str, str] = {}  # By the label that stands for it. An undo may bring any label back.
        super().__init__(text, placeholder="Write a message, /command or @file")
        self._earlier_prompts = earlier_prompts
        self._history: list[str] = []
        self._history_index = 0

    def on_mount(self) -> None:
        self.move_cursor(self.document.end)

    def as_text(self, held: str) -> str:
        text = super().as_text(held)
        return _FOLD.sub(lambda label: self._pastes.get(label[0], label[0]), text) if self._pastes else text

    def take_paste(self, text: str) -> None:
        """Pasting the same text again, right after its label, unfolds it."""
        text = checked_paste(self, text)
        lines = text.count("\n") + 1
        if lines < _FOLDED_FROM_LINES and len(text) < _FOLDED_FROM_CHARACTERS:
            self.type_text(text)
            return
        row, column = self.cursor_location
        for label in _FOLD.finditer(self.document[row]):
            if label.end() == column and self._pastes.get(label[0]) == text:
                self.replace(text, (row, label.start()), (row, column), maintain_selection_offset=False)
                return
        size = formatting.count(lines, "line") if lines > 1 else formatting.count(len(text), "character")
        self._pastes[name := f"⟦paste {len(self._pastes) + 1}: {size}⟧"] = text
        self.type_text(name)

    def edit(self, edit: Edit) -> EditResult:
        """A label is deleted whole and nothing is typed into it, since half of one would stand for nothing."""
        start, end = sorted((edit.from_location, edit.to_location))
        widened = (self._outside_labels(start, at_end=start == end), self._outside_labels(end, at_end=True))
        if widened != (start, end):
            edit.from_location, edit.to_location = widened
            edit.maintain_selection_offset = False
        return super().edit(edit)

    def _outside_labels(self, location: tuple[int, int], *, at_end: bool) -> tuple[int, int]:
        row, column = location
        is_in_the_text = row < self.document.line_count  # Deleting the last line reaches past it.
        for label in _FOLD.finditer(self.document[row]) if self._pastes and is_in_the_text else ():
            if label.start() < column < label.end() and label[0] in self._pastes:
                return row, label.end() if at_end else label.start()
        return location

    @property
    def is_recalling(self) -> bool:
        return self._history_index > 0 and self.text == self._history[self._history_index]

    def recall(self, key: str) -> bool:
        """Step through earlier prompts from the first or the last line. Entry 0 of the history is the draft."""
        if key == "up" and self.navigator.is_first_wrapped_line(self.cursor_location):
            if not self.is_recalling:
                self._history, self._history_index = [self.text, *self._earlier_prompts()], 0
            index = min(self._history_index + 1, len(self._history) - 1)
        elif key == "down" and self.is_recalling and self.navigator.is_last_wrapped_line(self.cursor_location):
            index = self._history_index - 1
        else:
            return False
        self.set_text(self._history[index])
        self._history_index, self._history[index] = index, self.text
        return True

    @property
    def draft(self) -> str:
        """What the user wrote, which browsing earlier prompts does not replace."""
        return self._history[0] if self.is_recalling else self.text
