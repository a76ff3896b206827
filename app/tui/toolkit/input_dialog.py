"""Dialogs that ask for a text or for a confirmation."""

from collections.abc import Callable, Iterable, Sequence

from textual.widget import Widget
from textual.widgets import Input

from chatui.app.tui.toolkit.dialog import Dialog, PlainText
from chatui.app.tui.toolkit.editor import Editor, line_input
from chatui.app.tui.toolkit.line import Hint
from chatui.engines.core.errors import ChatuiError


class TextDialog(Dialog):
    """Stays open, with the text, for as long as `accept` raises."""

    field: Editor | Input

    def __init__(
        self,
        title: str,
        text: str,
        accept: Callable[[str], None],
        *,
        about: str = "",
        multiline: bool = False,
        replacing: bool = False,
        hints: Sequence[Hint] = (("enter", "save", "enter"),),
    ) -> None:
        """With `replacing`, the text starts out selected."""
        if multiline:
            hints = [*hints, ("^j", "new line", "ctrl+j")]
        super().__init__(title, hints)
        self._accept = accept
        self._replacing = replacing
        self.field = Editor(text, screen_share=0.5) if multiline else line_input(text)
        self._about = PlainText(about, id="about")
        self._about.display = bool(about)

    def body(self) -> Iterable[Widget]:
        return self.field, self._about

    def on_mount(self) -> None:
        if self._replacing:
            self.field.select_all()

    def say(self, text: str, *, is_error: bool) -> None:
        self._about.show(text)
        self._about.set_class(is_error, "error")
        self._about.display = True

    def take_action(self, action: str) -> bool:
        field = self.field
        if isinstance(field, Editor) and action in ("ctrl+j", "shift+enter", "alt+enter"):
            field.type_text("\n")
        elif action == "enter":
            self._submit()
        else:
            return super().take_action(action)
        return True

    def _submit(self) -> None:
        field = self.field
        if isinstance(field, Editor) and field.continue_line():
            return
        try:
            self._accept(field.text if isinstance(field, Editor) else field.value)
            self.close()
        except ChatuiError as error:
            self.say(str(error), is_error=True)


class Question(Dialog):
    """Each answer is a key, its words, and what it does."""

    def __init__(self, title: str, text: str, answers: Sequence[tuple[str, str, Callable[[], None]]]) -> None:
        super().__init__(title, [(key, words, key) for key, words, _ in answers])
        self._text = text
        self._answers = {key: act for key, _, act in answers}

    def body(self) -> Iterable[Widget]:
        yield PlainText(self._text, id="question")

    def take_action(self, action: str) -> bool:
        if action not in self._answers:
            return super().take_action("escape" if action == "n" else action)
        self.close()
        self._answers[action]()
        return True


class ConfirmDialog(Question):
    def __init__(self, title: str, text: str, verb: str, on_yes: Callable[[], None]) -> None:
        super().__init__(title, text, [("y", verb, on_yes), ("n", "keep", lambda: None)])
