"""The chat log: the branch in view, with one message selected while the log has the focus."""

from collections.abc import Callable

from textual import events

from chatui.app.session.session import Session
from chatui.app.store.chat import summary_start
from chatui.app.store.records import ChatMessage
from chatui.app.tui.chatlog import banners, marks
from chatui.app.tui.chatlog.message import MessageRows, MessageState
from chatui.app.tui.chatlog.scroll_bar import ScrollBar
from chatui.app.tui.chatlog.selection import Point, Selection
from chatui.app.tui.chatlog.tokens import Inspection
from chatui.app.tui.chatlog.viewport import Position, Viewport
from chatui.app.tui.toolkit.canvas import Canvas
from chatui.app.tui.toolkit.keymap import Keymap
from chatui.app.tui.toolkit.markdown import COPY_CODE, SAVE_CODE
from chatui.app.tui.toolkit.rows import BLANK, Row, Span, width_of

WIDEST = 100
_GUTTER = 2
_MOST_LAID_OUT = 200
_WHEEL_ROWS = 3
_RIGHT_BUTTON = 3


class ChatLog(Canvas, can_focus=True):
    """The viewport's item 0 is the banner above the messages, and its last item the notes below them."""

    def __init__(self, session: Session, keymap: Keymap, copy: Callable[[str], None]) -> None:
        super().__init__()
        self._copy = copy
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
        self._width, self._widest = WIDEST, WIDEST
        self._margins: list[int] = []
        self._summary_start = 0
        self._scroll_bar: ScrollBar | None = None
        self._selection: Selection | None = None
        self._dragging = self._drags_the_bar = False

    @property
    def branch(self) -> list[ChatMessage]:
        chat = self._session.chat
        if self._branch_key != (chat, chat.current):
            self._branch_key, self._branch = (chat, chat.current), chat.branch()
            self._scroll_bar = self._selection = None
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
        if (widest := max(width - 2 * _GUTTER, 8)) != self._widest:
            self._width, self._widest = min(widest, WIDEST), widest
            self._laid_out.clear()
            self._scroll_bar = self._selection = None
        self._summary_start = summary_start(self.branch)
        if self.viewport.height != height:
            self.viewport.height = height
            self.reveal_cursor()
        shown = self.viewport.visible()
        self._positions = [position for position, _ in shown]
        selected = self.branch.index(self.selected) + 1 if self.selected in self.branch else -1
        last = len(self._item(selected)) - 1 if selected > 0 else 0
        rows, self._margins = [], []
        for (item, number), row in shown:
            # Code and tables that are wider than the text are centred too.
            margin = max((width - (max(width_of(row), self._width) if widest > WIDEST else widest)) // 2, _GUTTER)
            self._margins.append(margin)
            is_chosen = item == selected and number < last
            gutter = Span(" " * (margin - _GUTTER) + "▌ ", "accent") if is_chosen else Span(" " * margin)
            row = self._selection.highlighted((item, number), row) if self._selection and self._has_selection else row
            rows.append((gutter, *marks.with_symbols(row)))
        if self.branch and len(rows) == height and (self.viewport.top or self._positions[0] > (0, 0)):
            for y in self._bar().thumb(self._positions[0], height, is_at_end=not self.viewport.top):
                style = "muted" if self.viewport.top else "faint"
                rows[y] += (Span(" " * (width - 1 - width_of(rows[y]))), Span("▐", style))
        return rows

    def _bar(self) -> ScrollBar:
        branch = self.branch
        self._scroll_bar = self._scroll_bar or ScrollBar(branch, self._width, lambda item: len(self._item(item)))
        return self._scroll_bar

    def _item(self, item: int) -> list[Row]:
        if item == 0:
            return banners.before_messages(self._session, self._keymap, self._width, self.viewport.height)
        if item > len(self.branch):
            return banners.after_messages(self._session, self._width, self.branch)
        message = self.branch[item - 1]
        if message not in self._laid_out:
            if len(self._laid_out) >= _MOST_LAID_OUT:
                del self._laid_out[next(iter(self._laid_out))]
            self._laid_out[message] = MessageRows(message, self._width, self._widest)
        layout, state = self._laid_out[message], self._state_of(message)
        if self.inspection and self.inspection.message is message:
            return [layout.heading(state), *self.inspection.rows(self._width), BLANK]
        latest = next((seen.generation for seen in reversed(self.branch) if seen.generation), None)
        left_out = max(latest.left_out if latest else 0, self._summary_start)
        if left_out > 0 and left_out == item - 1:
            start = banners.context_start(left_out, self._width, is_summed_up=left_out == self._summary_start)
            return [*start, *layout.rows(state), BLANK]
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
        if event.x == self.size.width - 1 or not 0 <= event.y < len(self._positions) or self._has_selection:
            return
        item, row = self._positions[event.y]
        action = self.action_at(event.x, event.y)
        if 0 < item <= len(self.branch):
            if action in (COPY_CODE, SAVE_CODE):
                headings = [span for line in self._item(item)[: row + 1] for span in line if span.action == action]
                action += f" {len(headings)}"
            if not self.inspection:
                self.screen.set_focus(self)
                self.selected = self.branch[item - 1]
            elif self.inspection.message is not self.branch[item - 1]:
                return
            if event.button == _RIGHT_BUTTON:
                action = "palette Messages"
        self.clicked(action)

    @property
    def _has_selection(self) -> bool:
        return self._selection is not None and self._selection.anchor != self._selection.cursor

    def _point_at(self, event: events.MouseEvent) -> Point:
        y = min(max(event.y, 0), len(self._positions) - 1)
        return self._positions[y], event.x - self._margins[y]

    def on_mouse_down(self, event: events.MouseDown) -> None:
        self._selection = None
        if event.button != _RIGHT_BUTTON and self._positions and self.branch:
            self._drags_the_bar = event.x == self.size.width - 1
            if not self._drags_the_bar:
                self._selection = Selection(self._point_at(event), self._point_at(event))
            self._dragging = True
            self.capture_mouse()
            self.on_mouse_move(event)

    def on_mouse_move(self, event: events.MouseEvent) -> None:
        if not (self._dragging and self.branch and self._positions):
            return
        height = self.size.height
        if selection := self._selection:
            if not 0 <= event.y < height:
                self.viewport.scroll(-1 if event.y < 0 else 1)
                self.redraw()
            selection.cursor = self._point_at(event)
        elif self._drags_the_bar:
            self.viewport.move_to(self._bar().position_at(min(max(event.y / max(height - 1, 1), 0), 1), height))
        self.redraw()

    def on_mouse_up(self) -> None:
        was_dragging, self._dragging = self._dragging, False
        self.release_mouse()
        if was_dragging and self._selection and self._has_selection:
            (top, _), (bottom, _) = self._selection.ends
            rows = (
                ((item, at), row) for item in range(top[0], bottom[0] + 1) for at, row in enumerate(self._item(item))
            )
            if text := self._selection.text((place, row) for place, row in rows if top <= place <= bottom):
                self._copy(text)

    def on_mouse_scroll_up(self) -> None:
        self.viewport.scroll(-_WHEEL_ROWS)
        self.redraw()

    def on_mouse_scroll_down(self) -> None:
        self.viewport.scroll(_WHEEL_ROWS)
        self.redraw()
