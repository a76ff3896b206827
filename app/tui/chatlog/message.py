"""One message as rows."""

from typing import NamedTuple

from chatui.app import formatting
from chatui.app.store.records import ChatMessage, SettingChange
from chatui.app.tui.chatlog import marks
from chatui.app.tui.chatlog.attachments import attachment_rows, call_rows
from chatui.app.tui.toolkit.rows import BLANK, Row, Span, clipped, joined, paragraph, spread, styled, wrap

_FOLD_ABOVE_LINES = 24
_FOLDED_LINES = 12
_INDENT = Span("  ")


class MessageState(NamedTuple):
    """All that decides a message's rows, besides its text and the width."""

    branch: int = 1
    branches: int = 1
    running: bool = False
    thinking: bool = False
    unfolded: bool = False
    running_call: str | None = None


class MessageRows:
    def __init__(self, message: ChatMessage, width: int, widest: int = 0) -> None:
        """Code and tables may take up to `widest` cells."""
        from chatui.app.tui.toolkit.markdown.stream import MarkdownRows, PlainRows  # Not before the first frame.

        self._message = message
        self._width = width
        self._markdown = MarkdownRows(width, widest)
        self._reasoning = PlainRows(width - 2, "muted italic")
        self._key: object = None
        self._rows: list[Row] = []

    def rows(self, state: MessageState) -> list[Row]:
        message, generation = self._message, self._message.generation
        outcomes = [call.outcome for call in message.calls]
        key = state, len(message.content), len(message.reasoning), generation and len(generation.changes), outcomes
        if key != self._key:
            self._key = key
            self._rows = self._prompt(state) if message.role == "user" else self._reply(state)
        return self._rows

    def heading(self, state: MessageState) -> Row:
        message = self._message
        figures = message.generation.figures if message.generation and not state.running else []
        notes = [Span(text, "muted") for text in figures]
        if message.edited:
            notes.append(Span("edited", "muted"))
        name = Span(message.speaker, "accent bold")
        return spread(joined([name, *notes]), _branch_switcher(state), self._width)

    def _prompt(self, state: MessageState) -> list[Row]:
        message, width = self._message, self._width
        lines = message.content.strip("\n").split("\n")
        folds = len(lines) > _FOLD_ABOVE_LINES
        switcher = _branch_switcher(state)
        shown = lines[:_FOLDED_LINES] if folds and not state.unfolded else lines
        rows = paragraph("\n".join(shown), width - 3 - sum(len(span.text) for span in switcher))
        if folds:
            label = "▴ show less" if state.unfolded else f"▸ {len(lines) - _FOLDED_LINES:,} more lines"
            rows.append((Span(label, "muted", "fold"),))
        rows += attachment_rows(message.attachments, width - 3, unfolded=state.unfolded)
        first = spread((Span("❯ ", "accent bold"), *rows[0]), switcher, width)
        return [styled(row, "on-tint") for row in (first, *(spread((_INDENT, *row), (), width) for row in rows[1:]))]

    def _reply(self, state: MessageState) -> list[Row]:
        message, generation = self._message, self._message.generation
        changes = marks.merge_slider_steps(generation.changes) if generation else []
        rows = [self.heading(state)]
        if message.reasoning:
            rows += self._reasoning_rows(state, changes)
        rows += self._markdown.update(marks.with_placeholders(message.content, changes))
        rows += call_rows(message.calls, state.running_call, self._width, unfolded=state.unfolded)
        for change in changes:
            text = f"{formatting.settings(change.values)} from token {change.position + 1:,}"
            rows += wrap([Span(f"{marks.SYMBOL} ", "second"), Span(text, "muted")], self._width)
        if generation and not state.running and (ending := formatting.ENDINGS[generation.ending]):
            more = [Span("continue", "accent", "continue")] if generation.ending != "context" else []
            rows.append(clipped(joined([Span(f"■ {ending}", "warn"), *more]), self._width))
        elif not (state.running or message.content or message.calls):
            rows.append((Span("The reply is empty.", "muted italic"),))
        return rows

    def _reasoning_rows(self, state: MessageState, changes: list[SettingChange]) -> list[Row]:
        message, generation = self._message, self._message.generation
        arrow = "▾" if state.unfolded else "▸"
        parts = [Span(f"{arrow} Thinking" if state.thinking else f"{arrow} Thought", "muted", "fold")]
        if generation and generation.reasoning_tokens:
            figures = (
                formatting.count(generation.reasoning_tokens, "token"),
                formatting.duration(generation.reasoning_s),
            )
            parts += [Span(figure, "muted", "fold") for figure in figures]
        if state.thinking:
            parts.append(Span("answer now", "accent", "answer"))
        body: list[Row] = []
        if state.unfolded or state.thinking:
            body = self._reasoning.update(marks.reasoning_with_placeholders(message.reasoning, changes).strip())
            body = body if state.unfolded else body[-2:]
        quoted: list[Row] = [(Span("│ ", "faint"), *row) for row in body]
        rows = [clipped(joined(parts), self._width), *quoted]
        return [*rows, BLANK] if message.content else rows


def can_fold(message: ChatMessage) -> bool:
    is_long = message.role == "user" and message.content.strip("\n").count("\n") >= _FOLD_ABOVE_LINES
    return bool(is_long or message.reasoning or message.calls or message.attachments)


def _branch_switcher(state: MessageState) -> Row:
    if state.branches < 2:
        return BLANK
    return (
        Span(" ‹ ", "accent", "previous-branch"),
        Span(f"{state.branch}/{state.branches}", "muted", "compare"),
        Span(" › ", "accent", "next-branch"),
    )
