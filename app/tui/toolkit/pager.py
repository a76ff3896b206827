"""A large dialog of rows to scroll through."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from textual.widget import Widget

from chatui.app.tui.toolkit.canvas import Canvas
from chatui.app.tui.toolkit.dialog import Dialog
from chatui.app.tui.toolkit.line import Hint
from chatui.app.tui.toolkit.rows import BLANK, Row, Span, spread


class Pages(Canvas):
    def __init__(self, lay_out: Callable[[int], list[Row]], top: int) -> None:
        super().__init__()
        self._lay_out = lay_out
        self._width = 0
        self._all: list[Row] = []
        self._top = top

    def draw(self, width: int, height: int) -> list[Row]:
        if width != self._width:
            self._width, self._all = width, self._lay_out(width - 2)
        last = max(len(self._all) - height, 0)
        self._top = max(min(self._top, last), 0)
        rows = self._all[self._top : self._top + height]
        if last:
            thumb = self._top * (height - 1) // last
            rows[thumb] = (*spread(rows[thumb], BLANK, width - 1), Span("▐", "muted"))
        return rows

    def move(self, rows: int) -> None:
        self._top += rows
        self.redraw()

    def start_over(self) -> None:
        self._width = self._top = 0
        self.redraw()

    def on_mouse_scroll_up(self) -> None:
        self.move(-3)

    def on_mouse_scroll_down(self) -> None:
        self.move(3)


class Pager(Dialog):
    def __init__(
        self,
        title: str,
        lay_out: Callable[[int], list[Row]],
        *,
        hints: Sequence[Hint] = (),
        keys: Mapping[str, Callable[[], None]] | None = None,
        at_end: bool = False,
    ) -> None:
        super().__init__(title, [("↑↓", "scroll", "pagedown"), *hints])
        self.pages = Pages(lay_out, 10**9 if at_end else 0)
        self._keys = keys or {}

    def body(self) -> Iterable[Widget]:
        yield self.pages

    def take_action(self, action: str) -> bool:
        page = self.pages.size.height - 1
        steps = {"up": -1, "down": 1, "pageup": -page, "pagedown": page, "space": page, "home": -(10**9), "end": 10**9}
        if action in steps:
            self.pages.move(steps[action])
        elif action in self._keys:
            self._keys[action]()
        else:
            return super().take_action(action)
        return True
