"""Marks in a reply where a setting was changed while it streamed."""

import re
from collections.abc import Sequence

from chatui.app.store.records import SettingChange
from chatui.app.tui.toolkit.rows import Row, Span

SYMBOL = "◆"
# A noncharacter of the same width holds the mark's place through Markdown and highlighting.
_PLACEHOLDER = "\ufdd0"
# After a word, a mark cannot split a piece of Markdown's syntax.
_END_OF_WORD = re.compile(r"(?<=[^\W\d_])(?=[ ,.;:!?\n])|(?<=[\u3040-\u9fff])(?=[\u3000-\u9fff])")
_FENCE = re.compile(r"[ >]*(```|~~~)")
_SAME_DRAG_TOKENS = 40


def merge_slider_steps(changes: Sequence[SettingChange]) -> list[SettingChange]:
    """Merges the many steps of one slider drag into one change, which has the final value."""
    merged: list[SettingChange] = []
    position = 0
    for change in changes:
        near = change.position - position <= _SAME_DRAG_TOKENS
        if merged and near and merged[-1].values.keys() == change.values.keys():
            merged[-1] = SettingChange(merged[-1].position, merged[-1].offset, change.values)
        else:
            merged.append(change)
        position = change.position
    return merged


def with_placeholders(text: str, changes: Sequence[SettingChange]) -> str:
    for change in reversed(changes):
        places = (word.start() for word in _END_OF_WORD.finditer(text, change.offset))
        if place := next((at for at in places if not _is_in_markup(text, at)), 0):
            text = text[:place] + _PLACEHOLDER + text[place:]
    return text


def _is_in_markup(text: str, place: int) -> bool:
    line = text[text.rfind("\n", 0, place) + 1 : place]
    return bool(_FENCE.match(line)) or "\\" in line.rpartition(" ")[2]


def with_symbols(row: Row) -> Row:
    if not any(_PLACEHOLDER in span.text for span in row):
        return row
    spans: list[Span] = []
    for span in row:
        for number, piece in enumerate(span.text.split(_PLACEHOLDER)):
            if number:
                spans.append(Span(SYMBOL, f"{span.style} second"))
            spans.append(span._replace(text=piece))
    return tuple(spans)
