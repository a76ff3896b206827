"""A large dialog of rows to scroll through."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from textual.containers import VerticalScroll
from textual.css.styles import RulesMap
from textual.strip import Strip
from textual.style import Style
from textual.visual import RenderOptions, Visual
from textual.widget import Widget
from textual.widgets import Static

from chatui.app.tui.toolkit.dialog import Dialog
from chatui.app.tui.toolkit.line import Hint
from chatui.app.tui.toolkit.rows import Row
from chatui.app.tui.toolkit.themes import ThemeStyles

LayOut = Callable[[int], list[Row]]
"""Makes the rows for a width."""


class _RowsVisual(Visual):
    """Hands rows to a Textual widget as finished strips, so that their text is never parsed as markup."""

    def __init__(self, lay_out: LayOut, parent: Widget) -> None:
        self._lay_out = lay_out
        self._parent = parent
        self._width = 0
        self._rows: list[Row] = []

    def get_optimal_width(self, rules: RulesMap, container_width: int) -> int:
        return container_width

    def get_height(self, rules: RulesMap, width: int) -> int:
        return len(self._rows_for(width))

    def render_strips(self, width: int, height: int | None, style: Style, options: RenderOptions) -> list[Strip]:
        styles = ThemeStyles(self._parent.app.current_theme, self._parent.background_colors[1])
        return [styles.strip(row) for row in self._rows_for(width)]

    def _rows_for(self, width: int) -> list[Row]:
        if width != self._width:
            self._width, self._rows = width, self._lay_out(width)
        return self._rows


class Pager(Dialog):
    def __init__(
        self,
        title: str,
        lay_out: LayOut,
        *,
        hints: Sequence[Hint] = (),
        keys: Mapping[str, Callable[[], None]] | None = None,
        at_end: bool = False,
    ) -> None:
        super().__init__(title, [("↑↓", "scroll", "pagedown"), *hints])
        self._lay_out = lay_out
        self._keys = keys or {}
        self._at_end = at_end
        self._text = Static(id="text")
        self._text.auto_links = False
        self._scroller = VerticalScroll(self._text, can_focus=False)

    def body(self) -> Iterable[Widget]:
        self._text.update(_RowsVisual(self._lay_out, self._scroller))
        yield self._scroller

    def on_mount(self) -> None:
        if self._at_end:
            self._scroller.anchor()

    def lay_out_again(self) -> None:
        self._text.update(_RowsVisual(self._lay_out, self._scroller))
        self._scroller.scroll_to(y=0, animate=False, immediate=True)

    def take_action(self, action: str) -> bool:
        scroller = self._scroller
        page, whole = scroller.size.height - 1, scroller.virtual_size.height
        steps = {"up": -1, "down": 1, "pageup": -page, "pagedown": page, "space": page, "home": -whole, "end": whole}
        if action in steps:
            scroller.scroll_to(y=scroller.scroll_y + steps[action], animate=False, immediate=True)
        elif action in self._keys:
            self._keys[action]()
        else:
            return super().take_action(action)
        return True
