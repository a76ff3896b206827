"""The chat log: the branch in view, with one message selected while the log has the focus."""

from textual import events

from chatui.app.session.session import Session
from chatui.app.store.records import ChatMessage
from chatui.app.tui.chatlog import banners, marks
from chatui.app.tui.chatlog.message import MessageRows, MessageState
from chatui.app.tui.chatlog.tokens import Inspection
from chatui.app.tui.chatlog.viewport import Position, Viewport
from chatui.app.tui.toolkit.canvas import Canvas
from chatui.app.tui.toolkit.keymap import Keymap
from chatui.app.tui.toolkit.markdown.blocks import COPY_CODE
from chatui.app.tui.toolkit.rows import BLANK, Row, Span, width_of

WIDEST = 100
_GUTTER = 2
_MOST_LAID_OUT = 200
_WHEEL_ROWS = 3
_RIGHT_BUTTON = 3


class ChatLog(Canvas, can_focus=True):
    """The viewport's item 0 is the banner above the messages, and its last item the notes below them."""

    def __init__(self, session: Session, keymap: Keymap) -> None:
        super().__init__()
        self._session = session
        self._keymap = keymap
        self.viewport = Viewport(lambda: len(self.branch) + 2, self._item)
        self.selected: ChatMessage | None = None
        self.inspection: Inspection | None = None
        self.unfolded: set[str] = set()
        self._branch_key: object = None
        self._branch: list[ChatMessage] = []
        self._laid_out: dict[ChatMessage, MessageRows] = {}
        self._positions: list[Position] = []
        self._width = WIDEST
        self._dragging = False

    @property
    def branch(self) -> list[ChatMessage]:
        chat = self._session.chat
        if self._branch_key != (chat, chat.current):
            self._branch_key, self._branch = (chat, chat.current), chat.branch()
        return self._branch

    def follow(self) -> None:
        self.viewport.top = None

    def select(self, message: ChatMessage) -> None:
        self.selected = message
        self.viewport.reveal(self.branch.index(message) + 1)

    def last_in_view(self) -> ChatMessage | None:
        if not self.branch:
            return None
        last_item = max((item for (item, _), _ in self.viewport.visible()), default=0)
        return self.branch[min(max(last_item, 1), len(self.branch)) - 1]

    def jump_to(self, message: ChatMessage, words: str) -> None:
        """Show the row of `message` that holds `words`, unfolding it if they are hidden."""
        item = self.branch.index(message) + 1

        def rows_with_words() -> list[int]:
            return [at for at, row in enumerate(self._item(item)) if words in "".join(span.text for span in row)]

        if not rows_with_words():
            self.unfolded.add(message.id)
        row = next(iter(rows_with_words()), 0)
        fits_from_top = row <= self.viewport.height - 3
        self.viewport.move_to((item, -1 if fits_from_top else row - 3))

    def toggle_fold(self, message: ChatMessage) -> None:
        self.unfolded ^= {message.id}
        if not self._state_of(message).running:
            self.viewport.reveal(self.branch.index(message) + 1)

    def reveal_cursor(self) -> None:
        if inspection := self.inspection:
            inspection.rows(self._width)
            self.viewport.reveal(self.branch.index(inspection.message) + 1, inspection.cursor_row, 3)

    def draw(self, width: int, height: int) -> list[Row]:
        if (text_width := max(min(width - 2 * _GUTTER, WIDEST), 8)) != self._width:
            self._width = text_width
            self._laid_out.clear()
        if self.viewport.height != height:
            self.viewport.height = height
            self.reveal_cursor()
        shown = self.viewport.visible()
        self._positions = [position for position, _ in shown]
        margin = Span(" " * ((width - text_width) // 2 - _GUTTER))
        plain, chosen = Span(margin.text + "  "), Span(margin.text + "▌ ", "accent")
        selected = self.branch.index(self.selected) + 1 if self.selected in self.branch else -1
        last = len(self._item(selected)) - 1 if selected > 0 else 0
        rows = [
            (chosen if item == selected and number < last else plain, *marks.with_symbols(row))
            for (item, number), row in shown
        ]
        if self.viewport.top:
            y = self._thumb(height)
            rows[y] += (Span(" " * (width - 1 - width_of(rows[y]))), Span("▐", "muted"))
        return rows

    def _thumb(self, height: int) -> int:
        """The scroll bar counts messages, as their heights are not known."""
        item, row = self._positions[0]
        return min(int((item + row / len(self._item(item))) / (len(self.branch) + 1) * height), height - 1)

    def _item(self, item: int) -> list[Row]:
        if item == 0:
            return banners.before_messages(self._session, self._keymap, self._width, self.viewport.height)
        if item > len(self.branch):
            return banners.after_messages(self._session, self._width)
        message = self.branch[item - 1]
        if message not in self._laid_out:
            if len(self._laid_out) >= _MOST_LAID_OUT:
                del self._laid_out[next(iter(self._laid_out))]
            self._laid_out[message] = MessageRows(message, self._width)
        layout, state = self._laid_out[message], self._state_of(message)
        if self.inspection and self.inspection.message is message:
            return [layout.heading(state), *self.inspection.rows(self._width), BLANK]
        latest = next((seen.generation for seen in reversed(self.branch) if seen.generation), None)
        left_out = latest.left_out if latest else 0
        if left_out > 0 and left_out == item - 1:
            return [*banners.context_start(left_out, self._width), *layout.rows(state), BLANK]
        return [*layout.rows(state), BLANK]

    def _state_of(self, message: ChatMessage) -> MessageState:
        siblings = self._session.chat.children(message.parent)
        reply = self._session.reply
        running = reply is not None and reply.message is message
        thinking = running and reply is not None and reply.is_thinking
        running |= self._session.is_being_served(message)
        calls, unfolded = self._session.conversation.replies.round, message.id in self.unfolded
        call = calls.running.id if calls and calls.running and calls.message is message else None
        return MessageState(siblings.index(message) + 1, len(siblings), running, thinking, unfolded, call)

    def on_click(self, event: events.Click) -> None:
        event.prevent_default()
        if event.x == self.size.width - 1 or event.y >= len(self._positions):
            return
        item, row = self._positions[event.y]
        action = self.action_at(event.x, event.y)
        if 0 < item <= len(self.branch):
            if action == COPY_CODE:
                headings = [span for line in self._item(item)[: row + 1] for span in line if span.action == COPY_CODE]
                action += f" {len(headings)}"
            if not self.inspection:
                self.screen.set_focus(self)
                self.selected = self.branch[item - 1]
            elif self.inspection.message is not self.branch[item - 1]:
                return
            if event.button == _RIGHT_BUTTON:
                action = "palette Messages"
        self.clicked(action)

    def on_mouse_down(self, event: events.MouseDown) -> None:
        if event.x == self.size.width - 1:
            self._dragging = True
            self.capture_mouse()
            self.on_mouse_move(event)

    def on_mouse_move(self, event: events.MouseEvent) -> None:
        if self._dragging:
            position = min(max(event.y / max(self.size.height - 1, 1), 0), 1) * (len(self.branch) + 1)
            self.viewport.move_to((int(position), int(position % 1 * len(self._item(int(position))))))
            self.redraw()

    def on_mouse_up(self) -> None:
        self._dragging = False
        self.release_mouse()

    def on_mouse_scroll_up(self) -> None:
        self.viewport.scroll(-_WHEEL_ROWS)
        self.redraw()

    def on_mouse_scroll_down(self) -> None:
        self.viewport.scroll(_WHEEL_ROWS)
        self.redraw()
