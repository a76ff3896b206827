"""The last step of every line on its way to the screen, whichever widget drew it."""

from rich.segment import Segment
from textual.color import Color
from textual.filter import LineFilter

from chatui.app.safe_text import visible

_WHITE_SPACE = str.maketrans("\n\t", "  ")


class SafeFilter(LineFilter):
    """Shows control codes as symbols. The line keeps its width, as the layout has been done."""

    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        if all(segment.text.isprintable() for segment in segments):
            return segments
        safe = [Segment(visible(text.translate(_WHITE_SPACE)), style) for text, style, _ in segments]
        return Segment.adjust_line_length(safe, Segment.get_line_length(segments))
