"""Two sibling messages side by side."""

from collections.abc import Callable, Sequence
from itertools import zip_longest

from chatui.app import formatting
from chatui.app.store.records import ChatMessage, Value
from chatui.app.tui.toolkit.markdown.stream import MarkdownRows
from chatui.app.tui.toolkit.pager import Pager
from chatui.app.tui.toolkit.rows import BLANK, Row, Span, clipped, paragraph, spread, wrap

_ALWAYS_SHOWN = ("temperature", "top_p", "seed", "quant")
_DIVIDER = Span(" │ ", "faint")


class Comparison(Pager):
    def __init__(
        self,
        siblings: Sequence[ChatMessage],
        shown: ChatMessage,
        running: Sequence[ChatMessage],
        keep: Callable[[ChatMessage], None],
    ) -> None:
        keys: dict[str, Callable[[], None]] = {
            "left": lambda: self._step(-1),
            "right": lambda: self._step(1),
            "1": lambda: self._choose(shown),
            "2": lambda: self._choose(self._others[self._other]),
        }
        hints = [("1", "take left", "1"), ("2", "take right", "2")]
        if len(siblings) > 2:
            hints.append(("←→", "another", "right"))
        super().__init__("Side by side", self._columns, hints=hints, keys=keys)
        self._siblings, self._shown, self._keep = siblings, shown, keep
        self._unfinished = running
        self._others = [sibling for sibling in siblings if sibling is not shown]
        self._other = max(siblings.index(shown) - 1, 0)

    def _step(self, direction: int) -> None:
        self._other = (self._other + direction) % len(self._others)
        self.lay_out_again()

    def _choose(self, message: ChatMessage) -> None:
        self.close()
        self._keep(message)

    def _columns(self, width: int) -> list[Row]:
        column = (width - len(_DIVIDER.text)) // 2
        shown, other = self._shown, self._others[self._other]
        facts = self._facts(shown, other, column), self._facts(other, shown, column)
        texts = [
            MarkdownRows(column).update(one.content) if one.role != "user" else paragraph(one.content, column)
            for one in (shown, other)
        ]
        lines = [*zip_longest(*facts, fillvalue=BLANK), (BLANK, BLANK), *zip_longest(*texts, fillvalue=BLANK)]
        return [(*spread(left, BLANK, column), _DIVIDER, *right) for left, right in lines]

    def _facts(self, message: ChatMessage, other: ChatMessage, width: int) -> list[Row]:
        place = Span(f"{self._siblings.index(message) + 1}/{len(self._siblings)}  ", "muted")
        rows = [clipped([place, Span(message.speaker, "accent bold")], width)]
        if generation := message.generation:
            ending = "unfinished" if message in self._unfinished else formatting.ENDINGS[generation.ending]
            rows += paragraph(" · ".join(filter(None, [*generation.figures, ending])), width, "muted")
            theirs: dict[str, Value] = other.generation.settings if other.generation else generation.settings
            spans = [
                Span(f"{formatting.settings({key: value})}  ", "muted" if theirs.get(key) == value else "warn")
                for key, value in generation.settings.items()
                if key in _ALWAYS_SHOWN or theirs.get(key) != value
            ]
            rows += wrap(spans, width)
        return rows
