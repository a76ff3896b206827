"""A widget that shows rows, and repaints only those that changed.

The engine needs every core while a reply streams, so this path skips Textual's layout, markup and style passes.
A canvas therefore takes no border or padding from the stylesheet.
"""

from dataclasses import dataclass
from itertools import zip_longest

from rich.cells import cell_len
from textual import events
from textual.geometry import Region
from textual.message import Message
from textual.screen import Screen
from textual.strip import Strip
from textual.widget import Widget

from chatui.app.tui.toolkit.rows import BLANK, Row
from chatui.app.tui.toolkit.safe_filter import SafeFilter
from chatui.app.tui.toolkit.themes import ThemeStyles


@dataclass
class ActionClicked(Message):
    action: str
    screen: Screen[object]


class Canvas(Widget):
    FOCUS_ON_CLICK = False

    def __init__(self, *, id: str | None = None) -> None:
        super().__init__(id=id)
        self.rows: list[Row] = []
        self._strips: dict[Row, Strip] = {}
        self._theme_styles: ThemeStyles | None = None
        self._drawn_size = (0, 0)

    def draw(self, width: int, height: int) -> list[Row]:
        raise NotImplementedError

    def redraw(self) -> None:
        width, height = self._drawn_size
        if not (width and height and self.display):
            return
        rows = self.draw(width, height)[:height]
        changed = [y for y, (old, new) in enumerate(zip_longest(self.rows, rows, fillvalue=BLANK)) if old != new]
        self.rows = rows
        if changed:
            if len(self._strips) > 4 * height:
                self._strips = {row: self._strips[row] for row in rows if row in self._strips}
            self.refresh(Region(0, changed[0], width, changed[-1] - changed[0] + 1))

    def render_lines(self, crop: Region) -> list[Strip]:
        if self._drawn_size != self.size:
            self._draw_at_new_size()
        strips = [self._strip(self.rows[y] if y < len(self.rows) else BLANK) for y in crop.line_range]
        if crop.width != self._drawn_size[0]:
            return [strip.crop(crop.x, crop.right) for strip in strips]
        return strips

    def _draw_at_new_size(self) -> None:
        self._drawn_size = width, height = self.size
        self._strips.clear()
        self.rows = self.draw(width, height)[:height] if width and height else []

    def _strip(self, row: Row) -> Strip:
        if (strip := self._strips.get(row)) is None:
            if self._theme_styles is None:
                self._theme_styles = ThemeStyles(self.app.current_theme, self.background_colors[1])
            strip = self._theme_styles.strip(row)
            strip = strip.adjust_cell_length(self._drawn_size[0], self._theme_styles[""])
            for line_filter in self.get_line_filters():
                if self.app.no_color or isinstance(line_filter, SafeFilter):  # The others only convert colours.
                    strip = strip.apply_filter(line_filter, self._theme_styles.background)
            self._strips[row] = strip
        return strip

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._theme_styles = None
        self._strips.clear()

    def action_at(self, x: int, y: int) -> str:
        for span in self.rows[y] if 0 <= y < len(self.rows) else BLANK:
            x -= cell_len(span.text)
            if x < 0:
                return span.action
        return ""

    def on_click(self, event: events.Click) -> None:
        if action := self.action_at(event.x, event.y):
            self.clicked(action)

    def clicked(self, action: str) -> None:
        self.post_message(ActionClicked(action, self.screen))
