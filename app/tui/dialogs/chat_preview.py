"""The start of the chat under the cursor, or of the message that a search found."""

from chatui.app import formatting
from chatui.app.store import Store
from chatui.app.tui.chatlog import marks
from chatui.app.tui.chatlog.message import MessageRows, MessageState
from chatui.app.tui.toolkit.canvas import Canvas
from chatui.app.tui.toolkit.rows import BLANK, Row, Span, clipped
from chatui.engines.core.errors import ChatuiError

_EDGE = Span("│  ", "faint")


class ChatPreview(Canvas):
    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = store
        self._shown: tuple[str, str | None] = ("", None)

    def show(self, chat_id: str, message_id: str | None) -> None:
        if (chat_id, message_id) != self._shown:
            self._shown = chat_id, message_id
            self.redraw()

    def draw(self, width: int, height: int) -> list[Row]:
        rows = self._rows(max(width - len(_EDGE.text) - 1, 8), height) if self._shown[0] else []
        return [
            (_EDGE, *(span._replace(action="") for span in marks.with_symbols(row)))
            for row in (*rows[:height], *[BLANK] * height)
        ]

    def _rows(self, width: int, height: int) -> list[Row]:
        try:
            chat = self._store.load(self._shown[0])
        except ChatuiError:  # Opening it will say why.
            return []
        branch = chat.branch()
        facts = [formatting.count(len(branch), "message"), f"begun {formatting.age(chat.created)}"]
        rows = [clipped([Span(" · ".join(facts), "muted")], width), BLANK]
        found = chat.messages.get(self._shown[1] or "")
        for message in (branch[branch.index(found) :] if found in branch else [found]) if found else branch:
            if len(rows) >= height:
                break
            rows += [*MessageRows(message, width).rows(MessageState()), BLANK]
        return rows
