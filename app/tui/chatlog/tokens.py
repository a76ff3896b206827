"""A reply as its tokens, each tinted by how unlikely the model found it."""

import math
from collections.abc import Sequence

from chatui.app.store.records import ChatMessage, SampledToken
from chatui.app.tui.chatlog.marks import SYMBOL, marked_tokens, merge_slider_steps
from chatui.app.tui.toolkit.rows import Row, Span, wrap

# The style of a token with at least this probability.
HEAT_STYLES = ((0.8, ""), (0.5, "heat1"), (0.2, "heat2"), (0.05, "heat3"), (0.0, "heat4"))
UNSURE_BELOW = 0.5


def probability(logprob: float | None) -> float:
    return 1.0 if logprob is None else math.exp(min(logprob, 0))


def percent(share: float) -> str:
    if share < 0.001:
        return "<0.1%"
    return f"{share:.0%}" if share >= 0.0995 else f"{share:.1%}"


def token_label(text: str) -> str:
    """A token on one line, with its white space showing."""
    return text.replace("\n", "↵").replace("\t", "→").replace(" ", "·") or "∅"


class Inspection:
    """The reply being inspected, and the token under the cursor."""

    def __init__(self, message: ChatMessage, tokens: Sequence[SampledToken]) -> None:
        self.message = message
        self.tokens = tokens
        self.position = 0
        self.cursor_row = 0
        self._shape = (0, 0)
        self._rows: list[Row] = []
        self._row_of: dict[str, int] = {}

    @property
    def token(self) -> SampledToken:
        return self.tokens[self.position]

    def move_to(self, position: int) -> None:
        self.position = min(max(position, 0), len(self.tokens) - 1)

    def move_to_unsure(self, direction: int) -> None:
        ahead = range(self.position + direction, len(self.tokens) if direction > 0 else -1, direction)
        self.position = next((at for at in ahead if probability(self.tokens[at].logprob) < UNSURE_BELOW), self.position)

    def rows(self, width: int) -> list[Row]:
        if self._shape != (width, len(self.tokens)):
            self._shape = width, len(self.tokens)
            self._rows = wrap(self._spans(), width)
            self._row_of = {span.action: number for number, row in enumerate(self._rows) for span in row}
        action = f"token {self.position}"
        self.cursor_row = self._row_of.get(action, self.cursor_row)
        rows = self._rows.copy()
        number = min(self.cursor_row, len(rows) - 1)
        row = rows[number]
        rows[number] = tuple(
            span._replace(style="accent reverse underline") if span.action == action else span for span in row
        )
        return rows

    def _spans(self) -> list[Span]:
        generation = self.message.generation
        changes = merge_slider_steps(generation.changes) if generation else []
        marked = marked_tokens(self.message.content, self.tokens, changes)
        spans = []
        for position, token in enumerate(self.tokens):
            if position in marked:
                spans.append(Span(SYMBOL, "second"))
            likelihood = probability(token.logprob)
            style = next(style for least, style in HEAT_STYLES if likelihood >= least)
            text = token.text.replace("\n", "↵\n").replace("\t", "→   ") or "‥"
            spans.append(Span(text, style, f"token {position}"))
        return spans
