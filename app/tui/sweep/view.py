"""An open sweep, in the log's place: the message, its replies, and the notes."""

from textual import events
from textual.geometry import Region

from chatui.app.safe_text import one_line
from chatui.app.session.session import Session
from chatui.app.session.sweep import Sweep
from chatui.app.tui.chatlog import banners
from chatui.app.tui.sweep.layout import column_count, share_height
from chatui.app.tui.sweep.pane import Pane
from chatui.app.tui.toolkit.canvas import Canvas
from chatui.app.tui.toolkit.rows import BLANK, Row, Span, paragraph

_WHEEL_ROWS = 3
_ROOMY_FROM = 24
_MARGIN = Span(" ")


class SweepView(Canvas):
    def __init__(self, session: Session, unfolded: set[str]) -> None:
        """`unfolded` has the ids of the messages whose reasoning is shown."""
        super().__init__()
        self._session, self._unfolded = session, unfolded
        self._panes: list[Pane] = []
        self._regions: list[Region] = []
        self.display = False

    @property
    def focused_pane(self) -> Pane | None:
        sweep = self._session.sweep
        return self._panes_of(sweep)[sweep.index] if sweep and self.display else None

    def draw(self, width: int, height: int) -> list[Row]:
        if not (sweep := self._session.sweep):
            return []
        gap = [BLANK] * (height >= _ROOMY_FROM)
        above = [*gap, *self._question(sweep, width - 2, max(height // 12, 1)), *gap]
        notes = [row for row in banners.after_messages(self._session, width - 2) if row][-max(height // 3, 1) :]
        replies = self._replies(sweep, width - 2, height - len(above) - len(notes), len(above))
        return [(_MARGIN, *row) for row in (*above, *replies, *notes)]

    def _question(self, sweep: Sweep, width: int, most_rows: int) -> list[Row]:
        message = self._session.chat.messages.get(sweep.parent or "")
        rows = paragraph(one_line(message.content, width * (most_rows + 1)) if message else "", width - 4)
        if len(rows) > most_rows:
            rows[most_rows - 1 :] = [(*rows[most_rows - 1], Span(" …", "muted"))]
        return [(Span("  " if at else "❯ ", "accent bold"), *row) for at, row in enumerate(rows)]

    def _replies(self, sweep: Sweep, width: int, height: int, top: int) -> list[Row]:
        panes = self._panes_of(sweep)
        columns = column_count(len(panes), width)
        pane_width = (width + 1) // columns - 1
        needs = [pane.lay_out(pane_width, is_unfolded=pane.reply.message.id in self._unfolded) for pane in panes]
        bands = [range(first, first + columns) for first in range(0, len(panes), columns)]
        heights = share_height(height, [max(needs[index] for index in band) for band in bands], sweep.index // columns)
        rows: list[Row] = []
        self._regions = []
        for band, band_height in zip(bands, heights, strict=True):
            self._regions += [
                Region(column * (pane_width + 1), top + len(rows), pane_width + 1, band_height)
                for column in range(columns)
            ]
            drawn = [panes[index].rows(band_height, is_focused=index == sweep.index) for index in band]
            rows += [tuple(span for row in line for span in (*row, _MARGIN)) for line in zip(*drawn, strict=True)]
        return rows

    def _panes_of(self, sweep: Sweep) -> list[Pane]:
        if [pane.reply for pane in self._panes] != sweep.replies:
            known = {pane.reply: pane for pane in self._panes}
            self._panes = [known.get(entry.reply) or Pane(entry, at + 1) for at, entry in enumerate(sweep.entries)]
        return self._panes

    def _index_at(self, event: events.MouseEvent) -> int | None:
        return next((at for at, region in enumerate(self._regions) if region.contains(event.x - 1, event.y)), None)

    def on_click(self, event: events.Click) -> None:
        """What is clicked in a reply acts on that reply, so it takes the focus first."""
        event.prevent_default()
        action = self.action_at(event.x, event.y)
        if (index := self._index_at(event)) is not None:
            self.clicked(f"focus-reply {index + 1}")
        self.clicked(action)

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self._scroll(event, -_WHEEL_ROWS)

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self._scroll(event, _WHEEL_ROWS)

    def _scroll(self, event: events.MouseEvent, rows: int) -> None:
        if (index := self._index_at(event)) is not None:
            self._panes[index].scroll(rows)
            self.redraw()
