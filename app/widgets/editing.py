"""Typing into Textual's editors without their message queues.

Textual inserts characters in the widget but runs bindings in the app, so keys that arrive in one burst, as they do
over SSH, can act out of order. Here each key has acted before the next is read.
"""

from textual import events
from textual.geometry import Size
from textual.widgets import Input, TextArea

from chatui.app.safe_text import visible
from chatui.app.session.attachments import check_length


class Editor(TextArea):
    def __init__(self, text: str = "", *, placeholder: str = "", screen_share: float = 0.4) -> None:
        super().__init__(visible(text), placeholder=placeholder, highlight_cursor_line=False, compact=True)
        self.cursor_blink = False
        self.match_cursor_bracket = False
        self._screen_share = screen_share

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        """Textual ignores a relative `max-height` while it measures a parent whose own height is automatic."""
        return min(super().get_content_height(container, viewport, width), int(self._screen_share * viewport.height))

    @property
    def before_cursor(self) -> str:
        row, column = self.cursor_location
        return self.document[row][:column]

    def type_text(self, text: str) -> None:
        self.replace(text, *self.selection, maintain_selection_offset=False)

    def set_text(self, text: str) -> None:
        self.replace(visible(text), (0, 0), self.document.end, maintain_selection_offset=False)

    def continue_line(self) -> bool:
        """Turn a backslash before the cursor into a new line, for terminals that have no other key for one."""
        if not self.before_cursor.endswith("\\"):
            return False
        self.action_delete_left()
        self.type_text("\n")
        return True


def line_input(value: str = "", placeholder: str = "") -> Input:
    field = Input(visible(value), placeholder=placeholder, compact=True, select_on_focus=False)
    field.cursor_blink = False
    return field


def paste(field: Editor | Input, text: str) -> None:
    check_length(len(text) + len(field.text if isinstance(field, Editor) else field.value))
    text = visible(text.replace("\r\n", "\n").replace("\r", "\n"))
    if isinstance(field, Editor):
        field.type_text(text)
    else:
        field.replace(" ".join(text.strip().split("\n")), *field.selection)


async def press(field: Editor | Input, event: events.Key) -> None:
    if event.is_printable and event.character:
        if isinstance(field, Editor):
            field.type_text(event.character)
        else:
            field.replace(event.character, *field.selection)
    elif (active := field.screen.active_bindings.get(event.key)) and active.node is field:
        await field.app.run_action(active.binding.action, field)
