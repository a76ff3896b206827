"""Turns what the app's screen shows over time into one animated SVG, which needs no script and no font."""

from collections import defaultdict
from html import escape
from itertools import pairwise

from rich.color import Color
from rich.segment import Segment
from rich.style import Style
from textual.app import App

_CELL_WIDTH, _CELL_HEIGHT, _FONT_SIZE = 9, 19, 15
_FONTS = "Menlo, Consolas, DejaVu Sans Mono, monospace"
_Line = tuple[int, tuple[Segment, ...]]


class Recording:
    def __init__(self, app: App[None]) -> None:
        self._app = app
        self._frames: list[tuple[float, set[_Line]]] = []

    def take_frame(self, seconds: float) -> None:
        with self._app._context():  # Textual's public screenshot is a whole SVG for each frame.
            strips = self._app.screen._compositor.render_strips()
        self._frames.append((seconds, {(y, tuple(strip.simplify())) for y, strip in enumerate(strips)}))

    def as_svg(self) -> str:
        """A line is written once, with the times at which it appears and goes. A still viewer shows the last frame."""
        start, length = self._frames[0][0], self._frames[-1][0] - self._frames[0][0]
        switches: defaultdict[_Line, list[float]] = defaultdict(list)
        for (_, before), (moment, lines) in pairwise([(start, set()), *self._frames]):
            for line in before ^ lines:
                switches[line].append((moment - start) / length)
        width, height = self._app.size.width * _CELL_WIDTH, self._app.size.height * _CELL_HEIGHT
        parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" xml:space="preserve" '
            f'font-family="{_FONTS}" font-size="{_FONT_SIZE}">',
            f'<rect width="100%" height="100%" fill="{self._app.current_theme.background}"/>',
        ]
        for line, times in sorted(switches.items(), key=lambda item: (item[1], item[0][0])):
            states = ";".join(("none", "inline")[number % 2] for number in range(len(times) + 1))
            keys = ";".join(f"{share:.4f}" for share in (0, *times))
            timing = f'values="{states}" keyTimes="{keys}" dur="{length:.1f}s" calcMode="discrete"'
            shown = "inline" if len(times) % 2 else "none"
            parts.append(
                f'<g display="{shown}"><animate attributeName="display" {timing} repeatCount="indefinite"/>'
                f"{self._drawn(*line)}</g>"
            )
        return "\n".join([*parts, "</svg>\n"])

    def _drawn(self, y: int, segments: tuple[Segment, ...]) -> str:
        shapes, x, top = [], 0, y * _CELL_HEIGHT
        for segment in segments:
            style, width = segment.style or Style(), segment.cell_length * _CELL_WIDTH
            if style.bgcolor and (fill := _hex(style.bgcolor)) != self._app.current_theme.background:
                shapes.append(f'<rect x="{x}" y="{top}" width="{width}" height="{_CELL_HEIGHT}" fill="{fill}"/>')
            if segment.text.strip() and style.color:
                weight = ' font-weight="bold"' if style.bold else ""
                shapes.append(
                    f'<text x="{x}" y="{top + 14}" textLength="{width}" fill="{_hex(style.color)}"{weight}>'
                    f"{escape(segment.text)}</text>"
                )
            x += width
        return "".join(shapes)


def _hex(colour: Color) -> str:
    return colour.get_truecolor().hex
