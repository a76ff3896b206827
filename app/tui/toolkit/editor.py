"""Typing into Textual's editors without their message queues.

Textual inserts characters in the widget but runs bindings in the app, so keys that arrive in one burst, as they do
over SSH, can act out of order. Here each key has acted before the next is read. The app's own commands are looked up
in `Keymap`, and not declared as Textual bindings, for the same reason.
"""

import re

from rich.text import Text
from textual import events
from textual.geometry import Size
from textual.reactive import Reactive
from textual.widgets import Input, TextArea
from textual.widgets.text_area import Edit, EditResult

from chatui.app.safe_text import SYMBOLS
from chatui.app.session.attachments import check_length

# TextArea would break lines at a form feed and its kin, and gives control codes no width. So it holds a stand-in for
# each: a lone surrogate, which no real text has.
_STAND_INS = {code: 0xD800 + number for number, code in enumerate(SYMBOLS)}
_ORIGINALS = {stand_in: code for code, stand_in in _STAND_INS.items()}
_ONE_CELL = {_STAND_INS[code]: symbol if len(symbol) == 1 else "␦" for code, symbol in SYMBOLS.items()}
_ANY_STAND_IN = re.compile("[\ud800-\ud8ff]")


def as_written(text: str) -> str:
    """Text from inside an `Editor`, with its control codes back."""
    return text.translate(_ORIGINALS) if not text.isascii() and _ANY_STAND_IN.search(text) else text


class Editor(TextArea):
    """`text` is exactly what was typed or pasted. Only the screen shows control codes as symbols."""

    def __init__(self, text: str = "", *, placeholder: str = "", screen_share: float = 0.4) -> None:
        held = text.translate(_STAND_INS)
        super().__init__(held, placeholder=placeholder, highlight_cursor_line=False, compact=True)
        self.cursor_blink = False
        self.match_cursor_bracket = False
        self._screen_share = screen_share

    @property
    def text(self) -> str:
        return self.as_text(self.document.text)

    @text.setter
    def text(self, text: str) -> None:
        self.set_text(text)

    @property
    def selected_text(self) -> str:
        return self.as_text(super().selected_text)

    def as_text(self, held: str) -> str:
        """What a piece of the document stands for."""
        return as_written(held)

    def edit(self, edit: Edit) -> EditResult:
        edit.text = edit.text.translate(_STAND_INS)
        return super().edit(edit)

    def get_line(self, line_index: int) -> Text:
        line = super().get_line(line_index)
        if _ANY_STAND_IN.search(line.plain):
            line.plain = line.plain.translate(_ONE_CELL)
        return line

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        """Textual ignores a relative `max-height` while it measures a parent whose own height is automatic."""
        return min(super().get_content_height(container, viewport, width), int(self._screen_share * viewport.height))

    @property
    def before_cursor(self) -> str:
        row, column = self.cursor_location
        return as_written(self.document[row][:column])

    def type_text(self, text: str) -> None:
        self.replace(text, *self.selection, maintain_selection_offset=False)

    def set_text(self, text: str) -> None:
        self.replace(text, (0, 0), self.document.end, maintain_selection_offset=False)

    def continue_line(self) -> bool:
        """Turn a backslash before the cursor into a new line, for terminals that have no other key for one."""
        if not self.before_cursor.endswith("\\"):
            return False
        self.action_delete_left()
        self.type_text("\n")
        return True


class _LineInput(Input):
    # Its size never depends on its text, so a key need not lay out the whole screen.
    virtual_size = Reactive(Size(0, 0), layout=False)


def line_input(value: str = "", placeholder: str = "") -> Input:
    field = _LineInput(value, placeholder=placeholder, compact=True, select_on_focus=False)
    field.cursor_blink = False
    return field


def checked_paste(field: Editor | Input, text: str) -> str:
    check_length(len(text) + len(field.text if isinstance(field, Editor) else field.value))
    return text.replace("\r\n", "\n").replace("\r", "\n")  # Terminals send a pasted line end as Enter.


def paste(field: Editor | Input, text: str) -> None:
    text = checked_paste(field, text)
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
