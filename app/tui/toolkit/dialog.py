"""What all dialogs share: a titled box, a row of keys, and Esc."""

from collections.abc import Callable, Iterable, Sequence

from textual import events
from textual.app import ComposeResult
from textual.containers import Vertical
from textual.content import Content
from textual.screen import ModalScreen
from textual.widget import Widget
from textual.widgets import Input, Static

from chatui.app.safe_text import one_line, visible
from chatui.app.tui.toolkit import editor
from chatui.app.tui.toolkit.line import Hint, Line, hint_row


class PlainText(Static):
    """Untrusted text in a dialog: wrapped, and never read as markup."""

    def __init__(self, text: str, *, id: str) -> None:
        super().__init__(Content(visible(text)), id=id)  # The symbols take room, so they are needed before wrapping.

    def show(self, text: str) -> None:
        self.update(Content(visible(text)))


class Dialog(ModalScreen[None], inherit_bindings=False):
    """A click on a hint does what its key does: the hint's action is that key's name."""

    field: editor.Editor | Input | None = None

    def __init__(self, title: str, hints: Sequence[Hint]) -> None:
        super().__init__()
        self._heading = title
        self.hints = Line(lambda width: hint_row([*hints, ("esc", "close", "escape")], width), id="hints")

    def body(self) -> Iterable[Widget]:
        raise NotImplementedError

    def compose(self) -> ComposeResult:
        box = Vertical(*self.body(), self.hints, id="box")
        box.border_title = Content(one_line(self._heading))
        yield box

    def on_mount(self) -> None:
        self.set_focus(self.field)
        if isinstance(self.field, editor.Editor):
            self.field.move_cursor(self.field.document.end)

    def take_action(self, action: str) -> bool:
        """Returns whether the action, or the key of that name, means anything here."""
        if action in ("escape", "ctrl+c"):
            self.close()
            return True
        return False

    async def take_key(self, event: events.Key) -> None:
        if not self.take_action(event.key) and self.field is not None:
            await editor.press(self.field, event)
            self.edited()

    def take_paste(self, text: str) -> None:
        if self.field is not None:
            editor.paste(self.field, text)
            self.edited()

    def edited(self) -> None:
        """The field's text may have changed."""

    def close(self) -> None:
        if self.app.screen is self:
            self.app.pop_screen()

    def on_click(self, event: events.Click) -> None:
        if not self.query_one("#box").region.contains_point(event.screen_offset):
            self.close()


OpenDialog = Callable[[Dialog], object]
