"""The composer: an editor with earlier prompts on the up arrow."""

from collections.abc import Callable

from chatui.app.tui.toolkit.editor import Editor


class Composer(Editor):
    def __init__(self, text: str, earlier_prompts: Callable[[], list[str]]) -> None:
        super().__init__(text, placeholder="Write a message, /command or @file")
        self._earlier_prompts = earlier_prompts
        self._history: list[str] = []
        self._history_index = 0

    def on_mount(self) -> None:
        self.move_cursor(self.document.end)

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
