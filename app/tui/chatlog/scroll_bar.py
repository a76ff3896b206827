"""The log's scroll bar. Only messages near the view are laid out, so it goes by estimates of their heights."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate

from chatui.app.store.records import ChatMessage
from chatui.app.tui.chatlog.viewport import Position

_ROWS_AROUND = 2


class ScrollBar:
    def __init__(self, branch: Sequence[ChatMessage], width: int, rows_in: Callable[[int], int]) -> None:
        """Items are numbered as in the log. `rows_in` lays one out."""
        self._rows_in = rows_in
        heights = (len(one.content) // width + one.content.count("\n") + _ROWS_AROUND for one in branch[:-1])
        self._starts = list(accumulate([0, 1, *heights]))  # The last message may grow, so it is measured.

    def thumb(self, top: Position, height: int, *, is_at_end: bool) -> range:
        """The rows that it covers."""
        item, row = min(top, (len(self._starts) - 1, top[1]))
        above = self._starts[item] + row / self._rows_in(item) * self._height_of(item)
        total = max(self._total(), above + height + 1)
        length = min(max(round(height * height / total), 1), height - 1)
        start = (
            height - length if is_at_end else min(round(above / (total - height) * (height - length)), height - length)
        )
        return range(start, start + length)

    def position_at(self, share: float, height: int) -> Position:
        """For a thumb that is dragged to that share of the bar."""
        above = share * (self._total() - (height if share < 1 else 0))
        item = max(bisect_right(self._starts, above) - 1, 0)
        return item, int((above - self._starts[item]) / self._height_of(item) * self._rows_in(item))

    def _height_of(self, item: int) -> int:
        return self._starts[item + 1] - self._starts[item] if item + 1 < len(self._starts) else self._rows_in(item)

    def _total(self) -> int:
        return self._starts[-1] + self._rows_in(len(self._starts) - 1)
